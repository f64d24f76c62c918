"""The guides' examples print what the guides show, and the manual's links lead somewhere."""

import contextlib
import json
import os
import re
import subprocess
import sys

import pytest

from conftest import BUILD, ROOT
from serving import serving
from terminals import replies_to

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = ROOT / "docs/guides"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n", re.MULTILINE | re.DOTALL)
OUTPUT_LANGUAGES = ("text", "json", "csv")
DECIMAL = r"\d+\.\d+(?:e-\d+)?"

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Too large for a quick test. The small model stands in, so examples that name these need only succeed.
LARGE, EMBEDDER = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "Qwen/Qwen3-Embedding-0.6B"


def prose_of(page):
    return BLOCK.sub("", page.read_text())


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Each link within the project, as a path and an anchor, which may be empty."""
    text = re.sub(r"`[^`\n]*`", "code", prose_of(page))
    for target in re.findall(r"\]\((?!https?:)([^)]*)\)", text):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for path, anchor in links_of(page):
        assert path.exists() and path.is_relative_to(ROOT), path
        assert not anchor or anchor in anchors_of(path), f"{path.name}#{anchor}"


def test_the_readme_links_to_every_page():
    assert not set(PAGES[1:]) - {path for path, _ in links_of(ROOT / "README.md")}


def test_the_guides_name_only_flags_that_exist(cli):
    commands = ("run", "serve", "classify", "rerank", "embed")
    known = set(re.findall(r"-[\w-]+", "".join(cli(command, "--help").stdout for command in commands)))
    named = {flag for guide in GUIDES.iterdir() for flag in re.findall(r"`(--?[a-z][\w-]*)", prose_of(guide))}
    assert "--system" in named and not named - known


def assert_shows(printed, shown):
    """In what is shown, `...` stands for any text, and a probability may differ by 0.05."""
    parts = re.split(rf"(\.\.\.|{DECIMAL})", shown.rstrip("\n"))
    pattern, numbers = re.escape(parts[0]), []
    for special, literal in zip(parts[1::2], parts[2::2], strict=True):
        pattern += (".*" if special == "..." else f"({DECIMAL})") + re.escape(literal)
        numbers += [] if special == "..." else [float(special)]
    found = re.fullmatch(pattern, printed.rstrip("\n"))
    assert found, printed
    assert list(map(float, found.groups())) == pytest.approx(numbers, abs=0.05), printed


def assert_chat_goes(transcript, smollm):
    command, *lines = transcript.splitlines()
    assert command == f"$ nibble run {SMALL}"
    typed = [line.removeprefix("> ") for line in lines[::2]]
    assert [answer["text"] for answer in replies_to([smollm], *typed)] == lines[1::2]


@pytest.fixture
def run(tmp_path, smollm):
    """Runs a program as a reader would, with Nibble installed, in a folder where the hub names are paths."""
    for name in (SMALL, LARGE, EMBEDDER):
        (tmp_path / name).mkdir(parents=True)
        for file in smollm.iterdir():
            (tmp_path / name / file.name).symlink_to(file.resolve())
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in (("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize"))
    ]
    (tmp_path / EMBEDDER / "modules.json").write_text(json.dumps(modules))
    (tmp_path / EMBEDDER / "1_Pooling").mkdir()
    (tmp_path / EMBEDDER / "1_Pooling/config.json").write_text('{"pooling_mode": "lasttoken"}')

    prefix = tmp_path / "prefix"
    subprocess.run(["cmake", "--install", BUILD, "--prefix", prefix], check=True, capture_output=True)
    libraries = next(prefix.rglob("libnibble.so")).parent
    environment = os.environ | {
        "PATH": f"{prefix}/bin:{os.environ['PATH']}",
        "PKG_CONFIG_PATH": f"{libraries}/pkgconfig",
        "LD_RUN_PATH": str(libraries),
        "PYTHONPATH": str(BUILD / "python"),
        "HF_HUB_OFFLINE": "1",
    }

    def run(language, text):
        command = {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"]}[language]
        done = subprocess.run(
            [*command, text], cwd=tmp_path, env=environment, input="", capture_output=True, text=True
        )
        assert done.returncode == 0, text + done.stderr
        return done.stdout

    return run


@pytest.mark.unsanitized
@pytest.mark.parametrize("guide", sorted(path.name for path in GUIDES.iterdir()))
def test_a_guides_examples(guide, run, smollm, tmp_path):
    """Each block runs in turn. A block of output belongs to the block before it."""
    page = (GUIDES / guide).read_text()
    blocks, c_files = BLOCK.findall(page), iter(re.findall(r"Save this as\s`(\w+\.c)`", page))
    assert any(language in OUTPUT_LANGUAGES for language, _ in blocks)
    with contextlib.ExitStack() as stack:
        server = printed = example = None
        for language, text in blocks:
            if language in OUTPUT_LANGUAGES:
                if LARGE not in example:
                    assert_shows(printed, text)
            elif language == "c":
                (tmp_path / next(c_files)).write_text(text)
            elif language == "console":
                assert_chat_goes(text, smollm)
            elif "nibble serve" in text:
                assert text == f"nibble serve {SMALL}\n"
                server = stack.enter_context(serving(smollm))
            else:
                example = text.replace(":8080", f":{server.port}") if ":8080" in text else text
                printed = run(language, example)


def test_the_python_references_kernel_examples():
    section = (ROOT / "docs/python.md").read_text().partition("\n## Kernels\n")[2]
    names = {}
    exec("".join(text for _, text in BLOCK.findall(section)), names)
    assert names["y"].numpy().tolist() == [0] * 8
