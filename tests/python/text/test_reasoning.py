"""Thinking on and off, and reasoning apart from the answer, with models whose reply is known."""

import json
import warnings

import pytest

import llamas
from likelihoods import VERY, check, defined
from nibble import Error, Model
from reasoning_models import FORMATS, HI, PENALTY, REPLIES, replying, tokenizer_of
from terminals import replies_to


@pytest.fixture(scope="module", params=FORMATS)
def thinker(request, tmp_path_factory):
    """Reasons "hm", and answers "yes"."""
    return replying(tmp_path_factory.mktemp(request.param), request.param, REPLIES[request.param])


def split(model, prompt="hi", max_tokens=40, **options):
    """The reasoning, the answer, and whether the reply ended while still reasoning."""
    reasoning = []
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        answer = "".join(
            model.generate(
                prompt, max_tokens, repeat_penalty=PENALTY, on_reasoning=reasoning.append, **options
            )
        )
    return "".join(reasoning), answer, any("still reasoning" in str(each.message) for each in warned)


def test_mistrals_markers(tmp_path, monkeypatch):
    """They are control tokens, and its template has no switch."""
    template = llamas.CHATML + "{# [/THINK] #}"
    monkeypatch.setitem(FORMATS, "mistral", (["[THINK]", "[/THINK]"], [], template))
    with Model(replying(tmp_path, "mistral", "[THINK] hm [/THINK] yes"), "cpu", type="keep") as model:
        assert split(model) == split(model, thinking=True) == ("hm", "yes", False)
        assert split(model, thinking=False) == ("", "yes", False)


def test_qwen3_5s_template_opens_the_reasoning(published, tmp_path, monkeypatch):
    template = (published / "templates/Qwen3.5-4B.jinja").read_text()
    monkeypatch.setitem(FORMATS, "qwen3_5", (["<|im_start|>"], FORMATS["opened"][1], template))
    with Model(replying(tmp_path, "qwen3_5", REPLIES["opened"]), "cpu", type="keep") as model:
        assert split(model) == split(model, thinking=True) == ("hm", "yes", False)
        assert split(model, thinking=False) == ("", "yes", False)


def test_the_answer_comes_apart_from_the_reasoning(thinker):
    with Model(thinker, "cpu", type="keep") as model:
        assert split(model) == ("hm", "yes", False)
        assert "".join(model.generate("hi", repeat_penalty=PENALTY)) == "yes"
        assert split(model, stop=["hm", "s"]) == ("hm", "ye", False)
        assert split(model, max_tokens=1)[1:] == ("", True)
        reasoning, answer, _ = split(model, model.tokenize(HI))
        assert not reasoning and "hm" in answer and answer.endswith("yes")


@pytest.mark.parametrize(
    ("format", "reply", "expected"),
    [
        ("think", "yes <think> hm </think> no", ("", "yes<think>hm</think>no", False)),
        ("think", "< t h i n k > yes", ("", "<think>yes", False)),
        ("think", "<think> hm < / t h i n k > yes", ("hm</think>yes", "", True)),
        ("think", "<think> \n\n </think> yes ?Ċ", ("", "yes?\n", False)),
        ("opened", "hm ð </think> yes", ("hm\ufffd", "yes", False)),
        ("gemma", "no <|channel> thought ?Ċ hm <channel|> yes", ("hm", "noyes", False)),
        ("gemma", "<|channel> thought <channel|> yes", ("", "yes", False)),
        (
            "harmony",
            "<|channel|> analysis <|message|> hm <|end|> <|start|> assistant "
            "<|channel|> commentary Ġ fin al <|message|> so <|call|>",
            ("hm\nso", "", True),
        ),
        ("harmony", "<|channel|> fin al <|constrain|> json <|message|> yes <|end|>", ("", "yes", False)),
        ("harmony", "<|channel|> fin al Ġ json <|message|> yes <|return|> no", ("", "yes", False)),
        ("harmony", "<|channel|> fin al e <|message|> hm", ("hm", "", True)),
        ("harmony", "<|channel|> analysis <|message|> < | fin al > yes", ("<|final>yes", "", True)),
    ],
    ids=range(12),
)
def test_odd_replies(tmp_path, format, reply, expected):
    with Model(replying(tmp_path, format, reply), "cpu", type="keep") as model:
        assert split(model) == expected


