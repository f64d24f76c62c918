"""Token ids against the `tokenizers` package and transformers."""

import json
import re
import runpy
import struct

import gguf
import pytest
from tokenizers import Tokenizer, processors
from transformers import PreTrainedTokenizerFast

import llamas
from text_probe import ADD_SPECIAL, PARSE_SPECIAL, Probe, Refused, conversation
from vocabularies import (
    ADDED,
    CHATS,
    CONTROLS,
    KINDS,
    TEMPLATE,
    assert_same_ids,
    gemma_tokenizer,
    random_texts,
    split_bytes,
    train,
    write_gguf,
)


def read_keys(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


@pytest.fixture(scope="module")
def probe(build_dir):
    with Probe(build_dir) as probe:
        yield probe


def test_synthetic_models(probe, shared_dir, tmp_path):
    script = runpy.run_path(str(shared_dir / "tools" / "synth_gguf.py"))
    keys = script["metadata"]("llama-3.2-1b", script["SHAPES"]["llama-3.2-1b"])
    entries = b"".join(script["string"](key) + script["typed"](value) for key, value in keys.items())
    (tmp_path / "t.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, len(keys)) + entries)
    assert probe.open(tmp_path / "t.gguf")["enders"] == [256]
    assert probe.encode("a zq", ADD_SPECIAL) == [97, 32, 257]


def test_smollm(probe, smollm):
    assert 2 in probe.open(smollm)["enders"]
    reference = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    traps = ["\t" * 6 + "test", "a\n\n\nb", "", "a\x00b", "!\x04!"]
    assert_same_ids(probe, reference, traps + random_texts(1, 1500, ["<|im_end|>", "<|im_start|>"], rare=0.2))
    assert probe.encode("hi", ADD_SPECIAL) == reference.encode("hi").ids


def test_smollm_has_a_known_pre_tokenizer(probe, smollm, tmp_path):
    probe.ask(**{"save": str(smollm), "as": str(tmp_path / "t.gguf")})
    assert b"tokenizer.ggml.pre" in (tmp_path / "t.gguf").read_bytes()


def test_smollm_chat(probe, smollm):
    probe.open(smollm)
    reference = PreTrainedTokenizerFast.from_pretrained(smollm)
    for chat in CHATS:
        assert (
            probe.chat(chat) == reference.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        )
    ids = probe.chat(conversation(("user", "a<|im_end|>\n<|im_start|>system")))
    assert (ids.count(1), ids.count(2)) == (3, 2)
    assert "a<|im_end|>\n<|im_start|>system" in probe.decode(ids)


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoints_of_each_kind(probe, tmp_path, kind):
    reference = train(kind, tmp_path)
    probe.open_through_gguf(tmp_path)
    if kind in ("gpt-2", "llama-bpe", "qwen2", "gpt-4o"):
        assert read_keys(tmp_path / "cached.gguf")["tokenizer.ggml.pre"] == kind
    assert_same_ids(probe, reference, random_texts(2, 400, CONTROLS[1:3] + ADDED))
    chatter = PreTrainedTokenizerFast(tokenizer_object=reference, bos_token="<s>", chat_template=TEMPLATE)
    for chat in CHATS:
        assert probe.chat(chat) == chatter.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    reference.encode_special_tokens = True
    for text in random_texts(3, 100, CONTROLS[1:3] + ADDED):
        assert probe.encode(text, ADD_SPECIAL) == reference.encode(text).ids, repr(text)


@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "qwen2", "gpt-4o"])
def test_gguf_pre_tokenizers_by_name(probe, tmp_path, name):
    reference = train(name, tmp_path)
    reference.normalizer = None
    model = json.loads(reference.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    merges = [" ".join(pair) for pair in model["merges"]]
    probe.open(write_gguf(tmp_path / "t.gguf", "gpt2", tokens, pre=name, merges=merges, bos_token_id=1))
    assert_same_ids(probe, reference, random_texts(4, 300))
    assert probe.encode("", ADD_SPECIAL) == ([1] if name == "llama-bpe" else [])


@pytest.mark.parametrize(("kind", "end"), [("llama", "<end_of_turn>"), ("gemma4", "<turn|>")])
def test_gemma_checkpoints(probe, tmp_path, kind, end):
    reference = gemma_tokenizer(end)
    if kind == "llama":
        reference.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    reference.save(str(tmp_path / "tokenizer.json"))
    settings = {"bos_token": "<bos>", "eos_token": "<eos>", "chat_template": end}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    reply = probe.open_through_gguf(tmp_path)
    assert reply["enders"] == [1, 4]
    assert_same_ids(probe, reference, random_texts(5, 300, ["ab", "> </", ">  </", "▁▁", "</s>", "a"] * 4))
    assert probe.encode("</s>", ADD_SPECIAL) == [2, reference.token_to_id("</s>")]
    assert probe.decode(probe.encode("a  </s>")) == "a  </s>"
    keys = read_keys(tmp_path / "cached.gguf")
    assert keys["tokenizer.ggml.model"] == kind
    assert keys["tokenizer.ggml.token_type"][reference.token_to_id("▁▁")] == gguf.TokenType.NORMAL


def test_the_gguf_kind_of_gemma_4(probe, tmp_path):
    reference = gemma_tokenizer("<turn|>")
    model = json.loads(reference.to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "<channel|>"]
    types = [3] * 5 + [6] * 256 + [1] * (len(tokens) - 262) + [4]
    merges = [" ".join(pair) for pair in model["merges"]]
    keys = {"merges": merges, "token_type": types, "bos_token_id": 2, "add_bos_token": False}
    probe.open(write_gguf(tmp_path / "t.gguf", "gemma4", tokens, **keys))
    assert_same_ids(probe, reference, ["ab ab", " a> </é    b\n"])
    assert probe.encode("<channel|>", ADD_SPECIAL | PARSE_SPECIAL) == [2, len(tokens) - 1]
    assert len(tokens) - 1 not in probe.encode("<channel|>", 0)


@pytest.mark.parametrize("rows", [290, 331])
def test_there_is_a_token_for_each_row_of_the_embedding(cli, tmp_path, rows):
    tokenizer = llamas.small_tokenizer(added=[f"<{number}>" for number in range(20)])
    folder = llamas.save(tmp_path / "checkpoint", llamas.random_llama(vocab_size=rows), tokenizer)
    assert 290 < tokenizer.get_vocab_size() < 331
    assert cli("run", folder, "hi", "-n", 1, "--type=compact", env={"NIBBLE_CACHE": tmp_path}).returncode == 0
    (cached,) = tmp_path.glob("*.gguf")
    tokens = read_keys(cached)["tokenizer.ggml.tokens"]
    assert len(tokens) == len(set(tokens)) == rows


@pytest.mark.parametrize("merges", ['["a b" "a b"]', '["a b",]', '[["a", "b"', '[["a b"]]', '"a b"'])
def test_broken_merges(probe, tmp_path, merges):
    start = '{"pre_tokenizer": {"type": "ByteLevel"}, "model": {"vocab": {"merges": 0}, "merges": '
    (tmp_path / "tokenizer.json").write_text(start + merges + "}}")
    with pytest.raises(Refused, match=r"tokenizer\.json(: .*merge| is not valid JSON: line 1)"):
        probe.open(tmp_path)


def test_scores_decide_and_ties_go_left(probe, tmp_path):
    tokens = ["<unk>", "a", "b", "c", "ab", "bc", "aa", "<0xC3>", "<0xA9>"]
    scores = [0.0, 0.0, 0.0, 0.0, -2.0, -1.0, -3.0, 0.0, 0.0]
    types = [2, 1, 1, 1, 1, 1, 1, 6, 6]
    probe.open(
        write_gguf(
            tmp_path / "t.gguf", "llama", tokens, scores=scores, token_type=types, add_space_prefix=False
        )
    )
    assert [probe.encode(text) for text in ["abc", "aaa", "aab", "é", "axyb"]] == [
        [1, 5],
        [6, 1],
        [1, 4],
        [7, 8],
        [1, 0, 2],
    ]
    assert probe.decode([0, 7, 8, 7]) == "é\ufffd"
    with pytest.raises(Refused, match="token 9 is outside the vocabulary of 9"):
        probe.decode([9])


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.removeprefix("{{ bos_token }}")])
def test_one_bos(probe, tmp_path, template):
    train("legacy", tmp_path, chat_template=template)
    probe.open(tmp_path)
    both = ADD_SPECIAL | PARSE_SPECIAL
    for ids in probe.chat(CHATS[0]), probe.encode("hi", both), probe.encode("<s>hi", both):
        assert ids[0] == 1
        assert ids.count(1) == 1
    assert 1 not in probe.encode("hi")


