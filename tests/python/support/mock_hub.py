"""A mock of the Hugging Face hub on the loopback interface, which huggingface_hub can use too."""

import hashlib
import json
import os
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

from conftest import BUILD

REPOSITORY = "owner/model"
COMMIT = "c0" * 20
WEIGHTS = bytes(range(256)) * 1000
SMALL = {"config.json": b"{}", "tokenizer.json": b"{ }", "tokenizer_config.json": b"{  }"}
CHECKPOINT = {**SMALL, "model.safetensors": WEIGHTS}
AT_ONCE = {"Retry-After": 0}


def git_hash(content, algorithm="sha1"):
    return hashlib.new(algorithm, b"blob %d\0" % len(content) + content).hexdigest()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def url(server):
    return "http://{}:{}".format(*server.server_address)


class Handler(BaseHTTPRequestHandler):
    """As on the real hub, large files redirect to storage, which is a second server, and small ones to
    another path."""

    def log_message(self, *args):
        pass

    def reply(self, status, headers=None, body=b"", cut=None):
        if status is None:  # the connection closes with no answer
            return
        hub = self.server.hub
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, str(value))
            self.end_headers()
            body = body[:cut] if self.command == "GET" else b""
            hub.sent += len(body)
            step = len(body) // 10 + 1 if hub.pause and self.server is hub.storage else len(body) + 1
            for start in range(0, len(body), step):
                time.sleep(hub.pause if start else 0)
                self.wfile.write(body[start : start + step])

    def send_file(self, content, headers):
        hub = self.server.hub
        ranged = hub.ranges and "Range" in self.headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-") if ranged else ("0", "")
        start, end = int(first), int(last) + 1 if last else len(content)
        cut = hub.cuts.pop(0) if hub.cuts and self.command == "GET" and not last else None
        if ranged:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
        self.reply(206 if ranged else 200, headers, hub.swaps.get(content, content)[start:end], cut)
        if cut is not None:
            hub.line_free.wait(60)

    def serve_storage(self, hub):
        refusal = hub.storage_refusals.pop(0) if hub.storage_refusals and self.command == "GET" else None
        if refusal:
            return self.reply(*refusal)
        return self.send_file(hub.stored[self.path[1:]], {"ETag": '"of storage"'})

    def serve_file(self, hub, commit, content):
        if content is None:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if len(content) < 1000:
            tag = f'"{hub.small_tag(content)}"'
            if hub.moves and not self.path.startswith("/moved/"):
                moved = {"Location": f"/moved{self.path}", "X-Repo-Commit": commit, "X-Linked-Etag": tag}
                return self.reply(307, moved, b"Temporary Redirect")
            return self.send_file(content, {"X-Repo-Commit": commit, "ETag": f"W/{tag}"})
        tag = hashlib.sha256(content).hexdigest()
        hub.stored[tag] = content
        linked = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{tag}"', "X-Linked-Size": len(content)}
        return self.reply(302, {"Location": f"{url(hub.storage)}/{tag}", **linked, **hub.lies})

    def do_GET(self):
        hub = self.server.hub
        hub.requests.append((self.server, self.command, self.path, self.headers))
        if self.server is hub.storage:
            return self.serve_storage(hub)
        hub.awake.wait(60)
        if hub.refusals:
            return self.reply(*hub.refusals.pop(0))
        if hub.refusal and self.path.startswith(hub.refused_paths):
            return self.reply(*hub.refusal)
        if self.headers["Authorization"] == "Bearer expired":
            return self.reply(401, {"X-Error-Message": 'User Access Token "mine" is expired'})
        path = self.path.removeprefix("/moved").removeprefix("/api/models")
        _, owner, name, kind, revision, *file = map(unquote, path.split("/", 5))
        revisions = hub.revisions_of(f"{owner}/{name}")
        if not revisions:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if revision not in revisions or (kind == "revision" and file):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = revisions[revision]
        if kind == "revision":
            listing = {"sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, body=json.dumps(listing).encode())
        return self.serve_file(hub, commit, files.get(file[0]))

    do_HEAD = do_GET


class Hub:
    def __init__(self, cli, home, storage_host=None):
        self.cli, self.home = cli, home
        self.files, self.commit = dict(CHECKPOINT), COMMIT
        self.branches = {}  # other revisions, each with its commit and files
        self.others = {}  # other repositories, each with its files
        self.requests, self.sent, self.stored = [], 0, {}
        self.refusal, self.refused_paths = None, "/"  # for every request
        self.refusals, self.storage_refusals, self.cuts = [], [], []  # one for each next request
        self.lies, self.swaps, self.small_tag = {}, {}, git_hash
        self.ranges, self.moves, self.pause = True, True, 0
        self.line_free = threading.Event()  # while it is clear, a transfer that is cut hangs instead
        self.awake = threading.Event()  # while it is clear, requests hang
        self.line_free.set()
        self.awake.set()
        self.front = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        storage = (storage_host, self.front.server_port) if storage_host else ("127.0.0.1", 0)
        self.storage = ThreadingHTTPServer(storage, Handler)
        for server in (self.front, self.storage):
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def revisions_of(self, repository):
        if repository in self.others:
            return dict.fromkeys(["main", COMMIT], (COMMIT, self.others[repository]))
        named = {"main": (self.commit, self.files), **self.branches} if repository == REPOSITORY else {}
        return named | {commit: (commit, files) for commit, files in named.values()}

    def close(self):
        self.line_free.set()
        self.awake.set()
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()

    def env(self):
        unset = [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]
        return dict.fromkeys(unset, "") | {
            "HF_HOME": str(self.home),
            "HF_ENDPOINT": url(self.front) + "/",
            "NIBBLE_CACHE": str(self.home / "quantized"),
            "no_proxy": "*",
        }

    def command(self, *words, **env):
        return self.cli(*words, env=self.env() | env)

    def start(self, *words, prefix=(), stderr=subprocess.PIPE, **env):
        command = [*prefix, BUILD / "nibble", *words]
        env = os.environ | self.env() | env
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=stderr, text=True)

    def run(self, name=REPOSITORY, *options, command="download", keep_log=False, **env):
        if not keep_log:
            self.requests.clear()
            self.sent = 0
        return self.command(command, name, *options, **env)

    def get(self, *args, **env):
        result = self.run(*args, **env)
        assert result.returncode == 0, result.stderr
        self.notes = result.stderr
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

    def only_listed(self):
        return [path.startswith("/api/") for _, _, path, _ in self.requests] == [True]

    def unfinished(self):
        return [path for path in self.home.rglob("*.incomplete") if path.parent.name == "blobs"]

    def with_library(self, name, **options):
        from huggingface_hub import hf_hub_download

        place = {"cache_dir": self.home / "hub", "endpoint": url(self.front)}
        return Path(hf_hub_download(REPOSITORY, name, token=False, **place, **options))


@pytest.fixture
def hub(cli, tmp_path, request):
    mock = Hub(cli, tmp_path / "home", getattr(request, "param", None))
    yield mock
    mock.close()
