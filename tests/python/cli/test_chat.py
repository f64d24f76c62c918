"""The chat of `nibble run`, through a pseudo-terminal."""

import itertools
import json
import os
import re
import signal
import stat
from pathlib import Path

import pytest

import llamas
from running import wait_until
from terminals import PROMPT, chatting, replies_to

CTRL_C, UP, LEFT = b"\x03", b"\x1b[A", b"\x1b[D"
PASTES_ON, PASTES_OFF = b"\x1b[?2004h", b"\x1b[?2004l"
CODE = 'def f():\n\t"""Naïve 日本語 😀"""\n\n/bye\n\treturn 1'


def scripted(tmp_path_factory, script):
    tokenizer = llamas.small_tokenizer()
    llama = llamas.scripted_llama(tokenizer, script)
    llama.config.max_position_embeddings = 100_000
    return llamas.save(tmp_path_factory.mktemp("scripted"), llama, tokenizer)


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    """Always answers "very good"."""
    return scripted(tmp_path_factory, {"Ċ": "very", "very": "Ġgood"})


@pytest.fixture(scope="module")
def unending(tmp_path_factory):
    return scripted(tmp_path_factory, {"Ċ": "4", "4": "4"})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def chat(chatty):
    with chatting(chatty, "-c", 8192, "-t", 1) as chat:
        yield chat
        assert chat.leave() == 0


def saved(chat):
    assert "Saved" in chat.enter("/save --force seen.json")
    return [(each["role"], each["content"]) for each in json.loads(Path("seen.json").read_text())]


def asked(chat):
    return [content for role, content in saved(chat) if role == "user"]


def bracketed(text):
    return f"\x1b[200~{text}\x1b[201~"


def test_the_conversation_is_kept(chatty):
    replies = replies_to([chatty, "-c", 80], "hi", "x" * 80, "", "hi")
    assert [reply["prompt_tokens"] for reply in replies] == [21, 46]


# ---- Keys and pastes ----


@pytest.mark.parametrize("newline", ["\n", "\r", "\r\n"])
@pytest.mark.parametrize("wrap", [bracketed, str])
def test_a_paste_is_one_turn(chatty, wrap, newline):
    with chatting(chatty, "-t", 1, env={"LC_ALL": "C"}) as chat:
        assert chat.enter(wrap(CODE.replace("\n", newline))).count("very good") == 1
        assert asked(chat) == [CODE]


def test_a_bracketed_paste_waits_for_enter_and_holds_no_keys(chat):
    chat.press("See: " + bracketed("a\x04\x7f\x1b[31mb\x1b]0;title\x07\n"))
    assert "\x1b]" not in chat.until(b"... ")
    chat.enter("why?")
    chat.enter(b"[]" + LEFT + bracketed("1\n2").encode())
    assert asked(chat) == ["See: a\x04\x7f\x1b[31mb\x1b]0;title\x07\nwhy?", "[1\n2]"]


@pytest.mark.parametrize("wrap", [bracketed, str])
def test_a_line_may_be_longer_than_the_terminals_buffer(chat, wrap):
    text = "first\n" + "é very good" * 900
    chat.enter(wrap(f"/system {text}"))  # which the model need not read
    assert saved(chat) == [("system", text)]


def test_three_quotes_hold_several_lines(chat):
    for line in ('"""', "one", "", "/bye"):
        chat.press(line + "\r")
        chat.until(b"\n... ")
    chat.enter('two"""')
    chat.enter('"""/clear"""')
    chat.enter(bracketed('"""A docstring."""\nimport os'))
    chat.press('/system """Be\r')
    chat.until(b"\n... ")
    chat.enter('brief."""')
    assert saved(chat)[0] == ("system", "Be\nbrief.")
    assert asked(chat) == ["one\n\n/bye\ntwo", "/clear", '"""A docstring."""\nimport os']


