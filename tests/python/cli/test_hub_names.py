"""Names as people paste them: tags, revisions and addresses, and slips in commands and options."""

import json
import random

import pytest

from mock_hub import CHECKPOINT, COMMIT, REPOSITORY, WEIGHTS, contents, hub, url
from running import complaint

__all__ = ["hub"]

# Laid out as unsloth's and bartowski's repositories are.
TAGGED = {
    "Q4_K_M": "Model-8B-Q4_K_M.gguf",
    "Q4_K_S": "Model-8B-Q4_K_S.gguf",
    "Q4_0": "Model-8B-Q4_0.gguf",
    "Q4_0_4_4": "Model-8B-Q4_0_4_4.gguf",
    "Q2_K": "Model-8B.Q2_K.gguf",
    "Q2_K_L": "Model-8B-Q2_K_L.gguf",
    "IQ4_XS": "model-8b-iq4_xs-imat.gguf",
    "UD-Q4_K_XL": "Model-8B-UD-Q4_K_XL.gguf",
    "UD-Q4_K_M": "Model-8B-UD-Q4_K_M.gguf",
    "BF16": "BF16/Model-8B-BF16-00001-of-00002.gguf",
    "Q8_0": "Model-8B-Q8_0.gguf",
}
COMPANIONS = [
    "mmproj-F16.gguf",
    "mmproj-Model-8B-Q4_K_M.gguf",
    "Model-8B-F16.imatrix.gguf",
    "imatrix_unsloth.gguf",
    "mtp-Model-8B-Q4_K_M.gguf",
    "MTP/Model-8B-Q8_0.gguf",
    "Model-8B-draft-Q4_0.gguf",
    "eagle3-Model-8B-Q8_0.gguf",
]
SECOND_SHARD = "BF16/Model-8B-BF16-00002-of-00002.gguf"


def files_named(*names):
    return {name: name.encode() for name in names}


@pytest.fixture
def ggufs(hub):
    hub.files = files_named(*TAGGED.values(), *COMPANIONS, SECOND_SHARD, "config.json", "README.md")
    return hub


def taken(hub, name, **env):
    return hub.get(name, **env).read_text()


def test_a_tag_in_any_letter_case(ggufs):
    draw = random.Random(0)
    for tag, file in TAGGED.items():
        spelled = "".join(draw.choice([letter.lower(), letter]) for letter in tag)
        assert taken(ggufs, f"{REPOSITORY}:{spelled}") == file
        assert taken(ggufs, f"{REPOSITORY}:{tag}", HF_HUB_OFFLINE="1") == file
    snapshot = ggufs.home / "hub/models--owner--model/snapshots" / COMMIT
    assert contents(snapshot) == files_named(*TAGGED.values(), SECOND_SHARD)


def test_a_looser_match_is_told(ggufs):
    assert taken(ggufs, f"{REPOSITORY}:Q4_K_M") == TAGGED["Q4_K_M"] and not ggufs.notes
    for selector, tag in [
        ("q4_k_xl", "UD-Q4_K_XL"),
        ("model-8b-q8_0.gguf", "Q8_0"),
        ("Model-8B-BF16-00002-of-00002.gguf", "BF16"),
    ]:
        assert taken(ggufs, f"{REPOSITORY}:{selector}") == TAGGED[tag] and TAGGED[tag] in ggufs.notes
    assert taken(ggufs, f"{REPOSITORY}:mmproj-F16.gguf") == "mmproj-F16.gguf"


@pytest.mark.parametrize("tag", ["F16", "Q4_K", "Q4", "Q5_K_M", "unsloth"])
def test_a_tag_that_no_model_has_lists_those_that_work(ggufs, tag):
    del ggufs.files[TAGGED["IQ4_XS"]]
    message = ggufs.error(f"{REPOSITORY}:{tag}")
    assert f"no file tagged {tag};" in message and ggufs.only_listed()
    assert set(message.split(" from ")[1].strip().split(", ")) == TAGGED.keys() - {"IQ4_XS"}


def test_an_ambiguous_tag_lists_the_files(hub):
    hub.files = files_named("a-Q4_K_M.gguf", "b-Q4_K_M.gguf", "a-Q8_0.gguf")
    for name in [REPOSITORY, f"{REPOSITORY}:Q4_K_M"]:
        assert hub.error(name).endswith("from a-Q4_K_M.gguf, b-Q4_K_M.gguf\n") and hub.only_listed()


@pytest.mark.parametrize("name", [REPOSITORY, f"{REPOSITORY}:latest"])
def test_several_files_give_q4_k_m_and_say_so(ggufs, name):
    assert taken(ggufs, f"{REPOSITORY}:Q8_0") == TAGGED["Q8_0"]
    assert taken(ggufs, name, HF_HUB_OFFLINE="1") == TAGGED["Q8_0"] and "Q8_0" in ggufs.notes
    for offline in ["", "1"]:
        assert taken(ggufs, name, HF_HUB_OFFLINE=offline) == TAGGED["Q4_K_M"]
        assert TAGGED["Q4_K_M"] in ggufs.notes and ggufs.notes.count("\n") == 1