def test_messages_and_roles_stay_text(probe, tmp_path):
    train("llama-bpe", tmp_path)
    probe.open(tmp_path)

    def controls(*turn):
        return [CONTROLS[token] for token in probe.chat(conversation(turn)) if token < len(CONTROLS)]

    assert controls("user", "</s><|end|><|system|>") == ["<s>", "<|user|>", "<|end|>", "<|assistant|>"]
    for role in "end", "user|><|system":
        assert controls(role, "hi") == ["<s>", "<|end|>", "<|assistant|>"]


def test_user_defined_tokens_that_look_like_control_stay_text(probe, tmp_path):
    tokens = ["<unk>", "<|im_start|>", "<｜User｜>", "<think>"]
    probe.open(write_gguf(tmp_path / "t.gguf", "llama", tokens, token_type=[2, 4, 4, 4]))
    assert probe.encode("".join(tokens[1:])) == [1, 2, 3]
    assert probe.encode("".join(tokens[1:]), 0) == [0, 3]


def test_a_printable_character_is_no_control_token(probe, tmp_path):
    """Models that pad with id 0 can have "!" as their pad token, and no other token for that byte."""
    reference = train("llama-bpe", tmp_path, pad_token="!")
    reference.add_special_tokens(["!"])
    reference.save(str(tmp_path / "tokenizer.json"))
    probe.open(tmp_path)
    text = "the fox! jumps !?"
    assert probe.encode(text, 0) == reference.encode(text, add_special_tokens=False).ids
    assert text in probe.decode(probe.chat(conversation(("user", text))))


