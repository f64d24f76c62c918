"""Downloads, against a mock of the hub on the loopback interface."""

import hashlib
import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from conftest import BUILD
from mock_hub import AT_ONCE, CHECKPOINT, COMMIT, REPOSITORY, SMALL, WEIGHTS, contents, git_hash, hub
from running import complaint, within_limits

__all__ = ["hub"]
INDEX = "model.safetensors.index.json"
MIB = 2**20


def test_only_the_needed_files_and_only_once(hub):
    hub.files |= {"README.md": b"notes", "onnx/model.onnx": WEIGHTS[1:], "pytorch_model.bin": WEIGHTS[2:]}
    folder = hub.get()
    assert folder == hub.home / "hub/models--owner--model/snapshots" / COMMIT
    assert contents(folder) == CHECKPOINT
    assert hub.get() == folder and hub.only_listed()
    for offline in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]:
        assert hub.get(**{offline: "1"}) == folder and not hub.requests
    for name in CHECKPOINT:
        assert hub.with_library(name, local_files_only=True) == folder / name


def test_uses_and_completes_what_huggingface_hub_fetched(hub):
    for name in ["config.json", "model.safetensors"]:
        folder = hub.with_library(name).parent
    assert contents(hub.get()) == CHECKPOINT and not hub.downloads()
    hub.home = hub.home / "other"
    for name in CHECKPOINT:
        folder = hub.with_library(name).parent
    assert hub.get() == folder and hub.only_listed()


EMBEDDER = {
    "modules.json": json.dumps([{"path": ""}, {"path": "pool"}, {"path": "../x"}, {"path": "2_N"}]).encode(),
    "pool/config.json": b'{"pooling_mode": "lasttoken"}',
    "config_sentence_transformers.json": b"{ } ",
    "sentence_bert_config.json": b"{ }  ",
    "generation_config.json": b"{ }   ",
}


def test_the_files_of_an_embedding_model(hub):
    hub.files |= EMBEDDER | {"pool/model.safetensors": WEIGHTS[1:]}
    assert contents(hub.get()) == CHECKPOINT | EMBEDDER
    assert hub.get() and hub.only_listed()


def test_a_download_without_those_files_gains_them_and_runs_until_then(hub):
    for name in CHECKPOINT:
        folder = hub.with_library(name).parent
    hub.files |= EMBEDDER
    assert hub.get(HF_HUB_OFFLINE="1") == folder and not hub.requests
    for hub.refusal in [(503, {}), (404, {"X-Error-Code": "RepoNotFound"})]:
        result = hub.run()
        assert (result.returncode, result.stdout, len(hub.requests)) == (0, f"{folder}\n", 1)
        assert "runs from the cached files" in result.stderr
    hub.refusal = None
    assert contents(hub.get()) == CHECKPOINT | EMBEDDER and not hub.downloads()
    assert hub.get() == folder and hub.only_listed()


@pytest.mark.parametrize(("token", "mode"), [("", 0o644), ("secret", 0o600)])
def test_what_a_token_fetches_is_private(hub, token, mode):
    before = os.umask(0o022)
    try:
        folder = hub.get(HF_TOKEN=token)
    finally:
        os.umask(before)
    assert {(folder / name).stat().st_mode & 0o777 for name in CHECKPOINT} == {mode}


def test_tokenizing_fetches_no_weights(hub):
    hub.run(command="tokenize")
    assert contents(hub.home / "hub/models--owner--model/snapshots" / COMMIT) == SMALL
    assert contents(hub.get()) == CHECKPOINT


def test_sharded_checkpoint(hub):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}})
    needed = {**SMALL, INDEX: index.encode(), "1.safetensors": WEIGHTS, "2.safetensors": WEIGHTS[1:]}
    hub.files = needed | {"consolidated.safetensors": WEIGHTS[2:]}
    folder = hub.get()
    assert contents(folder) == needed
    (folder / "2.safetensors").resolve().unlink()
    assert "HF_HUB_OFFLINE" in hub.error(HF_HUB_OFFLINE="true") and not hub.requests
    assert contents(hub.get()) == needed and len(hub.downloads()) == 1