@pytest.mark.parametrize(
    "names",
    [
        ["m-F16.gguf", "mmproj-Q4_K_M.gguf"],
        ["m-UD-Q4_K_M.gguf", "m-Q8_0.gguf"],
        ["m-Q8_0.gguf", "m-F16.gguf", "m-Q2_K.gguf"],
        ["m-q4_k_m.gguf", "m-q4_k_m-00001-of-00002.gguf", "m-q4_k_m-00002-of-00002.gguf", "m-q8_0.gguf"],
    ],
)
def test_the_choice_with_no_tag(hub, names):
    hub.files = files_named(*names)
    assert taken(hub, REPOSITORY) == names[0]


def test_a_model_may_have_a_companions_word_in_its_name(hub):
    hub.others["owner/M-MTP-GGUF"] = files_named("M-MTP-Q4_K_M.gguf", "mtp-M-Q4_K_M.gguf")
    assert taken(hub, "owner/M-MTP-GGUF:Q4_K_M") == "M-MTP-Q4_K_M.gguf"


def test_a_checkpoint_comes_before_its_gguf_files(hub):
    hub.files |= files_named("m-Q4_K_M.gguf")
    assert contents(hub.get()) == CHECKPOINT and taken(hub, f"{REPOSITORY}:Q4_K_M") == "m-Q4_K_M.gguf"


@pytest.mark.parametrize("revision", ["v1.0", "feature/x", "refs/pr/1", "d1" * 20])
def test_revisions(hub, revision):
    older = CHECKPOINT | {"model.safetensors": WEIGHTS[1:], "m-Q4_K_M.gguf": b"older"}
    hub.branches[revision] = "d1" * 20, older
    folder = hub.get(f"{REPOSITORY}@{revision}")
    assert folder.name == "d1" * 20 and (folder / "model.safetensors").read_bytes() == WEIGHTS[1:]
    assert hub.with_library("config.json", revision=revision, local_files_only=True).parent == folder
    assert "not in the cache" in hub.error(HF_HUB_OFFLINE="1")
    assert contents(hub.get()) == CHECKPOINT
    assert hub.get(f"{REPOSITORY}@{revision}") == folder and bool(hub.requests) == (revision != folder.name)
    for name in [f"{REPOSITORY}@{revision}:q4_k_m", f"{REPOSITORY}:Q4_K_M@{revision}"]:
        assert taken(hub, name) == taken(hub, name, HF_HUB_OFFLINE="1") == "older"


def test_a_revision_that_is_not_there(hub):
    hub.get()
    for name in [f"{REPOSITORY}@nope", f"{REPOSITORY}@nope:a.gguf"]:
        assert "has no branch, tag or commit nope" in hub.error(name)


def test_addresses(hub):
    hub.files = files_named("m-Q4_K_M.gguf", "m-Q8_0.gguf", "a@b.gguf", "x y/m-F16.gguf")
    hub.branches["refs/pr/2"] = "d1" * 20, {"m-Q4_K_M.gguf": b"proposed"}
    page = f"https://huggingface.co/{REPOSITORY}"
    for address, expected in {
        f"hf.co/{REPOSITORY}": "m-Q4_K_M.gguf",
        f"huggingface.co/{REPOSITORY}:q8_0": "m-Q8_0.gguf",
        f"hf://{REPOSITORY}:Q8_0": "m-Q8_0.gguf",
        f"HTTPS://www.HuggingFace.co/{REPOSITORY}/": "m-Q4_K_M.gguf",
        f"{page}#usage": "m-Q4_K_M.gguf",
        f"{page}?show_file_info=m-Q8_0.gguf&local-app=ollama": "m-Q8_0.gguf",
        f"{page}/tree/main": "m-Q4_K_M.gguf",
        f"{page}/tree/main/x%20y": "x y/m-F16.gguf",
        f"{page}/blob/main/README.md": "m-Q4_K_M.gguf",
        f"{page}/blob/main/x%20y/m-F16.gguf": "x y/m-F16.gguf",
        f"{page}/resolve/{COMMIT}/m-Q8_0.gguf?download=true": "m-Q8_0.gguf",
        f"{page}/tree/refs%2Fpr%2F2": "proposed",
        f"{page}/resolve/refs/pr/2/m-Q4_K_M.gguf": "proposed",
        f"{url(hub.front)}/{REPOSITORY}/resolve/main/m-Q8_0.gguf": "m-Q8_0.gguf",
        f"{REPOSITORY}:a@b.gguf": "a@b.gguf",
        f"hf://{REPOSITORY}/x y/m-F16.gguf": "x y/m-F16.gguf",
        f"hf://{REPOSITORY}@refs/pr/2/m-Q4_K_M.gguf": "proposed",
        f"hf:{REPOSITORY}:Q8_0": "m-Q8_0.gguf",
        f"{page}.git": "m-Q4_K_M.gguf",
        f" {REPOSITORY}:Q8_0\r\n": "m-Q8_0.gguf",
    }.items():
        assert taken(hub, address) == expected, address


