"""Downloads when the hub, the token or the filesystem fails, or the user stops them."""

import base64
import email.utils
import os
import pty
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from huggingface_hub import scan_cache_dir

from mock_hub import AT_ONCE, CHECKPOINT, REPOSITORY, WEIGHTS, contents, hub, url
from running import wait_until

__all__ = ["hub"]
NAME = f"{REPOSITORY}:a.gguf"
NO_ANSWER = (None,)
LATER = "d1" * 20


def timed(function, *arguments, **options):
    start = time.monotonic()
    return function(*arguments, **options), time.monotonic() - start


def test_passing_failures_are_tried_again(hub):
    hub.files = {"a.gguf": WEIGHTS}
    hub.refusals = [(429, AT_ONCE), (503, AT_ONCE), (408, AT_ONCE), (502, AT_ONCE)]
    hub.cuts, hub.storage_refusals = [1000], [None, NO_ANSWER, (500, AT_ONCE)]
    assert hub.get(NAME).read_bytes() == WEIGHTS and not hub.notes
    assert hub.downloads() == [None, *["bytes=1000-"] * 3]


def test_the_waits_grow(hub):
    hub.refusals = [(503, {})] * 3
    assert timed(hub.get)[1] > 0.25 + 0.5 + 1


@pytest.mark.parametrize("form", ["seconds", "date", "RateLimit"])
def test_the_hub_says_how_long_to_wait(hub, form):
    soon = int(time.time()) + 2
    headers, earliest = {
        "seconds": ({"Retry-After": 1}, time.time() + 1),
        "date": ({"Retry-After": email.utils.formatdate(soon, usegmt=True)}, soon),
        "RateLimit": ({"RateLimit": '"api";r=0;t=1'}, time.time() + 1),
    }[form]
    hub.refusals = [(429, headers)]
    hub.get()
    assert time.time() > earliest


def test_progress_resets_the_count(hub):
    hub.files, hub.cuts = {"a.gguf": WEIGHTS}, [1000] * 9
    hub.storage_refusals = [None, *[(503, AT_ONCE)] * 5] * 9
    assert hub.get(NAME).read_bytes() == WEIGHTS and len(hub.downloads()) == 55


def test_failures_with_no_progress_end(hub):
    hub.files, hub.storage_refusals = {"a.gguf": WEIGHTS}, [(503, AT_ONCE)] * 99
    assert "503" in hub.error(NAME) and len(hub.downloads()) == 7 and not hub.unfinished()


def test_a_stalled_transfer_goes_on(hub):
    hub.files, hub.cuts = {"a.gguf": WEIGHTS}, [0]
    hub.line_free.clear()
    assert hub.get(NAME, HF_HUB_DOWNLOAD_TIMEOUT="1").read_bytes() == WEIGHTS and len(hub.downloads()) == 2


def test_a_changed_repository_is_followed(hub):
    old = hub.get()
    hub.commit, hub.files["tokenizer.json"] = LATER, b"[]"
    assert contents(hub.get()) == hub.files and not hub.downloads() and contents(old) == CHECKPOINT
    assert hub.get(HF_HUB_OFFLINE="1").name == LATER
    hub.commit, hub.files["model.safetensors"] = "e2" * 20, WEIGHTS[1:]
    assert contents(hub.get()) == hub.files and not scan_cache_dir(hub.home / "hub").warnings


def test_unchanged_gguf_files_follow_their_branch(hub):
    hub.files = {f"m-{tag}.gguf": WEIGHTS + tag.encode() for tag in ["Q8_0", "Q4_0", "Q6_K", "Q2_K"]}
    for tag in ["Q8_0", "Q4_0", "Q6_K"]:
        hub.get(f"{REPOSITORY}:{tag}")
    hub.commit, hub.files["m-Q6_K.gguf"] = LATER, WEIGHTS
    del hub.files["m-Q4_0.gguf"]
    snapshot = hub.get(f"{REPOSITORY}:Q2_K").parent
    assert set(contents(snapshot)) == {"m-Q8_0.gguf", "m-Q2_K.gguf"} and len(hub.downloads()) == 1