def test_gguf_files(hub):
    shards = {f"q 4/a#-0000{i}-of-00002.gguf": WEIGHTS[i:] for i in (1, 2)}
    hub.files = {"b.gguf": WEIGHTS, **shards}
    first, second = shards
    assert hub.error().endswith(f"pick one, as {REPOSITORY}:NAME, from b.gguf, {first}\n")
    path = hub.get(f"{REPOSITORY}:{second}")
    assert contents(path.parents[1]) == shards and path.name == Path(first).name
    assert hub.get(f"{REPOSITORY}:{first}") == path and not hub.downloads()
    assert hub.with_library(first, local_files_only=True) == path
    assert "has no file c.gguf" in hub.error(f"{REPOSITORY}:c.gguf")


@pytest.mark.parametrize(
    "name",
    [
        "./x",
        "/no/such",
        "x.gguf",
        "a/b.gguf",
        "a/b.tflite",
        "a/b.litertlm",
        "a/b/c",
        "../x",
        "word",
        "a/",
        "~/x",
    ],
)
def test_missing_paths_use_no_network(hub, name):
    assert f"cannot open {name}" in hub.error(name) and not hub.requests


def test_an_existing_path_wins(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(REPOSITORY).mkdir(parents=True)
    assert hub.get() == Path(REPOSITORY) and not hub.requests


def test_cache_variables(hub, tmp_path):
    assert hub.get(HF_HUB_CACHE=tmp_path / "a").is_relative_to(tmp_path / "a/models--owner--model")
    assert hub.get(HF_HOME="", XDG_CACHE_HOME=tmp_path).is_relative_to(tmp_path / "huggingface/hub")
    assert hub.get(HF_HOME="", XDG_CACHE_HOME="", HOME=tmp_path).is_relative_to(
        tmp_path / ".cache/huggingface/hub"
    )


@pytest.mark.parametrize("hub", [None, "127.0.0.2"], ids=["another port", "another host"], indirect=True)
@pytest.mark.parametrize(("env", "expected"), [({}, "saved"), ({"HF_TOKEN": "given\r\nX-More: 1"}, "given")])
def test_the_token_stays_with_the_hub(hub, env, expected):
    hub.home.mkdir()
    (hub.home / "token").write_text("saved\n")
    hub.get(**env)
    seen = {(server, headers["Authorization"], headers["X-More"]) for server, _, _, headers in hub.requests}
    assert seen == {(hub.front, f"Bearer {expected}", None), (hub.storage, None, None)}


def test_broken_transfers_resume(hub):
    name = f"{REPOSITORY}:a.gguf"
    hub.files, hub.cuts = {"a.gguf": WEIGHTS}, [1000, 2000]
    hub.storage_refusals = [None, None, (403, {})]
    assert "refused access" in hub.error(name)
    assert hub.downloads() == [None, "bytes=1000-", "bytes=3000-"]
    assert not list(hub.home.rglob("*.gguf"))
    assert hub.get(name).read_bytes() == WEIGHTS and hub.downloads() == ["bytes=3000-"]


def test_a_killed_download_is_taken_over(hub):
    name = f"{REPOSITORY}:a.gguf"
    hub.files, hub.cuts = {"a.gguf": WEIGHTS}, [100000]
    hub.line_free.clear()
    options = {
        "env": os.environ | hub.env(),
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }
    with subprocess.Popen([BUILD / "nibble", "download", name], **options) as first:
        while first.poll() is None and not any(
            part.stat().st_size for part in hub.home.rglob("*.incomplete")
        ):
            time.sleep(0.01)
        with subprocess.Popen([BUILD / "nibble", "download", name], **options) as second:
            note = second.stderr.readline()
            first.kill()
            path, _ = second.communicate(timeout=60)
    hub.line_free.set()
    assert note == "waiting for another download of a.gguf\n" and Path(path[:-1]).read_bytes() == WEIGHTS
    assert [header is not None for header in hub.downloads()] == [False, True]


def test_a_server_without_ranges(hub):
    hub.files, hub.cuts, hub.ranges = {"a.gguf": WEIGHTS}, [1000], False
    assert hub.get(f"{REPOSITORY}:a.gguf").read_bytes() == WEIGHTS


@pytest.mark.parametrize("change", [-1, 1])
def test_a_wrong_size_is_not_kept(hub, change):
    hub.lies = {"X-Linked-Size": len(WEIGHTS) + change}
    assert "promised size" in hub.error()
    assert all(len(content) < 1000 for content in contents(hub.home).values())


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
@pytest.mark.parametrize("moves", [False, True])
def test_a_wrong_checksum_is_refused(hub, name, algorithm, moves):
    wrong = CHECKPOINT[name][:-1] + b"!"
    hub.swaps, hub.moves = {CHECKPOINT[name]: wrong}, moves
    hub.small_tag = lambda content: git_hash(content, algorithm)
    assert f"{name} of {REPOSITORY} does not match its checksum" in hub.error()
    assert wrong not in contents(hub.home).values() and "not in the cache" in hub.error(HF_HUB_OFFLINE="1")
    hub.swaps = {}
    assert contents(hub.get()) == CHECKPOINT


@pytest.mark.parametrize("length", [1000, len(WEIGHTS)])
def test_the_checksum_covers_what_an_earlier_run_left(hub, length):
    blobs = hub.home / "hub/models--owner--model/blobs"
    blobs.mkdir(parents=True)
    (blobs / f"{hashlib.sha256(WEIGHTS).hexdigest()}.incomplete").write_bytes(bytes(length))
    assert "does not match its checksum" in hub.error()
    assert contents(hub.get()) == CHECKPOINT


def test_an_empty_file_and_a_mirror_with_tags_of_its_own(hub):
    hub.files["generation_config.json"] = b""
    assert contents(hub.get()) == hub.files
    hub.home, hub.small_tag = hub.home / "other", lambda content: f"5f3e-{len(content)}"
    assert contents(hub.get()) == hub.files


def test_two_processes_download_once(hub):
    hub.files = {"a.gguf": WEIGHTS * 50}
    with ThreadPoolExecutor(3) as pool:
        (path,) = set(pool.map(lambda _: hub.get(f"{REPOSITORY}:a.gguf", keep_log=True), range(3)))
    assert path.read_bytes() == WEIGHTS * 50 and hub.downloads().count(None) == 1


def test_processes_that_fetch_and_quantize_one_model_agree(hub, cli, tiny, tmp_path):
    def choose(model, cache):
        result = cli(
            "choose",
            model,
            "hi",
            "yes",
            "no",
            "--json",
            "--device=cpu",
            "--type=compact",
            "-t",
            1,
            env=hub.env() | {"NIBBLE_CACHE": tmp_path / cache},
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    hub.files = contents(tiny)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(choose, [REPOSITORY] * 4, ["shared"] * 4)) == {choose(tiny, "alone")}
    assert hub.downloads().count(None) == sum(len(content) >= 1000 for content in hub.files.values())
    choose(REPOSITORY, "later")
    assert contents(tmp_path / "shared") == contents(tmp_path / "later") and contents(hub.get()) == hub.files


def test_names_stay_in_the_cache(hub, tmp_path):
    assert "not the name of a GGUF file" in hub.error(f"{REPOSITORY}:../../../../x.gguf") and not hub.requests
    hub.lies = {"X-Linked-Etag": "../../../../x"}
    assert "no valid size, hash and commit" in hub.error()
    hub.commit = "../../../../x"
    assert "no valid file list" in hub.error()
    hub.files, hub.lies = {"a.gguf": WEIGHTS}, {}
    assert "no valid size, hash and commit" in hub.error(f"{REPOSITORY}:a.gguf")
    for number, name in enumerate(["../../../../../x", str(tmp_path / "x"), "..", "", "a\nb", 7]):
        hub.commit = f"{number:040}"
        hub.files = {**SMALL, INDEX: json.dumps({"weight_map": {"a": name}}).encode(), str(name): WEIGHTS}
        assert "shards in its own folder" in hub.error() and not hub.downloads()
    hub.commit = COMMIT
    hub.files = CHECKPOINT | {"../../../../../x": b"listed", "../../../../../config.json": b"listed"}
    assert contents(hub.get()) == CHECKPOINT
    assert list(tmp_path.iterdir()) == [hub.home] and list(hub.home.iterdir()) == [hub.home / "hub"]


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((401, {"X-Error-Code": "GatedRepo"}), "is gated"),
        ((403, {"X-Error-Code": "GatedRepo"}), "is gated"),
        ((401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "not accept the token"),
        ((403, {"X-Error-Message": "Access to this resource is disabled."}), "resource is disabled"),
        ((401, {}), "was not found"),
        ((404, {"X-Error-Code": "RepoNotFound"}), "was not found"),
        ((403, {}), "refused access"),
        ((429, AT_ONCE), "limiting the rate"),
        ((429, {"RateLimit": '"api";r=0;t=555'}), "again in 555 seconds"),
        ((429, {"RateLimit": '"api";r=9;t=55', "Retry-After": 777}), "again in 777 seconds"),
        ((503, AT_ONCE), "HTTP status 503"),
        ((500, AT_ONCE | {"X-Error-Message": "We are\x1b[2J working on it"}), "We are [2J working on it"),
        ((200, {}, b"<html>"), "sent no valid"),
    ],
)
@pytest.mark.parametrize("paths", ["/", f"/{REPOSITORY}/resolve/"])  # anyone may list a gated model
def test_refusals(hub, refusal, message, paths):
    hub.refusal, hub.refused_paths = refusal, paths
    assert message in hub.error() and message in hub.error(f"{REPOSITORY}:a.gguf")


