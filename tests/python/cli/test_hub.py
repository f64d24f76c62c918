"""Hub names, against a mock on the loopback interface."""

import hashlib
import json
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from huggingface_hub import hf_hub_download

from conftest import BUILD
from running import complaint, within_limits

REPOSITORY = "owner/model"
COMMIT = "c0" * 20
WEIGHTS = bytes(range(256)) * 1000
SMALL = {"config.json": b"{}", "tokenizer.json": b"{ }", "tokenizer_config.json": b"{  }"}
CHECKPOINT = {**SMALL, "model.safetensors": WEIGHTS}
INDEX = "model.safetensors.index.json"
MIB = 2**20


def git_hash(content, algorithm="sha1"):
    return hashlib.new(algorithm, b"blob %d\0" % len(content) + content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """As on the real hub, large files redirect to storage, which is a second server, and small ones to
    another path."""

    def log_message(self, *args):
        pass

    def reply(self, status, headers=None, body=b"", cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def send_file(self, content, headers):
        hub = self.server.hub
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if hub.ranges else 0
        cut = hub.cuts.pop(0) if hub.cuts and self.command == "GET" else None
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        content = hub.swaps.get(content, content)
        self.reply(206 if start else 200, headers, content[start:], cut)
        if cut is not None:
            hub.line_free.wait(60)

    def do_GET(self):
        hub = self.server.hub
        hub.requests.append((self.server, self.command, self.path, self.headers))
        if self.server is hub.storage:
            return self.send_file(hub.files[unquote(self.path[1:])], {"ETag": '"of storage"'})
        if hub.refusal and self.path.startswith(hub.refused_paths):
            return self.reply(*hub.refusal)
        if self.path == f"/api/models/{REPOSITORY}/revision/main":
            listing = {"sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            return self.reply(200, body=json.dumps(listing).encode())
        quoted = self.path.split("/", 5)[-1]
        content = hub.files.get(unquote(quoted))
        if content is None:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        if len(content) < 1000:
            tag, place = f'"{hub.small_tag(content)}"', f"/moved/{REPOSITORY}/{hub.commit}/{quoted}"
            if hub.moves and self.path != place:
                moved = {"Location": place, "X-Repo-Commit": hub.commit, "X-Linked-Etag": tag}
                return self.reply(307, moved, b"Temporary Redirect")
            return self.send_file(content, {"X-Repo-Commit": hub.commit, "ETag": f"W/{tag}"})
        tag = f'"{hashlib.sha256(content).hexdigest()}"'
        linked = {"X-Repo-Commit": hub.commit, "X-Linked-Etag": tag, "X-Linked-Size": len(content)}
        return self.reply(302, {"Location": f"{url(hub.storage)}/{quoted}", **linked, **hub.lies})

    do_HEAD = do_GET


def url(server):
    return "http://{}:{}".format(*server.server_address)


class Hub:
    def __init__(self, cli, home, storage_host=None):
        self.cli, self.home = cli, home
        self.files, self.commit = dict(CHECKPOINT), COMMIT
        self.requests, self.cuts, self.lies, self.ranges, self.refusal = [], [], {}, True, None
        self.swaps, self.small_tag, self.moves, self.refused_paths = {}, git_hash, True, "/"
        self.line_free = threading.Event()  # while it is clear, a transfer that is cut hangs instead
        self.line_free.set()
        self.front = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        storage = (storage_host, self.front.server_port) if storage_host else ("127.0.0.1", 0)
        self.storage = ThreadingHTTPServer(storage, Handler)
        for server in (self.front, self.storage):
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()

    def env(self):
        unset = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"]
        base = {"HF_HOME": str(self.home), "HF_ENDPOINT": url(self.front) + "/", "no_proxy": "*"}
        return dict.fromkeys(unset, "") | base

    def run(self, name=REPOSITORY, command="download", keep_log=False, **env):
        if not keep_log:
            self.requests.clear()
        return self.cli(command, name, env=self.env() | env)

    def get(self, *args, **env):
        result = self.run(*args, **env)
        assert result.returncode == 0, result.stderr
        return Path(result.stdout.rstrip("\n"))

    def error(self, *args, **env):
        result = self.run(*args, **env)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.stderr
        return result.stderr

    def downloads(self):
        """The Range header of each download from storage."""
        return [
            h["Range"] for server, verb, _, h in self.requests if server is self.storage and verb == "GET"
        ]

    def with_library(self, name, **options):
        cache = self.home / "hub"
        return Path(
            hf_hub_download(
                REPOSITORY, name, cache_dir=cache, endpoint=url(self.front), token=False, **options
            )
        )


@pytest.fixture
def hub(cli, tmp_path, request):
    mock = Hub(cli, tmp_path / "home", getattr(request, "param", None))
    yield mock
    mock.close()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_the_needed_files_and_only_once(hub):
    hub.files |= {"README.md": b"notes", "onnx/model.onnx": WEIGHTS[1:], "pytorch_model.bin": WEIGHTS[2:]}
    folder = hub.get()
    assert folder == hub.home / "hub/models--owner--model/snapshots" / COMMIT
    assert contents(folder) == CHECKPOINT
    for offline in ["", "1"]:
        assert hub.get(HF_HUB_OFFLINE=offline) == folder and not hub.requests
    for name in CHECKPOINT:
        assert hub.with_library(name, local_files_only=True) == folder / name


def test_uses_and_completes_what_huggingface_hub_fetched(hub):
    for name in ["config.json", "model.safetensors"]:
        folder = hub.with_library(name).parent
    assert contents(hub.get()) == CHECKPOINT and not hub.downloads()
    hub.home = hub.home / "other"
    for name in CHECKPOINT:
        folder = hub.with_library(name).parent
    hub.commit = "d1" * 20  # a later commit is no reason to fetch the weights again
    assert hub.get() == folder and {verb for _, verb, _, _ in hub.requests} == {"HEAD"}
    assert hub.get() == folder and not hub.requests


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
    assert hub.get() and not hub.requests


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
    assert hub.get() == folder and not hub.requests


def test_an_adapter_is_refused_before_any_weights(hub):
    hub.files["adapter_config.json"] = b"{}"
    assert "adapter_config.json" in hub.error() and not hub.downloads()
    hub.home, hub.files = hub.home / "other", {"adapter_config.json": b"{}"}
    assert "is an adapter" in hub.error()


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


def test_an_unknown_architecture_is_refused_before_its_weights(hub):
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    assert "mamba" in hub.error() and not hub.downloads()
    hub.run(command="inspect")
    assert len(hub.downloads()) == 1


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
    assert hub.error().endswith(f"pick one, as {REPOSITORY}:FILE, from b.gguf, {first}\n")
    path = hub.get(f"{REPOSITORY}:{second}")
    assert contents(path.parents[1]) == shards and path.name == Path(first).name
    assert hub.get(f"{REPOSITORY}:{first}") == path and not hub.requests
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
    hub.files, hub.cuts = {"a.gguf": WEIGHTS}, [1000, 2000, 0]
    assert "cannot finish the download" in hub.error(name)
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
    assert path.read_bytes() == WEIGHTS * 50 and len(hub.downloads()) == 1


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
    assert len(hub.downloads()) == sum(len(content) >= 1000 for content in hub.files.values())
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
        ((429, {}), "limiting the rate"),
        ((429, {"RateLimit": '"api";r=0;t=55'}), "again in 55 seconds"),
        ((429, {"RateLimit": '"api";r=9;t=55', "Retry-After": 7}), "again in 7 seconds"),
        ((503, {}), "HTTP status 503"),
        ((500, {"X-Error-Message": "We are\x1b[2J working on it"}), "We are [2J working on it"),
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