def test_unchanged_weights_follow_a_tokenizers_update(hub):
    hub.get()
    hub.commit = LATER
    hub.run(command="tokenize")
    folder = hub.get(HF_HUB_OFFLINE="1")
    assert folder.name == LATER and contents(folder) == CHECKPOINT


@pytest.mark.parametrize("name", [REPOSITORY, NAME, f"{REPOSITORY}:a"])
def test_the_cache_serves_when_the_hub_does_not(hub, name):
    hub.files["a.gguf"] = WEIGHTS[1:]
    path = hub.get(name)
    for hub.refusal in [(503, {}), (429, {"Retry-After": 60}), NO_ANSWER, (401, {}), (200, {}, b"<html>")]:
        assert hub.get(name) == path and "cached files" in hub.notes and len(hub.requests) == 1
    hub.close()
    assert hub.get(name) == path and "cannot reach" in hub.notes


def test_a_silent_hub_is_soon_given_up(hub):
    path = hub.get()
    hub.awake.clear()
    found, seconds = timed(hub.get, HF_HUB_ETAG_TIMEOUT="1")
    assert found == path and seconds < 20


def test_a_failed_update_leaves_the_cached_model(hub):
    old = hub.get()
    hub.commit, hub.files["model.safetensors"] = LATER, WEIGHTS[1:]
    hub.storage_refusals = [(403, {})]
    assert hub.get() == old and "may be out of date" in hub.notes and hub.get(HF_HUB_OFFLINE="1") == old
    assert contents(hub.get()) == hub.files


def test_an_expired_token(hub):
    assert contents(hub.get(HF_TOKEN="expired")) == CHECKPOINT and "expired" in hub.notes
    assert [headers["Authorization"] for *_, headers in hub.requests].count("Bearer expired") == 1
    assert "may have expired" in hub.error("owner/private", HF_TOKEN="expired")


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"HF_TOKEN": " "},
        {"HUGGING_FACE_HUB_TOKEN": "older"},
        {"HUGGING_FACE_HUB_TOKEN": "older", "HF_TOKEN": "newer"},
        {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "True"},
        {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_TOKEN": "newer"},
        {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "0", "HF_TOKEN": "newer"},
    ],
)
def test_the_token_is_the_one_that_huggingface_hub_sends(hub, env, monkeypatch):
    from huggingface_hub import constants, utils

    hub.home.mkdir()
    (hub.home / "token").write_text("saved\n")
    for name, value in (hub.env() | env).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(hub.home / "token"))
    disabled = constants._is_true(env.get("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", disabled)
    hub.get(**env)
    sent = {headers["Authorization"] for server, _, _, headers in hub.requests if server is hub.front}
    assert sent == {utils.build_hf_headers().get("authorization")}


def test_a_mirrors_password_is_sent_and_never_shown(hub):
    mirror = url(hub.front).replace("//", "//user:secret@")
    hub.get(HF_ENDPOINT=mirror)
    assert hub.requests[0][3]["Authorization"] == "Basic " + base64.b64encode(b"user:secret").decode()
    for name in ("owner/missing", "other:7b", "https://example.invalid/a/b"):
        message = hub.error(name, HF_ENDPOINT=mirror)
        assert url(hub.front) in message and "secret" not in message


def test_a_file_over_50_gb(hub):
    hub.lies = {"X-Linked-Size": 50 * 10**9 + 1}
    assert re.search("50.0 GB.* Xet.* hf download owner/model", hub.error()) and None not in hub.downloads()


# As on exFAT and some network mounts.
PLAIN_FILESYSTEM = """
#include <errno.h>
int flock(int descriptor, int operation) { errno = ENOSYS; return -1; }
int symlink(const char *target, const char *link) { errno = EPERM; return -1; }
int linkat(int a, const char *from, int b, const char *to, int flags) { errno = EPERM; return -1; }
"""


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    library = tmp_path_factory.mktemp("plain") / "plain.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=PLAIN_FILESYSTEM.encode(), check=True
    )
    return {"LD_PRELOAD": str(library)}