def tiny_values():
    """Just under 64 MiB. As a tree, 5 GB."""
    return b'{"siblings":[' + b"{}," * (64 * MIB // 3 - 9) + b"{}]}"


def nested():
    return b"[" * 65 + b"]" * 65


def index_of(names):
    return json.dumps({"weight_map": dict(enumerate(names))}).encode()


PAST_LIMITS = {
    "larger than 64 MiB": lambda: b" " * (64 * MIB + 1),
    "1048576 values": tiny_values,
    "64 deep": nested,
}
PAST_INDEX_LIMITS = PAST_LIMITS | {
    "1024 bytes": lambda: index_of(["a" * 1025]),
    "4096 files": lambda: index_of(map(str, range(4097))),
}


@pytest.mark.unsanitized
@pytest.mark.parametrize("message", PAST_LIMITS)
def test_a_listing_past_a_limit(hub, cli, message):
    hub.refusal = 200, {}, PAST_LIMITS[message]()
    assert message in complaint(within_limits(cli, "download", REPOSITORY, env=hub.env()))


@pytest.mark.unsanitized
@pytest.mark.parametrize("message", PAST_INDEX_LIMITS)
def test_an_index_past_a_limit(hub, cli, message):
    hub.files = SMALL | {INDEX: PAST_INDEX_LIMITS[message]()}
    for _ in ("fetched", "cached"):
        assert message in complaint(within_limits(cli, "download", REPOSITORY, env=hub.env()))


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("message", "name"),
    [("1024 bytes", "a/" * 509 + "aa.gguf"), ("4096 files", "a-00001-of-04097.gguf")],
    ids=["long", "split"],
)
def test_a_name_past_a_limit(hub, cli, message, name):
    assert message in complaint(within_limits(cli, "download", f"{REPOSITORY}:{name}", env=hub.env()))
    assert not hub.requests


def test_a_large_repository_is_within_the_limits(hub):
    hub.files |= {f"data/{number}, [{{": b"" for number in range(100_000)}
    assert contents(hub.get()) == CHECKPOINT


def test_unreachable_and_pickled(hub):
    hub.files = {**SMALL, "pytorch_model.bin": WEIGHTS}
    assert "pickles" in hub.error()
    hub.close()
    assert "cannot reach" in hub.error()
