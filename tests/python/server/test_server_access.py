"""Who may use the server, and what it tells of its machine."""

import re
import shutil
from pathlib import Path

import pytest

from serving import CHAT, EVERY_ADDRESS, TEXT, serving

SHORT = {"prompt": "a", "max_tokens": 2}


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, "--allow-host", "llm.example", "--allow-host", "Other.example:443") as running:
        yield running


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.mark.parametrize(
    ("options", "env"), [(("--api-key", "sesame"), {}), ((), {"NIBBLE_API_KEY": "sesame"})]
)
def test_the_key_guards_all_but_health_and_nothing_is_logged(tiny, options, env):
    with serving(tiny, *options, env=env) as server:
        for given in ("", "Bearer ", "Bearer sesam", "Bearer sesamesesame", "Bearer Sesame", "sesame"):
            for path, body in ((TEXT, SHORT), ("/metrics", None), ("/v1/models", None), ("/nothing", None)):
                error = server.refusal(path, body, 401, headers={"Authorization": given})
                assert error["code"] == "invalid_api_key"
        assert server.send(TEXT, {"prompt": "private"}, {"Authorization": "Bearer sesame"})[0] == 200
        assert server.send("/health")[0] == 200
        assert len(server.output().splitlines()) == 2 and "sesame" not in server.output()


def test_web_pages_get_in_only_when_asked_for(server, tiny):
    origin, other = {"Origin": "http://page.invalid", "Content-Type": "text/plain"}, {"Origin": "null"}
    steps = server.metrics()["steps_total"]
    for method in ("POST", "OPTIONS"):
        status, headers, data = server.send(TEXT, SHORT, origin, method)
        assert status == 403 and b"--cors" in data and "access-control" not in str(headers).lower()
    assert server.metrics()["steps_total"] == steps
    assert "access-control" not in str(server.send(TEXT, SHORT)[1]).lower()
    with serving(tiny, "--cors", "*") as asked:
        assert asked.send(TEXT, SHORT, other)[0] == 200
    with serving(tiny, "--cors", origin["Origin"], "--api-key", "k") as asked:
        status, headers, _ = asked.send(TEXT, None, origin, "OPTIONS")
        assert status == 200 and "Authorization" in headers["Access-Control-Allow-Headers"]
        status, headers, _ = asked.send(TEXT, SHORT, origin)
        assert (status, headers["Access-Control-Allow-Origin"]) == (401, origin["Origin"])
        key = {"Authorization": "Bearer k"}
        assert [asked.send(TEXT, SHORT, each | key)[0] for each in (origin, other)] == [200, 403]