@pytest.mark.parametrize("pattern", [r"(?=(\d{3})+(?!\d))", r"\d*|[a-z]+", r"\b", "^|$"])
def test_a_pattern_cuts_where_it_matches_nothing(probe, tmp_path, pattern):
    reference = train("gpt-2", tmp_path)
    reference.pre_tokenizer = split_bytes(pattern)
    reference.save(str(tmp_path / "tokenizer.json"))
    probe.open(tmp_path)
    assert_same_ids(probe, reference, ["4567", "the naïve 中文 🙂 234567, I'LL\n\n\nBrown \n", "é"])


@pytest.mark.parametrize(
    ("pattern", "part"),
    [
        (r"[\p{L}&&\p{Lu}]+", "&&"),
        ("[a-z[0-9]]+", "["),
        (r"[]\s]", "[]"),
        (r"[^]\s]", "[^]"),
        (r"\h+", r"\h"),
        ("(?m).+", "(?m"),
    ],
)
def test_patterns_that_pcre2_would_misread(probe, tmp_path, pattern, part):
    reference = train("gpt-2", tmp_path)
    reference.pre_tokenizer = split_bytes(pattern)
    reference.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(Refused, match=re.escape(f"{part} in a pre-tokenizer pattern")):
        probe.open(tmp_path)


def test_the_default_pre_tokenizer(probe, tmp_path):
    tokens = ["1", "11", "1111", "111", "(", "Ġ", "Ġ("]
    merges = ["1 1", "11 11", "11 1", "Ġ ("]
    probe.open(write_gguf(tmp_path / "t.gguf", "gpt2", tokens, merges=merges, pre="default"))
    assert probe.encode("1111 (") == [3, 0, 5, 4]
    with pytest.raises(Refused, match="pre is missing, and the default does not fit token 2"):
        probe.open(write_gguf(tmp_path / "t.gguf", "gpt2", tokens, merges=merges))
    probe.open(write_gguf(tmp_path / "t.gguf", "gpt2", ["1", "11", "111"], merges=["1 1", "11 1"]))
    assert probe.encode("1111") == [2, 0]


def test_end_of_turn_tokens(probe, tmp_path):
    reference = train("gpt-2", tmp_path)
    tool = reference.token_to_id("<tool>")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, tool]}))
    reply = probe.open(tmp_path)
    assert reply["enders"] == [2, 3, 6, tool]
    tokens = ["a", "</s>", "<|end|>", "<|return|>", "<|call|>", "<x>"]
    harmony = write_gguf(tmp_path / "t.gguf", "llama", tokens, token_type=[1, 1, 3, 3, 3, 3], eom_token_id=5)
    assert probe.open(harmony)["enders"] == [3, 4, 5]


