"""Fixtures for the tests of the built command, the probes and the Python package."""

import functools
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from llama_cpp_files import source_folder

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("NIBBLE_BUILD_DIR", ROOT / "build")).resolve()

os.environ["NIBBLE_CACHE"] = str(BUILD / "test-cache")
os.environ["XDG_STATE_HOME"] = str(BUILD / "test-state")  # for the history of chats
sys.path.insert(0, str(BUILD / "python"))
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it
pytest.register_assert_rewrite(
    "likelihoods", "running", "terminals", "vocabularies"
)  # a failed check shows its values

DEVICE_NOTE = r"(?m)^device: .*\n"


def pytest_configure(config):
    """The sanitizer's runtime is preloaded for pytest's workers, not for the programs that tests start."""
    starts_workers = config.getoption("numprocesses", None) and not hasattr(config, "workerinput")
    if "libasan" in os.environ.get("LD_PRELOAD", "") and not starts_workers:
        del os.environ["LD_PRELOAD"]
        os.environ["ASAN_OPTIONS"] = "exitcode=99"  # 1 would pass for a clean failure
        os.environ["UBSAN_OPTIONS"] = "exitcode=99"


@pytest.fixture(scope="session")
def build_dir():
    return BUILD


@pytest.fixture(scope="session")
def cli():
    """Runs the command. `env` adds to the environment, and `prefix` is a program to run it under.
    The lines that tell the type and the device are taken out of `stderr`: `type_note` and `device_note`."""

    def run(*args, input=None, env=None, prefix=()):
        result = subprocess.run(
            [*map(str, prefix), BUILD / "nibble", *map(str, args)],
            input=input or "",
            env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
            capture_output=True,
            encoding="utf-8",
            timeout=300,
            check=False,
        )
        note = re.search(r"(?m)^type: .*\n", result.stderr)
        result.type_note = note[0] if note else ""
        result.device_note = "".join(re.findall(DEVICE_NOTE, result.stderr))
        result.stderr = re.sub(DEVICE_NOTE, "", result.stderr.replace(result.type_note, "", 1))
        return result

    return run


@pytest.fixture
def probe(tmp_path):
    """Shows what the library reads from a model's files."""
    from model_files import Probe

    return Probe(BUILD, tmp_path)


@pytest.fixture(scope="session")
def shared_dir():
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("../shared, which holds the outside test data, is absent")
    return folder


@pytest.fixture(scope="session")
def published():
    """The vocabularies and chat templates in llama.cpp's source."""
    return source_folder() / "models"


@pytest.fixture(scope="session")
def smollm():
    """The folder of SmolLM2-135M-Instruct. NIBBLE_TEST_MODEL may name a local copy."""
    if local := os.environ.get("NIBBLE_TEST_MODEL"):
        return Path(local)
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted))


def present(name):
    """Returns a device's name, or skips the test if this machine or build lacks the device."""
    from nibble import Device, Error

    try:
        Device(name).close()
    except Error as error:
        required = (
            name != "webgpu:hardware"
            and os.environ.get(f"NIBBLE_REQUIRE_{name.split(':')[0].upper()}") == "1"
        )
        if required or name in ("reference", "cpu", "cpu:portable"):
            raise
        pytest.skip(str(error))
    return name


# A software adapter is too slow for these. test_webgpu.py has shorter runs for it.
SLOW_WEBGPU = "webgpu" if os.environ.get("NIBBLE_SLOW_WEBGPU") == "1" else "webgpu:hardware"


@pytest.fixture(scope="session", params=["cpu", "cuda", SLOW_WEBGPU])
def device(request):
    return present(request.param)


@pytest.fixture(scope="session", params=["reference", "cpu", "cuda", SLOW_WEBGPU])
def device_or_reference(request):
    """For tiny models, since the reference is slow."""
    return present(request.param)


@pytest.fixture(
    scope="session",
    params=[
        "reference",
        "cpu:portable",
        "cpu:avx2",
        "cpu:avx512",
        "cpu:avx512vnni",
        "cpu:neon",
        "cuda",
        "webgpu",
    ],
)
def tier(request):
    """Every implementation of the kernels."""
    return present(request.param)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random checkpoint, with a byte-level tokenizer and a chat template."""
    import llamas

    return llamas.save(tmp_path_factory.mktemp("tiny"), llamas.random_llama(), llamas.small_tokenizer())


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """The same model, with a context that would take it minutes to fill."""
    import llamas

    model = llamas.random_llama(max_position_embeddings=400_000)
    return llamas.save(tmp_path_factory.mktemp("endless"), model, llamas.small_tokenizer())


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """The folder of a scripted model that reasons, calls tools and answers."""
    import agent_model

    return agent_model.save(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """Gives a variant from families.py, made once. Tests must not change it."""
    import families

    return functools.cache(lambda variant: families.Sample(variant, tmp_path_factory.mktemp(variant)))


@pytest.fixture
def copy_of(sample, tmp_path):
    """Gives a copy of a variant's folder, for a test to change."""
    return lambda variant: shutil.copytree(sample(variant).folder, tmp_path / variant)


@pytest.fixture(scope="session")
def converted(sample, tmp_path_factory):
    """The folders of the standard variants, each with a model.gguf from llama.cpp's converter."""
    source = source_folder()
    import families

    root = tmp_path_factory.mktemp("converted")
    folders = {name: shutil.copytree(sample(name).folder, root / name) for name in families.STANDARD}
    tails = families.Sample("gemma4_moe", root / "gemma4_tails", **families.GEMMA4_TAILS)
    folders["gemma4_tails"] = tails.folder
    for name in ("gemma3", "gemma4"):
        folders[f"{name}_multimodal"] = root / f"{name}_multimodal"
        families.multimodal(name).save_pretrained(root / f"{name}_multimodal")
    script = ROOT / "tests/python/support/convert_with_llama_cpp.py"
    done = subprocess.run(
        [sys.executable, script, source, *folders.values()], capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    return folders


@pytest.fixture(scope="module")
def matcher():
    """Builds grammars and follows texts through them."""
    from grammar_probe import GrammarProbe

    with GrammarProbe(BUILD) as probe:
        yield probe


@pytest.fixture(scope="module")
def small_vocabulary(matcher, tmp_path_factory):
    """The matcher, with so few tokens that sampling through its masks is quick."""
    from schema_checks import open_small_vocabulary

    open_small_vocabulary(matcher, tmp_path_factory.mktemp("vocabulary"))
    return matcher