def test_keys_come_from_flags_and_files_and_ps_shows_none(tiny, tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfone\r\n\n# two\n  three \nfour")
    options = ["--api-key", "sesame", "--api-key=barley", "--api-key-file", tmp_path / "keys"]
    with serving(tiny, *options, env={"NIBBLE_API_KEY": "inherited"}) as server:
        for key in ("sesame", "barley", "one", "three", "four"):
            assert server.send("/v1/models", None, bearer(key))[0] == 200
        for key in ("", "# two", "two", "inherited", "******"):
            assert server.send("/v1/models", None, bearer(key))[0] == 401
        shown = Path(f"/proc/{server.process.pid}/cmdline").read_text()
        assert "--api-key" in shown and "sesame" not in shown and "barley" not in shown


@pytest.mark.parametrize(("inherited", "status"), [("two", 200), ("", 401)])
def test_a_key_file_adds_to_the_inherited_key(tiny, tmp_path, inherited, status):
    (tmp_path / "keys").write_text("one")
    with serving(tiny, "--api-key-file", tmp_path / "keys", env={"NIBBLE_API_KEY": inherited}) as server:
        statuses = [server.send("/v1/models", None, bearer(key))[0] for key in ("one", inherited, "three")]
    assert statuses == [200, status, 401]


def test_keys_that_would_guard_nothing_are_errors(cli, tiny, tmp_path):
    (tmp_path / "empty").write_text("")
    (tmp_path / "blank").write_text(" \n# a note\n")
    (tmp_path / "utf16").write_text("sesame", "utf-16")
    for options, env, cause in (
        (["--api-key", " "], {}, "empty"),
        ([], {"NIBBLE_API_KEY": ""}, "empty"),
        (["--api-key-file", tmp_path / "empty"], {}, "is empty"),
        (["--api-key", "k", "--api-key-file", tmp_path / "blank"], {}, "is empty"),
        (["--api-key-file", tmp_path / "utf16"], {}, "control character"),
        (["--api-key-file", tmp_path / "absent"], {}, "cannot read"),
        (["--api-key-file", tmp_path], {}, "cannot read"),
        (["--api-key-file", "/dev/zero"], {}, "1 MiB"),
        (["--api-key", "k", "--no-api-key"], {}, "cannot go with"),
        (["--allow-host", "http://llm.example"], {}, "one name"),
        (["--allow-host", "*"], {}, "one name"),
    ):
        done = cli("serve", tiny, "--port", 0, *options, env=env)
        assert done.returncode and cause in done.stderr, options


def test_off_loopback_a_key_is_made_unless_one_is_given_or_declined(tiny, server):
    assert "api_key" not in server.announced
    keys = []
    for _ in range(2):
        with serving(tiny, "--host", EVERY_ADDRESS) as guarded:
            key = guarded.announced["api_key"]
            assert re.fullmatch("[0-9a-f]{48}", key) and key in guarded.output()
            assert [guarded.send(TEXT, SHORT, each)[0] for each in ({}, bearer(key))] == [401, 200]
            keys.append(key)
    assert keys[0] != keys[1]
    named = {"Host": "service:8080"}
    with serving(tiny, "--host", EVERY_ADDRESS, "--api-key", "k") as given:
        assert "api_key" not in given.announced and given.send(TEXT, SHORT, named | bearer("k"))[0] == 200
    with serving(tiny, "--host", EVERY_ADDRESS, "--no-api-key") as unguarded:
        assert unguarded.send(TEXT, SHORT, named)[0] == 200 and "no API key" in unguarded.output()


def test_a_server_with_no_key_answers_only_to_its_own_names(server, tiny):
    """The names go into the header alone: each request is sent to the server's loopback port."""
    own = [
        "localhost",
        "LOCALHOST.:80",
        "127.0.0.1:1",
        "127.9.9.9",
        "[::1]",
        "[::1]:80",
        "[::ffff:127.0.0.1]",
    ]
    for host in [*own, "llm.example", "llm.example:8080", "other.example"]:
        assert server.send("/v1/models", None, {"Host": host})[0] == 200, host
    foreign = [
        "page.invalid",
        "localhost.page.invalid",
        "127.0.0.1.page.invalid",
        "localhost:80@page.invalid",
    ]
    foreign += [
        "0.0.0.0",
        "192.0.2.1",
        "[::]",
        "[::1",
        "[::1]x",
        ":80",
        "a.llm.example",
        "llm.exampl",
        "x" * 999,
    ]
    for host in foreign:
        for path, body in ((TEXT, SHORT), ("/health", None), ("/metrics", None), ("/nothing", None)):
            assert "--allow-host" in server.refusal(path, body, 403, headers={"Host": host})["message"]
    with serving(tiny, "--api-key", "k") as keyed:
        assert keyed.send(TEXT, SHORT, {"Host": "page.invalid"} | bearer("k"))[0] == 200


@pytest.mark.parametrize(
    ("place", "given", "name"),
    [
        ("private/tiny-1.5", "{folder}/", "tiny-1.5"),
        ("private/tiny", ".", "tiny"),
        ("private/models--owner--tiny-2/snapshots/0123abc", "{folder}", "owner/tiny-2"),
    ],
)
def test_replies_name_the_model_and_not_its_path(tiny, tmp_path, place, given, name):
    folder = shutil.copytree(tiny, tmp_path / place)
    with serving(given.format(folder=folder), "--pooling", "last", cwd=folder) as server:
        assert server.ask("/v1/models")["data"][0]["id"] == server.ask(f"/v1/models/{name}")["id"] == name
        for reply in (
            server.ask(TEXT, **SHORT),
            server.ask(CHAT, messages=[{"role": "user", "content": "a"}], max_tokens=1, stream=True)[0],
            server.ask("/v1/embeddings", input="a"),
            server.ask("/v1/rerank", query="a", documents=["a"]),
        ):
            assert reply["model"] == name


def test_a_gguf_file_is_named_by_its_stem(cli, tiny, tmp_path):
    assert cli("quantize", tiny, tmp_path / "tiny-f16.gguf", "--type", "f16").returncode == 0
    with serving(tmp_path / "tiny-f16.gguf") as server:
        assert server.ask("/v1/models")["data"][0]["id"] == "tiny-f16"


def test_a_fault_in_a_file_is_told_with_its_path_only_in_the_log(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "private")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text("{")
    with serving(folder) as server:
        assert "/" not in server.refusal("/v1/embeddings", {"input": "a"})["message"]
        assert f"{folder}/1_Pooling/config.json" in server.output()
