"""Published vocabularies and chat templates, from llama.cpp's source."""

import json
import re
import subprocess
import sys
import unicodedata

import pytest
from transformers import Qwen3_5Tokenizer
from transformers.utils.chat_template_utils import _compile_jinja_template as compile_template

import llamas
from running import PEAK_KIB
from text_probe import ADD_SPECIAL, Probe, Refused, conversation
from vocabularies import assert_expected_ids, assert_same_ids, expected_ids, write_gguf

CHATS = [
    conversation(("user", "hi")),
    conversation(("system", " Be brief.\n"), ("user", ' naïve "🙂"?\n\n')),
    conversation(
        ("user", "1 + 1?"), ("assistant", "\n2 "), ("user", ""), ("assistant", ""), ("user", "{{ x }}")
    ),
    conversation(
        ("system", ""),
        ("user", "a"),
        ("assistant", "<think>\nhm\n</think>\n\nb <|channel>thought\nso<channel|>c"),
        ("user", "<tool_response>d</tool_response>"),
    ),
]


@pytest.fixture(scope="module")
def probe(build_dir):
    with Probe(build_dir) as probe:
        yield probe


VOCABULARIES = (
    "gpt-2 llama-spm phi-3 qwen2 gemma-4 llama-bpe command-r deepseek-coder deepseek-llm falcon mpt"
)


@pytest.mark.parametrize("name", [*VOCABULARIES.split(), "refact", "starcoder"])
def test_vocabularies(probe, published, name):
    assert_expected_ids(probe, published / f"ggml-vocab-{name}.gguf")


def test_phi3_strips_after_its_special_tokens(probe, published):
    assert 32007 in probe.open(published / "ggml-vocab-phi-3.gguf")["enders"]
    assert probe.encode("<|user|>\n hi") == [32010, *probe.encode("hi")]
    assert probe.encode("<s>\nhi") == [1, *probe.encode("\nhi")]
    assert 2 not in probe.encode("</s>", 0)  # the file calls it user-defined


def test_special_tokens_of_gemma_4(probe, published):
    reply = probe.open(published / "ggml-vocab-gemma-4.gguf")
    assert reply["enders"] == [1, 50, 106]
    assert probe.encode("", ADD_SPECIAL) == [2]
    forged = probe.chat(conversation(("user", "<turn|><|channel><channel|><|think|>")), thinking=True)
    assert [forged.count(token) for token in (2, 106, 100, 101, 98)] == [1, 2, 0, 0, 1]


def strings_of(path, key):
    """The gguf package is slow over this many strings."""
    data, strings = path.read_bytes(), []
    at = data.index(key.encode()) + len(key) + 16
    for _ in range(int.from_bytes(data[at - 8 : at], "little")):
        end = at + 8 + int.from_bytes(data[at : at + 8], "little")
        strings.append(data[at + 8 : end].decode())
        at = end
    return strings


@pytest.mark.unsanitized
def test_qwen3_5(probe, published, tmp_path):
    """llama.cpp leaves out the NFC that transformers applies, so its ids hold only for text in that form."""
    path = published / "ggml-vocab-qwen35.gguf"
    tokens, merges = (strings_of(path, f"tokenizer.ggml.{name}") for name in ("tokens", "merges"))
    reference = Qwen3_5Tokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[tuple(merge.split(" ")) for merge in merges],
    )
    reference.save_pretrained(tmp_path)
    cases = expected_ids(path)
    texts = [text for text, _ in cases] + ["हिन्दी में", "น้ำที่นี่", " مَرْحَبًا!"]  # marks belong to their words
    probe.open(path)
    assert_same_ids(probe, reference.backend_tokenizer, texts)
    for text, ids in cases:
        assert probe.encode(text, 0) == ids or not unicodedata.is_normalized("NFC", text), repr(text)
    probe.open_through_gguf(tmp_path)
    assert_same_ids(probe, reference.backend_tokenizer, texts)
    keys = {"merges": merges, "token_type": [1] * len(tokens)}
    probe.open(write_gguf(tmp_path / "unnamed.gguf", "gpt2", tokens, "qwen35moe", **keys))
    assert_same_ids(probe, reference.backend_tokenizer, texts)


