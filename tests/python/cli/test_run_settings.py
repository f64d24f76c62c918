"""The flags of `nibble run` for schemas, patterns, penalties, biases and reasoning."""

import json
import re
import shlex

import jsonschema
import pytest

import llamas
from nibble import Model
from reasoning_models import HI, PENALTY, REPLIES, replying
from running import complaint
from terminals import chatting, replies_to

SCHEMA = {
    "type": "object",
    "properties": {"age": {"type": "integer", "minimum": 1, "maximum": 99}, "kind": {"enum": ["cat", "dog"]}},
    "required": ["age", "kind"],
    "additionalProperties": False,
}
PHONE = r"\d{3}-\d{4}"


@pytest.fixture
def schema(tmp_path):
    path = tmp_path / "schema.json"
    path.write_text("\ufeff" + json.dumps(SCHEMA))
    return path


def test_an_answer_is_held_to_a_schema_or_a_pattern(cli, tiny, schema):
    for given in (schema, json.dumps(SCHEMA)):
        result = cli("run", tiny, "hi", "--json-schema", given)
        assert result.returncode == 0
        jsonschema.validate(json.loads(result.stdout), SCHEMA)
    assert re.fullmatch(PHONE + "\n", cli("run", tiny, "hi", "--regex", PHONE).stdout)
    for reply in replies_to([tiny, "--json-schema", schema], "hi", "again"):
        jsonschema.validate(json.loads(reply["text"]), SCHEMA)


@pytest.mark.parametrize(("flags", "advice"), [(["-n", 4], "raise -n"), (["-c", 24], "raise -c")])
def test_a_constrained_answer_that_is_cut_short_fails(cli, tiny, flags, advice):
    result = cli("run", tiny, "hi", "--regex", PHONE, *flags)
    assert (result.returncode, result.stdout[3:]) == (1, "-\n")
    assert re.search(f"nibble: .*short.*{advice}", result.stderr)


def test_a_bad_constraint_is_named(cli, tiny, tmp_path):
    (tmp_path / "bad.json").write_text('{\n"type": }')
    assert re.search("bad.json .*line 2", complaint(cli("run", "absent", "hi", "-j", tmp_path / "bad.json")))
    assert "none.json" in complaint(cli("run", "absent", "hi", "-j", "none.json"))
    assert "#/type" in complaint(cli("run", tiny, "hi", "-j", '{"type": "banana"}'))
    with chatting(tiny, "--regex", "(", waits=False) as chat:
        chat.until(b"nibble: ")
        assert (chat.process.wait(60), chat.modes()) == (1, chat.found)


def test_the_flags_mean_what_pythons_keywords_do(cli, tmp_path):
    template = "{{ reasoning_effort }} {{ mood }} " + llamas.CHATML
    folder = llamas.save(tmp_path, llamas.random_llama(), llamas.small_tokenizer(), template)
    cases = {
        "": {},
        "--presence-penalty -1.5": {"presence_penalty": -1.5},
        "--frequency-penalty -1.5": {"frequency_penalty": -1.5},
        "-l 1-inf --logit-bias 70+2.5": {"logit_bias": {1: float("-inf"), 70: 2.5}},
        "--reasoning-effort High": {"reasoning_effort": "high"},
        """--chat-template-kwargs '{"mood": "glad"}'""": {"chat_template_kwargs": {"mood": "glad"}},
    }
    texts = set()
    with Model(folder, "cpu") as model:
        for flags, settings in cases.items():
            result = cli("run", folder, "hi", "--device=cpu", "-n", 30, "--json", *shlex.split(flags))
            texts.add(text := json.loads(result.stdout)["text"])
            assert text == model.chat(HI, 30, **settings).text, flags
    assert len(texts) == len(cases)


def test_a_reasoning_budget(cli, tmp_path):
    folder = replying(tmp_path, "think", REPLIES["think"])

    def reply(*flags):
        return json.loads(
            cli("run", folder, "hi", "--repeat-penalty", PENALTY, "--json", "-n", 9, *flags).stdout
        )

    assert reply("--reasoning-budget", -1)["reasoning"] == "hm"
    assert "hm" not in reply("--reasoning-budget", 1)["reasoning"]
    assert reply("--reasoning-budget", 0)["prompt_tokens"] == reply("-rea", "off")["prompt_tokens"]


@pytest.mark.parametrize(
    "flags",
    [
        "--regex a -j {}",
        "--regex=",
        "-l 5",
        "-l 5+",
        "-l 5+inf",
        "-l +5+1",
        "-l 4294967296+1",
        "--presence-penalty nan",
        "--reasoning-effort most",
        "--reasoning-budget 0 -rea on",
        "--chat-template-kwargs []",
        "--chat-template-kwargs {",
        "--raw --chat-template-kwargs {}",
        "--raw --reasoning-budget 5",
    ],
)
def test_wrong_usage(cli, flags):
    complaint(cli("run", "model", "hi", *flags.split()), status=2)