@pytest.mark.unsanitized
def test_a_filesystem_without_links_or_locks(hub, plain):
    hub.cuts, hub.storage_refusals, hub.moves = [None] * 3 + [1000], [None, (403, {})], False
    assert "refused access" in hub.error(**plain)
    folder = hub.get(**plain)
    assert contents(folder) == CHECKPOINT and hub.downloads() == ["bytes=1000-"]
    assert not any(path.is_symlink() for path in hub.home.rglob("*")) and not hub.unfinished()
    assert list(contents(hub.home).values()).count(WEIGHTS) == 1
    assert hub.with_library("model.safetensors") == folder / "model.safetensors"
    assert hub.get(**plain) == folder and hub.only_listed()
    assert hub.run(command="remove", **plain).returncode == 0 and not contents(hub.home)


@pytest.mark.unsanitized
def test_processes_without_locks_do_not_mix_their_bytes(hub, plain):
    hub.files, hub.pause = {"a.gguf": WEIGHTS}, 0.01
    with ThreadPoolExecutor(3) as pool:
        (path,) = set(pool.map(lambda _: hub.get(NAME, **plain), range(3)))
    assert path.read_bytes() == WEIGHTS and not hub.unfinished()


@pytest.mark.unsanitized
def test_a_blob_that_others_link_to_stays(hub, plain):
    old = hub.get()
    hub.commit = LATER
    assert contents(hub.get(HF_HUB_DISABLE_SYMLINKS="1")) == CHECKPOINT and not hub.downloads()
    hub.commit = "e2" * 20
    assert contents(hub.get(**plain)) == contents(old) == CHECKPOINT


def start_and_stall(hub, **options):
    hub.files, hub.cuts = {"a.gguf": WEIGHTS}, [100_000]
    hub.line_free.clear()
    process = hub.start("download", NAME, **options)
    wait_until(lambda: [path.stat().st_size for path in hub.unfinished()] == [100_000])
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_only_what_resumes(hub, number):
    with start_and_stall(hub, prefix=["env", "--default-signal"]) as process:
        process.send_signal(number)
        assert process.wait(10) == -number
    assert [content for content in contents(hub.home).values() if content] == [WEIGHTS[:100_000]]
    assert hub.get(NAME).read_bytes() == WEIGHTS and hub.downloads() == ["bytes=100000-"]


def test_a_signal_ends_a_wait_and_leaves_no_temporary_file(hub, tmp_path):
    hub.files, hub.storage_refusals = {"a.gguf": WEIGHTS * 2}, [(429, {"Retry-After": 100})]
    with hub.start("download", NAME, TMPDIR=str(tmp_path)) as process:
        assert "again in 100 seconds" in process.stderr.readline() and list(tmp_path.glob("nibble-*"))
        process.terminate()
        assert process.wait(10) == -signal.SIGTERM and not list(tmp_path.glob("nibble-*"))


def test_nohup_is_respected(hub):
    with start_and_stall(hub, prefix=["nohup"]) as process:
        process.send_signal(signal.SIGHUP)
        hub.line_free.set()
        assert process.wait(30) == 0


def test_the_bar_has_the_size_speed_and_time_left_of_all_shards(hub):
    hub.files = {f"a-0000{number}-of-00002.gguf": WEIGHTS[number:] * 4 for number in (1, 2)}
    hub.pause, hub.ranges, shown = 0.08, False, b""
    ours, theirs = pty.openpty()
    with hub.start("download", REPOSITORY, "--force", stderr=theirs) as process:
        os.close(theirs)
        with suppress(OSError):
            while True:
                shown += os.read(ours, 4096)
        os.close(ours)
    bars = re.findall(rb"downloading \[[#-]+\] +(\d+)% [\d.]+ .B of 2\.0 MB, [\d.]+ .B/s, 0:\d\d left", shown)
    assert process.returncode == 0 and int(bars[0]) < 50 < int(bars[-1]) and shown.endswith(b"\r\x1b[K")