def test_another_letter_case_finds_the_same_download(hub):
    hub.others[REPOSITORY.upper()] = CHECKPOINT
    assert hub.get() == hub.get(REPOSITORY.upper()) and hub.only_listed()


def test_a_checkpoint_in_a_folder(hub):
    hub.files = {f"step/7/{name}": content for name, content in CHECKPOINT.items()}
    for page in ["tree/main/step/7", "blob/main/step/7/model.safetensors"]:
        assert contents(hub.get(f"hf.co/{REPOSITORY}/{page}")) == CHECKPOINT
    assert "has no folder step/8" in hub.error(f"hf.co/{REPOSITORY}/tree/main/step/8")


def test_names_that_are_refused_with_no_request(hub):
    for name, message in {
        f"{url(hub.storage)}/{REPOSITORY}": "set HF_ENDPOINT",
        "hf.co/owner": "not the address of a model",
        "hf.co/datasets/owner/name": "not the address of a model",
        f"hf.co/{REPOSITORY}/discussions/3": "not the address of a model",
        f"hf.co/{REPOSITORY}/tree/main/%2e%2e/x": "is not a folder",
        f"hf.co/{REPOSITORY}/blob/..%2F..%2Fx/a.gguf": "is not a branch",
        f"{REPOSITORY}@../../x": "is not a branch",
        f"{REPOSITORY}@": "no revision",
        f"{REPOSITORY}:": "no tag",
        "smollm2:135m": "try HuggingFaceTB/SmolLM2-135M-Instruct",
        "qwen3:30b-a3b-q4_K_M": "try Qwen/Qwen3-30B-A3B-GGUF",
        "llama3.2": "try bartowski/Llama-3.2-3B-Instruct-GGUF",
        "other:7b": "owner/name:Q4_K_M",
        "ollama.com/library/qwen3:4b": "try Qwen/Qwen3-4B-GGUF",
        "SmolLM2-135M-Instruct": "named with its owner",
        f"{REPOSITORY}/": f"write {REPOSITORY}\n",
        f"{REPOSITORY}/Q8/m.gguf": f"write {REPOSITORY}:Q8/m.gguf\n",
        "missing.gguf": "No such file or directory\n",
    }.items():
        assert message in hub.error(name) and not hub.requests, name


def test_llama_cpps_options(ggufs, tiny):
    for words in [["-hf", f"{REPOSITORY}:Q8_0"], [f"--hf-repo={REPOSITORY}", "-hff", TAGGED["Q8_0"]]]:
        assert ggufs.command("download", *words).stdout.endswith(f"/{TAGGED['Q8_0']}\n")
    for name in [f"https://hf.co/{REPOSITORY}", f"{url(ggufs.front)}/{REPOSITORY}", f"{REPOSITORY}:Q4_K_M"]:
        assert ggufs.command("download", "-hf", name, "-hff", TAGGED["Q8_0"]).stdout.endswith("Q8_0.gguf\n")
    assert "too many" in complaint(ggufs.command("download", "a/b", "-hf", REPOSITORY), 2)
    assert "needs --hf-repo" in complaint(ggufs.command("download", "a/b", "-hff", "a.gguf"), 2)
    ggufs.files = contents(tiny)
    options = ["--json", "--device=cpu", "-t", 1]
    named = ggufs.command("choose", "hi", "-hf", REPOSITORY, "yes", "no", *options)
    assert json.loads(named.stdout) == json.loads(
        ggufs.command("choose", tiny, "hi", "yes", "no", *options).stdout
    )


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("pull a/b", "'nibble download'"),
        ("rm a/b", "'nibble remove'"),
        ("server", "'nibble serve'"),
        ("clasify", "'nibble classify'"),
        ("rnu", "'nibble run'"),
        ("quantise", "'nibble quantize'"),
        ("a/b hi", "'nibble run a/b'"),
        ("frobnicate", "see 'nibble --help'"),
        ("run m --temperature 1", "mean --temp?"),
        ("run m --top_k=1", "mean --top-k?"),
        ("run m --devcie cpu", "mean --device?"),
        ("run m --max-tokens 9", "mean --predict?"),
        ("run m --ctx 9", "mean --ctx-size?"),
        ("run m -json", "mean --json?"),
        ("run m --hf", "mean -hf?"),
        ("run -m m", "give MODEL as an argument"),
        ("run m -p hi", "give PROMPT as an argument"),
        ("run m --revision v1", "@REVISION"),
        ("run m -z", "see 'nibble run --help'"),
        ("tokenize m --max-tokens 9", "see 'nibble tokenize --help'"),
    ],
)
def test_a_slip_names_the_nearest_thing_that_works(cli, words, advice):
    assert advice in complaint(cli(*words.split()), 2)