@pytest.mark.parametrize("half", ["half", '"""\rhalf', bracketed("one\nhalf"), "\x1b[200~half"], ids=range(4))
def test_ctrl_c_clears_what_is_typed(chat, half):
    chat.press(half)
    chat.until(b"half")
    chat.press(CTRL_C)
    assert "Ctrl-D" not in chat.until(PROMPT)
    chat.enter("whole")
    assert asked(chat) == ["whole"]


def test_ctrl_c_stops_an_answer_and_never_the_chat(unending):
    with chatting(unending, "-c", 100_000, "-t", 1) as chat:
        for _ in range(2):
            chat.press("go\r")
            chat.until(b"444")
            chat.press(CTRL_C)
            assert "answer:" in chat.until(PROMPT)
        chat.press("x")
        chat.until(b"x")
        chat.press(CTRL_C)
        chat.until(PROMPT)
        assert [content[:2] for _, content in saved(chat)] == ["go", "44"] * 2
        assert chat.leave(b"/bye\r") == 0


def test_what_is_typed_before_the_prompt_counts(chatty):
    with chatting(chatty, waits=False) as chat:
        chat.press("hi\r")
        chat.until(b"very good")
        assert chat.leave() == 0


# ---- The terminal ----


@pytest.mark.parametrize("answering", [False, True])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_the_terminal_as_it_was(unending, number, answering):
    with chatting(unending, "-c", 100_000, "-t", 1) as chat:
        chat.press("go\r" if answering else "go")
        chat.until(b"444" if answering else b"go")
        assert chat.modes() != chat.found
        chat.process.send_signal(number)
        chat.until(PASTES_OFF)
        assert (chat.process.wait(60), chat.modes()) == (-number, chat.found)


@pytest.mark.parametrize("piped", [[], ["stderr"]])
@pytest.mark.parametrize("keys", [b"\x04", b"/bye\r"])
def test_leaving_leaves_the_terminal_as_it_was(chatty, keys, piped):
    with chatting(chatty, piped=piped) as chat:
        assert PASTES_ON.decode() in chat.greeting and "very good" in chat.enter("hi")
        assert (chat.leave(keys), chat.modes()) == (0, chat.found)
        chat.until(PASTES_OFF)


def test_ctrl_z_gives_the_terminal_back_until_the_chat_goes_on(chatty):
    shell = ["bash", "-mc", '"$@"; echo stopped; read -r; fg', "bash"]
    with chatting(chatty, prefix=shell) as chat:
        chat.press("ha")
        chat.until(b"ha")
        editing = chat.modes()
        chat.press(b"\x1a")
        assert PASTES_OFF.decode() in chat.until(b"stopped")
        assert chat.modes() == chat.found
        chat.press("\n")
        chat.until(PASTES_ON)
        wait_until(lambda: chat.modes() == editing)
        chat.enter("lf")
        assert asked(chat) == ["half"]
        assert chat.leave() == 0


def test_escape_sequences_reach_a_pipe_but_not_the_terminal(cli, tmp_path_factory):
    spelled = ["Ċ", "ě", "]", "0", ";", "ć", "Â", "Ľ", "!"]  # the bytes of ESC ] 0 ; BEL CSI !
    model = scripted(tmp_path_factory, dict(itertools.pairwise(spelled)))
    assert cli("run", model, "hi").stdout == "\x1b]0;\x07\x9b!\n"
    Path("\x9b.json").write_text(json.dumps([{"role": "system", "content": "\x1b]0;x\x07\x9b"}]))
    for flags in ([], ["--json"]):
        with chatting(model, *flags) as chat:
            shown = chat.enter("hi")
            assert r"\u001b]0;\u0007\u009b!" in shown.lower()
            shown += chat.enter(bracketed("/load \x9b.json")) + chat.enter("/system")
            assert r"0;x\u0007" in shown and not re.search("\x1b]|\x9b", shown)


# ---- The context ----


