"""The pre-tokenizers that GGUF files name."""

import json
import random
import re
import subprocess

import pytest
from tokenizers import Regex, Tokenizer, models, trainers
from tokenizers import pre_tokenizers as pre

from llama_cpp_files import programs_folder, source_folder
from text_probe import ADD_SPECIAL, Probe, Refused
from vocabularies import ENDING, GPT4O, LEAD, LLAMA3, SPACES, gemma_tokenizer, write_gguf

# Only ASCII letters have a case here, and there are no marks: llama.cpp approximates both.
WORDS = "the Quick FOX don't I'LL 1 23 4567 8901234 ½ ( | ) . , !? / _x ` $ 中文 かな 한국 。 ， … ไทย 🙂"
PIECES = WORDS.split() + [" "] * 8 + ["  ", "     ", "\n", "\n\n", "\r\n", "\t"]
NOT_BYTE_LEVEL = {"gemma4", "granite-embed-multi-311m", "sarvam-moe"}


def text_of(seed, length, pieces=PIECES):
    return "".join(random.Random(seed).choices(pieces, k=length))


@pytest.fixture(scope="module")
def probe(build_dir):
    with Probe(build_dir) as probe:
        yield probe


@pytest.fixture(scope="module")
def uncut():
    """A vocabulary that was learned with no pre-tokenizer, so that nearly every cut changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=2000,
        special_tokens=["<s>"],
        initial_alphabet=pre.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((text_of(seed, 20) for seed in range(2000)), trainer)
    state = json.loads(tokenizer.to_str())
    state["model"]["merges"].remove(next(pair for pair in state["model"]["merges"] if "".join(pair) == "the"))
    return state


def named(path, state, name):
    vocabulary = state["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    keys = {"merges": [" ".join(pair) for pair in state["model"]["merges"]]}
    types = [3 if token == "<s>" else 1 for token in tokens]
    return write_gguf(path, "gpt2", tokens, pre=name, token_type=types, bos_token_id=0, **keys)


def converters_names():
    return sorted(set(re.findall(r'res = "([^"]+)"', (source_folder() / "conversion/base.py").read_text())))


def test_every_name_of_the_converter_is_known(probe, uncut, tmp_path):
    refused = set()
    for name in converters_names():
        try:
            probe.open(named(tmp_path / "model.gguf", uncut, name))
        except Refused as refusal:
            assert f"the pre-tokenizer '{name}' is not supported" in str(refusal)
            refused.add(name)
    assert len(converters_names()) > 70
    assert refused <= {"bert-bge", "bert-bge-large", "jina-v2-en"}  # these are WordPiece


# One name of each pattern that the pinned llama.cpp runs exactly.
SAMPLES = "jais codeshell chameleon lfm2 dbrx megrez qwen35 seed-coder bailingmoe exaone-moe minimax-m2 "
SAMPLES += "tekken deepseek-llm deepseek-coder deepseek-v3 bloom viking"


@pytest.mark.parametrize("name", SAMPLES.split())
def test_cuts_and_bos_are_llama_cpps(probe, uncut, tmp_path, name):
    path, text = named(tmp_path / "model.gguf", uncut, name), text_of(-1, 1500)
    (tmp_path / "text").write_bytes(text.encode())
    command = [programs_folder() / "llama-tokenize", "-m", path, "-f", tmp_path / "text"]
    printed = subprocess.check_output([*command, "--ids", "--no-escape", "--log-disable"])
    probe.open(path)
    assert probe.encode(text, ADD_SPECIAL) == json.loads(printed)


NOT_HAN = r"&&[^\p{Han}]]"
KIMI_UPPER, KIMI_LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}" + NOT_HAN, r"[\p{Ll}\p{Lm}\p{Lo}\p{M}" + NOT_HAN
KIMI_WORDS = f"{LEAD}{KIMI_UPPER}*{KIMI_LOWER}+{ENDING}?|{LEAD}{KIMI_UPPER}+{KIMI_LOWER}*{ENDING}?"
RUNS_OF_SPACES = "".join(rf"\s{{{2**power}}}(?!\S)|" for power in range(9, 1, -1)) + r"\s{1,2}(?!\S)|\s{1}"
DEEPSEEK3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES
# Those that the pinned llama.cpp lacks or approximates: their patterns, less the scripts that the text lacks,
# and whether a word that is a token skips merging.
OWN = {
    "smaug-bpe": ([LLAMA3], True),
    "llama4": ([GPT4O], True),
    "minicpm5": ([r"\p{N}{1,3}", LLAMA3.replace("{1,3}", "+")], True),
    "laguna": ([r"[^\n]+|[\n]+", LLAMA3.replace("{1,3}", "")], False),
    "jais-2": ([LLAMA3.replace(r"\s+(?!\S)|\s+", RUNS_OF_SPACES)], False),
    "tiny_aya": ([r"\d{1,3}(?=(?:\d{3})*\b)", GPT4O], False),
    "superbpe": ([r"\p{N}+", r"(?=(\d{3})+(?!\d))"], False),
    "youtu": (["[가-힣]+|[…，、-〿]+|[一-龥぀-ヿ]+", GPT4O.replace("{1,3}", "")], True),
    "afmoe": ([r"\p{N}+", r"(?=(\p{N}{3})+\z)", "[一-鿿぀-ヿเ-๿가-힯]+", DEEPSEEK3], False),
    "kimi-k2": ([rf"[\p{{Han}}]+|{KIMI_WORDS}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"], False),
}


@pytest.mark.parametrize("name", OWN)
def test_cuts_are_those_of_tokenizers(probe, uncut, tmp_path, name):
    patterns, whole_words = OWN[name]
    reference = Tokenizer.from_str(
        json.dumps(uncut | {"model": uncut["model"] | {"ignore_merges": whole_words}})
    )
    splits = [pre.Split(Regex(pattern), "isolated") for pattern in patterns]
    reference.pre_tokenizer = pre.Sequence([*splits, reference.pre_tokenizer])
    text = text_of(-2, 3000, [*PIECES, "Élan", "привет", "e\u0301"])
    probe.open(named(tmp_path / "model.gguf", uncut, name))
    assert probe.encode(text) == reference.encode(text).ids


@pytest.mark.parametrize("name", ["superbpe", "tiny_aya"])
def test_a_pattern_that_backtracks_is_stopped(probe, uncut, tmp_path, name):
    probe.open(named(tmp_path / "model.gguf", uncut, name))
    with pytest.raises(Refused, match="cannot split this text"):
        probe.encode("1" * 200000)


@pytest.mark.parametrize("name", ["deepseek-llm", "kimi-k2", "exaone-moe", "afmoe", "deepseek-v3"])
def test_long_runs(probe, uncut, tmp_path, name):
    probe.open(named(tmp_path / "model.gguf", uncut, name))
    for unit in " ", "1", "a", "A", "a ":
        text = unit * 50000 + "½"
        assert probe.decode(probe.encode(text)) == text


@pytest.mark.parametrize("name", sorted(NOT_BYTE_LEVEL))
def test_names_that_are_not_byte_level(probe, tmp_path, name):
    reference = gemma_tokenizer("<end_of_turn>")
    model = json.loads(reference.to_str())["model"]
    keys = {"merges": [" ".join(pair) for pair in model["merges"]], "token_type": [1] * len(model["vocab"])}
    probe.open(write_gguf(tmp_path / "model.gguf", "gpt2", list(model["vocab"]), pre=name, **keys))
    text = "ab   a> </é\nb"
    assert probe.encode(text, ADD_SPECIAL) == reference.encode(text).ids