def test_a_message_cannot_open_the_reasoning(tmp_path):
    tokenizer = tokenizer_of("think")
    llama = llamas.scripted_llama(tokenizer, {"<think>": "yes"})
    with Model(
        llamas.save(tmp_path, llama, tokenizer, "{{ messages[0].content }}"), "cpu", type="keep"
    ) as model:
        assert split(model, "<think>") == ("", "yes", False)
        assert split(model, "<think>", raw=True) == ("", "yes", False)


def test_run(cli, thinker):
    run = ["run", thinker, "hi", "--type=keep", "--device=cpu", "--repeat-penalty", PENALTY]
    result = cli(*run)
    assert result.stdout == "yes\n"
    assert result.stderr.startswith("hm\nprompt: ") and "reasoning" not in result.stderr
    reply = json.loads(cli(*run, "--json").stdout)
    assert (reply["text"], reply["reasoning"], reply["still_reasoning"]) == ("yes", "hm", False)
    result = cli(*run, "-n", 1)
    assert (result.returncode, result.stdout) == (0, "")
    assert result.stderr.endswith("; it ended while still reasoning\n")
    assert json.loads(cli(*run, "-n", 1, "--json").stdout)["still_reasoning"]


def test_raw_splits_nothing(cli, tmp_path):
    folder = replying(tmp_path, "think", REPLIES["think"])
    result = cli("run", folder, "\n", "--raw", "--type=keep", "--repeat-penalty", PENALTY)
    assert result.stdout == "<think>\nhm</think>\n\nyes\n"


def test_a_chat_forgets_its_reasoning(tmp_path):
    folder = replying(tmp_path, "opened", REPLIES["opened"])
    replies = replies_to([folder, "--type=keep"], "hi", "hi")
    history = [*HI, {"role": "assistant", "content": "yes"}, *HI]
    with Model(folder, "cpu", type="keep") as model:
        assert (replies[1]["reasoning"], replies[1]["prompt_tokens"]) == ("hm", len(model.tokenize(history)))


def test_thinking_reaches_the_template(cli, tmp_path):
    template = "{{ 'x' * {true: 2, false: 3}[enable_thinking] if enable_thinking is defined else 'x' }}"
    template += "{{ messages[0].content }}"
    folder = llamas.save(tmp_path, llamas.random_llama(), llamas.small_tokenizer(), template)
    with Model(folder, "cpu", type="keep") as model:
        for thinking, mode, length in (None, "auto", 1), (True, "on", 2), (False, "off", 3):
            assert model.detokenize(model.tokenize(HI, thinking=thinking)) == "x" * length + "hi"
            reply = cli("run", folder, "hi", "--type=keep", "-n", 1, "--json", "--reasoning", mode)
            assert json.loads(reply.stdout)["prompt_tokens"] == length + 2
        for call in (
            lambda: model.generate("hi", raw=True, thinking=False),
            lambda: model.generate("hi", thinking="off"),
            lambda: model.tokenize("hi", thinking=True),
        ):
            with pytest.raises(Error, match="thinking"):
                call()


@pytest.mark.parametrize(
    ("format", "empty"),
    [
        ("think", "<think>\n\n</think>\n\n"),
        ("opened", "<think>\n\n</think>\n\n"),
        ("gemma", "<|channel>thought\n<channel|>"),
        ("harmony", "<|channel|>final<|message|>"),
    ],
    ids=FORMATS,
)
def test_where_the_answer_stands(tmp_path, format, empty):
    """With thinking off the prompt ends there, and choices are scored there either way."""
    tokenizer, llama = tokenizer_of(format), llamas.random_llama()
    harmony = format == "harmony"
    chat = "<s>user\nhi<|im_end|>\n" + ("<|start|>assistant" if harmony else "<s>assistant\n")
    if format in ("think", "gemma"):  # the model would open its reasoning
        hidden = llama.model(llamas.torch.tensor([tokenizer.encode(chat).ids])).last_hidden_state
        llama.lm_head.weight[tokenizer.token_to_id(FORMATS[format][1][0])] = hidden[0, -1] / 8
    folder = llamas.save(tmp_path, llama, tokenizer, FORMATS[format][2])
    with Model(folder, "cpu", type="keep") as model:
        assert model.tokenize(HI, thinking=False) == tokenizer.encode("low" * harmony + chat + empty).ids
        check(model, "hi", VERY, defined(folder, chat + empty, VERY), raw=False)
        scores = model.choose("hi", VERY[:2], thinking=False)
        assert scores == pytest.approx(
            model.choose("low" * harmony + chat + empty, VERY[:2], raw=True), abs=1e-3
        )