def test_a_full_context_drops_the_oldest_turns_in_large_cuts(chatty):
    with chatting(chatty, "-c", 400, "--system", "s" * 20, "--json", piped=["stdout"]) as chat:
        cuts = ["dropped" in chat.enter("hi") for _ in range(26)]
        assert len(saved(chat)) == 1 + 2 * 26
        chat.leave()
        sizes = [json.loads(line)["prompt_tokens"] for line in chat.process.stdout]
    first, turn = sizes[0], sizes[1] - sizes[0]
    assert cuts == [False] + [later < earlier for earlier, later in itertools.pairwise(sizes)]
    assert 2 <= sum(cuts) <= 3 and 300 - turn < max(sizes) <= 300
    assert first > 20 + 21 and all((size - first) % turn == 0 for size in sizes)  # the system message stays


def test_a_cut_spares_the_last_turn_and_a_message_too_long_cuts_nothing(chatty):
    with chatting(chatty, "-c", 400, "--json", piped=["stdout"]) as chat:
        assert "dropped" not in chat.enter("a" * 100) + chat.enter("b" * 140)
        assert re.search(r"too long.* 400", chat.enter("c" * 400))
        assert "oldest 2 messages" in chat.enter("d" * 50)
        assert [text[0] for text in asked(chat)] == ["a", "b", "d"]


def test_an_answer_that_fills_the_context_does_not_end_the_chat(unending):
    with chatting(unending, "-c", 64) as chat:
        assert "cut the answer short" in chat.enter("go")
        assert re.search(r"(?s)dropped.*4444", chat.enter("go"))
        assert chat.leave() == 0


# ---- Commands ----


def test_help_clear_and_system(chat):
    assert {"/clear", "/system", "/read", "/save", "/load", "/bye"} <= set(chat.enter("/help").split())
    for line in ("hi", "/system Be brief.", "/clear", "again"):
        chat.enter(line)
    assert "too long" in chat.enter(bracketed("/system " + "x" * 9000))
    assert "Be brief." in chat.enter("/system")
    assert saved(chat) == [("system", "Be brief."), ("user", "again"), ("assistant", "very good")]
    chat.enter('/system ""')
    assert saved(chat)[0] == ("user", "again")


def test_a_mistyped_command_is_not_sent_but_a_path_is(chat):
    for line, advice in [
        ("/claer", "/clear"),
        ("/Help", "/help"),
        ("/xyzzy now", "/help"),
        ("/read", "FILE"),
    ]:
        assert re.search(f"nibble: .*{advice}", chat.enter(line))
    assert "nibble: " in chat.enter("/clear the table")
    messages = ["/etc/hosts is what?", "/tmp is full", "/* why */", "/notes.txt", "/help\nme"]
    for line in messages:
        chat.enter(bracketed(line))
    assert asked(chat) == messages


def test_read_adds_files_to_the_next_message(chat):
    Path("a b.txt").write_text("\ufeffone\n")
    Path("c.txt").write_text("two")
    Path("latin.txt").write_bytes(b"caf\xe9")
    Path("long.txt").write_text("x" * 9000)
    Path("empty.txt").touch()
    with open("huge.txt", "wb") as huge:
        huge.truncate(17 << 20)
    os.mkfifo("pipe")
    chat.enter("/read 'a b.txt'")
    faults = {"latin.txt": "UTF-8", "long.txt": "too long", "empty.txt": "empty", "huge.txt": "16 MiB"}
    for name, cause in (faults | {"pipe": "pipe", ".": "folder", "none": "No such file"}).items():
        assert re.search(f"nibble: .*{cause}", chat.enter(f"/read {name}"))
    for line in (f"/read {Path.cwd()}/c.txt ", "Compare.", "Thanks."):
        chat.enter(line)
    Path("long.txt").write_text("x" * 8000)
    assert "next message" in chat.enter("/read long.txt") and "dropped too" in chat.enter("x" * 200)
    chat.enter("Bye.")
    assert asked(chat) == ["a b.txt:\none\n\nc.txt:\ntwo\n\nCompare.", "Thanks.", "Bye."]