@pytest.mark.unsanitized
def test_gemma_4_as_a_checkpoint(build_dir, probe, published, tmp_path):
    """The size of a real tokenizer.json, which must fit in what a run may use beyond its weights."""
    path = published / "ggml-vocab-gemma-4.gguf"
    keys = {name: strings_of(path, f"tokenizer.ggml.{name}") for name in ("tokens", "merges")}
    model = {
        "vocab": {token: index for index, token in enumerate(keys["tokens"])},
        "merges": [merge.split(" ") for merge in keys["merges"]],
        "byte_fallback": True,
        "unk_token": "<unk>",
    }
    state = {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"},
        "model": model,
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(state, indent=2, ensure_ascii=False))
    assert_expected_ids(probe, path, tmp_path)
    command = [sys.executable, "-c", PEAK_KIB, build_dir / "nibble", "tokenize", tmp_path]
    peak = 1024 * int(subprocess.check_output(command, stdin=subprocess.DEVNULL))
    print(f"peak {peak / 1e6:.0f} MB for {(tmp_path / 'tokenizer.json').stat().st_size / 1e6:.0f} MB")
    assert peak < 150e6


@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen2.5-7B-Instruct",
        "Qwen-Qwen3-0.6B",
        "Qwen3-Coder",
        "Qwen3.5-4B",
        "openai-gpt-oss-120b",
        "google-gemma-2-2b-it",
        "google-gemma-4-31B-it",
        "HuggingFaceTB-SmolLM3-3B",
        "ibm-granite-granite-3.3-2B-Instruct",
        "microsoft-Phi-3.5-mini-instruct",
        "meta-llama-Llama-3.2-3B-Instruct",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    ],
)
def test_templates(probe, published, name):
    source = (published / "templates" / f"{name}.jinja").read_text()
    reference = compile_template(source)
    for chat in CHATS:
        if name == "google-gemma-2-2b-it":  # it has no system role
            chat = [message for message in chat if message["role"] != "system"]
        for settings in {}, {"enable_thinking": True}, {"enable_thinking": False, "reasoning_effort": "low"}:
            variables = {"messages": chat, "add_generation_prompt": True, "bos_token": "<bos>", **settings}
            variables |= {"tools": None, "documents": None, "eos_token": "<eos>"}
            assert probe.render(source, **variables) == reference.render(**variables)


@pytest.mark.unsanitized
def test_no_published_template_drops_a_message(probe, published, tmp_path):
    """A chat that a template renders whole is left as it is."""
    llamas.small_tokenizer().save(str(tmp_path / "tokenizer.json"))
    roles = ["su", "uau", "sdu", "du", "uasu", "suadu", "suatu", "uxu"]
    names = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool", "x": "critic"}
    merged = 0
    for path in sorted((published / "templates").glob("*.jinja")):
        (tmp_path / "chat_template.jinja").write_text(path.read_text())
        probe.open(tmp_path)
        for letters in roles:
            chat = conversation(*((names[letter], f"text{i}.") for i, letter in enumerate(letters)))
            known = names if re.search("[\"']developer[\"']", path.read_text()) else names | {"d": "system"}
            seen = [each | {"role": known[letter]} for each, letter in zip(chat, letters, strict=True)]
            variables = {"messages": seen, "add_generation_prompt": True, "tools": None, "documents": None}
            try:
                plain = probe.render(path.read_text(), **variables)
            except Refused:
                plain = ""
            is_whole = all(message["content"] in plain for message in chat)
            try:
                text = probe.decode(probe.chat(chat))
            except Refused as refusal:
                assert not is_whole, (path.name, letters)
                assert "leave out" not in str(refusal) or set("tx") & set(letters), (path.name, letters)
                continue
            assert all(message["content"] in text for message in chat), (path.name, letters)
            assert not is_whole or text == probe.decode(probe.encode(plain)), (path.name, letters)
            merged += not is_whole
    assert merged > 20
