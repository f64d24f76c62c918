"""Every message reaches the model, and thinking is as asked; or the chat is refused."""

import json

import pytest

import llamas
from text_probe import Probe, Refused, conversation

TURN = "[{{ m.role }}:{{ m.content }}]"
TURNS = "{% for m in messages %}" + TURN + "{% endfor %}"
KNOWN = "{% for m in messages if m.role in ROLES %}" + TURN + "{% endfor %}"
NO_DEVELOPER = KNOWN.replace("ROLES", "['system', 'user', 'assistant']")
NO_SYSTEM = KNOWN.replace("ROLES", "['user', 'assistant']")
FIRST_ONLY = (
    "{% if messages[0].role in ['system', 'developer'] %}#{{ messages[0].content }}#{% endif %}" + NO_SYSTEM
)
OBJECTS = (
    "{% for m in messages[1:] if m.role not in ['user', 'assistant'] %}{{ raise_exception('Only at first') }}"
    "{% endfor %}" + TURNS
)
STRIPS = "{% for m in messages %}[{{ m.content.split('</think>')[-1] | replace('/quiet', '') }}]{% endfor %}"
BOTH = [("system", "A"), ("developer", "B"), ("user", "q")]
LATE = [("user", "q"), ("assistant", "a"), ("system", "B"), ("user", "r")]


@pytest.fixture(scope="module")
def render(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    llamas.small_tokenizer(added=["<think>", "</think>"]).save(str(folder / "tokenizer.json"))

    def run(template, turns, thinking=None):
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
        probe.open(folder)
        return probe.decode(probe.chat(conversation(*turns), thinking))

    with Probe(build_dir) as probe:
        yield run


@pytest.mark.parametrize(
    ("template", "turns", "expected"),
    [
        (TURNS, BOTH, "[system:A][system:B][user:q]"),
        (KNOWN.replace("ROLES", '["system", "developer", "user"]'), BOTH, "[system:A][developer:B][user:q]"),
        (TURNS, [("narrator", "A")], "[narrator:A]"),
        (NO_DEVELOPER, BOTH, "[system:A][system:B][user:q]"),
        (FIRST_ONLY, BOTH, "#A\n\nB#[user:q]"),
        (FIRST_ONLY, LATE, "#B#[user:q][assistant:a][user:r]"),
        (FIRST_ONLY, [("system", "q"), ("system", "q"), ("user", "q")], "#q\n\nq#[user:q]"),
        (FIRST_ONLY, [("user", "q"), ("system", " \n"), ("tool", "")], "[user:q]"),
        (NO_SYSTEM, BOTH, "[user:A\n\nB\n\nq]"),
        (OBJECTS, LATE, "[system:B][user:q][assistant:a][user:r]"),
        (STRIPS, [("system", "/quiet"), ("assistant", "<think>hm</think>"), ("user", "q")], "[][][q]"),
        ("{{ messages | map(attribute='content') | list | tojson | upper }}", BOTH, '["A", "B", "Q"]'),
    ],
    ids=range(12),
)
def test_instructions_go_where_the_template_has_a_place(render, template, turns, expected):
    assert render(template, turns) == expected


@pytest.mark.parametrize(
    ("template", "turns", "message"),
    [
        (FIRST_ONLY, [*BOTH, ("tool", "q")], "message 3, whose role is 'tool'"),
        (NO_DEVELOPER, [("User", "q")], "message 0, whose role is 'User'"),
        ("{{ messages[-1].content }}", LATE, "message 0, whose role is 'user'"),
        ("(0)", [("user", "(0)")], "message 0"),
        (NO_SYSTEM, [("system", "A")], "message 0, whose role is 'system'"),
        (OBJECTS, [*BOTH, ("tool", "t")], "Only at first"),
    ],
    ids=range(6),
)
def test_other_dropped_messages_are_refused(render, template, turns, message):
    with pytest.raises(Refused, match=message):
        render(template, turns)


def test_the_longest_chat(render):
    turns = [("system", "s"), ("user", "u")] * 50_000
    assert render(FIRST_ONLY, turns) == "#" + "\n\n".join("s" * 50_000) + "#" + "[user:u]" * 50_000


@pytest.mark.parametrize(
    ("template", "on", "off"),
    [
        (TURNS + "{{ 'yes' if thinking }}", "[user:q]yes", "[user:q]"),
        (TURNS + "<think>", "[user:q]<think>", "[user:q]<think>\n\n</think>\n\n"),
        (STRIPS, "[q]<think>\n", "[q]<think>\n\n</think>\n\n"),
        (TURNS, None, "[user:q]"),
        (TURNS + "<think></think>", None, "[user:q]<think></think>"),
    ],
    ids=["another name", "always thinks", "opens its own", "never thinks", "always closes"],
)
def test_thinking_is_honoured_or_refused(render, template, on, off):
    assert render(template, [("user", "q")], False) == off
    if on:
        assert render(template, [("user", "q")], True) == on
    else:
        with pytest.raises(Refused, match="cannot turn it on"):
            render(template, [("user", "q")], True)