def test_save_is_private_and_loses_no_file(chat):
    kept = Path("kept.json")
    kept.write_text("precious")
    chat.enter("hi")
    assert "--force" in chat.enter("/save kept.json") and kept.read_text() == "precious"
    assert "cannot write" in chat.enter("/save none/new.json")
    assert "not a plain file" in chat.enter("/save --force state")
    chat.enter("/save new.json")
    chat.enter("/save kept.json --force")
    for path in (kept, Path("new.json")):
        assert json.loads(path.read_text()) == [
            {"role": "user", "content": "hi"},
            {"role": "assistant", "content": "very good"},
        ]
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert sorted(os.listdir()) == ["kept.json", "new.json", "state"]


def test_a_loaded_chat_goes_on_as_the_saved_one_would(chatty):
    direct = replies_to([chatty], "/system Be brief.", "hi", "/save chat.json", "more")
    loaded = replies_to([chatty], "something else", "/load chat.json", "more")
    assert loaded[-1]["prompt_tokens"] == direct[-1]["prompt_tokens"] > direct[0]["prompt_tokens"]


def test_load_takes_a_request_and_cuts_a_long_one(chatty):
    turn = [
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": "c", "tool_calls": [], "refusal": None},
    ]
    developer = {"role": "developer", "content": "d"}
    Path("request.json").write_text(
        json.dumps({"model": "m", "system": "s", "messages": [developer, *turn * 500]})
    )
    with chatting(chatty, "-c", 400) as chat:
        assert "1001 messages" in chat.enter("/load request.json")
        assert re.search("(?s)dropped.*very good", chat.enter("hi"))
        assert saved(chat)[:3] == [("system", "s\n\nd"), ("user", "a\nb"), ("assistant", "c")]


def test_a_bad_file_leaves_the_chat_as_it_was(chat):
    user = {"role": "user", "content": "x"}
    faults = {
        "not JSON": '[{"role": "user"',
        "no saved chat": '{"role": "user"}',
        "512 levels": "[" * 1000 + "]" * 1000,
        "message 2 .*role": json.dumps([user, {"role": "tool", "content": "x"}]),
        "message 1 .*role": "[1]",
        "content": json.dumps([user | {"content": [{"type": "image_url"}]}]),
        "tool_calls": json.dumps([{"role": "assistant", "content": None, "tool_calls": [{}]}]),
        "10000 messages": json.dumps([user] * 10_001),
        "too long": json.dumps([{"role": "system", "content": "x" * 9000}]),
    }
    chat.enter("hi")
    for cause, text in faults.items():
        Path("bad.json").write_text(text)
        assert re.search(f"nibble: .*{cause}", chat.enter("/load bad.json"))
    assert saved(chat) == [("user", "hi"), ("assistant", "very good")]


# ---- The history ----

HISTORY = Path("state/nibble/history")


def test_the_history_is_private_and_comes_back(chatty):
    with chatting(chatty) as one, chatting(chatty) as other:
        one.enter(bracketed("two\nlínes"))
        other.enter("second")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (HISTORY, HISTORY.parent)] == [0o600, 0o700]
    with chatting(chatty) as chat:
        chat.enter(UP + UP)
        assert asked(chat) == ["two\nlínes"]


def test_a_history_that_is_open_damaged_or_large_is_mended(chatty):
    HISTORY.parent.mkdir(parents=True)
    HISTORY.write_bytes(b'"old"\n' * 200_000 + b'\xff{\n"\n"last"\n')
    HISTORY.chmod(0o644)
    with chatting(chatty) as chat:
        chat.enter(UP)
        assert asked(chat) == ["last"]
    assert HISTORY.stat().st_size < 1 << 20 and stat.S_IMODE(HISTORY.stat().st_mode) == 0o600


def test_a_chat_needs_no_history(chatty):
    for flags, env in ((["--no-history"], {}), ([], {"NIBBLE_NO_HISTORY": "1"})):
        with chatting(chatty, *flags, env=env) as chat:
            chat.enter("secret")
            chat.enter(UP)
            assert asked(chat) == ["secret"] * 2 and not Path("state").exists()
    Path("state").touch()
    with chatting(chatty) as chat:
        assert "history is not kept" in chat.greeting and "very good" in chat.enter("hi")