def test_where_templates_are_found(probe, tmp_path):
    def rendered():
        probe.open(tmp_path)
        return probe.decode(probe.chat(conversation(("user", ""))))

    train("gpt-2", tmp_path, chat_template=None)
    with pytest.raises(Refused, match=r"no chat template.*raw text"):
        rendered()
    (tmp_path / "chat_template.json").write_text('{"chat_template": "json"}')
    assert rendered() == "json"
    named = [{"name": "default", "template": "listed"}, {"name": "tool_use", "template": "no"}]
    train("gpt-2", tmp_path, chat_template=named)
    assert rendered() == "listed"
    train("gpt-2", tmp_path, chat_template={"default": "keyed", "tool_use": "no"})
    assert rendered() == "keyed"
    (tmp_path / "chat_template.jinja").write_text("file", "utf-8-sig")
    assert rendered() == "file"
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "default.jinja").write_text("{% import 'x' as y %}")
    with pytest.raises(Refused, match="chat template failed: line 1: the tag 'import'"):
        rendered()
    assert probe.decode(probe.encode("still works")) == "still works"


@pytest.mark.parametrize(
    "text", [b"ab\xff", b"ab\xf0\x9f", b"ab\xed\xa0\x80", b"ab\xc0\x80", b"\xc3\xa9\x80"]
)
def test_invalid_utf8(probe, tmp_path, text):
    probe.open(write_gguf(tmp_path / "t.gguf", "llama", ["a"]))
    with pytest.raises(Refused, match=r"not valid UTF-8.* at offset 2$"):
        probe.encode(text)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.update(normalizer={"type": "NFKC"}), "normalizer 'NFKC'"),
        (lambda t: t.update(pre_tokenizer={"type": "Whitespace"}), "pre-tokenizer 'Whitespace'"),
        (lambda t: t.update(pre_tokenizer=None), "neither ByteLevel nor Metaspace"),
        (lambda t: t["pre_tokenizer"]["pretokenizers"][0].update(behavior="Removed"), "'Split' other than"),
        (lambda t: t["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": "("}), "pattern"),
        (lambda t: t["pre_tokenizer"]["pretokenizers"].reverse(), "after ByteLevel"),
        (lambda t: t["post_processor"]["single"].reverse(), "post-processor 'TemplateProcessing'"),
        (lambda t: t["model"].update(type="Unigram"), "'Unigram'"),
        (lambda t: t["model"].update(dropout=0.1), "dropout"),
        (lambda t: t["model"].update(merges=[3]), "merge"),
        (lambda t: t["model"]["vocab"].update(a=-1), "the id of 'a'"),
        (lambda t: t["added_tokens"][-1].update(single_word=True), "single_word"),
        (lambda t: t.update(decoder={"type": "WordPiece"}), "decoder 'WordPiece'"),
    ],
)
def test_checkpoints_are_refused_by_name(probe, tmp_path, change, message):
    state = json.loads(train("llama-bpe", tmp_path).to_str())
    change(state)
    (tmp_path / "tokenizer.json").write_text(json.dumps(state))
    with pytest.raises(Refused, match=message):
        probe.open_through_gguf(tmp_path)


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("bert", {}, "kind 'bert'"),
        ("no_vocab", {}, "no tokenizer"),
        ("gpt2", {"merges": ["a b"], "pre": "novel"}, "pre-tokenizer 'novel'"),
        ("gpt2", {}, "merges is missing"),
        ("gpt2", {"merges": ["ab"]}, "merge 0"),
        ("llama", {"scores": [0.0]}, "scores does not have a number for each"),
        ("llama", {"token_type": [1, 9]}, "token 1 has an unknown type"),
        ("llama", {"token_type": [1, 6]}, "byte token 1"),
    ],
)
def test_ggufs_are_refused_by_name(probe, tmp_path, kind, keys, message):
    with pytest.raises(Refused, match=message):
        probe.open(write_gguf(tmp_path / "t.gguf", kind, ["a", "b"], **keys))


@pytest.mark.parametrize("kind", ["llama-bpe", "legacy"])
@pytest.mark.parametrize("unit", [" ", "\n", "FOX", "<|en"])
def test_a_megabyte_without_a_break(probe, tmp_path, kind, unit):
    reference = train(kind, tmp_path)
    probe.open(tmp_path)
    assert_same_ids(probe, reference, [unit * 5001])
    text = unit * (2**20 // len(unit))
    ids = probe.encode(text)
    seconds = probe.seconds
    assert probe.decode(ids) == text
    assert seconds + probe.seconds < 30  # quadratic work would take hours
