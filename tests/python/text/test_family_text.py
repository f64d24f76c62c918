"""What the tokenizer files of the popular families do, on tiny tokenizers of the same shape."""

import json

import pytest
from tokenizers import AddedToken, Regex, decoders
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer

from text_probe import Probe, Refused, conversation
from vocabularies import GPT4O, LLAMA3, assert_same_ids, random_texts, train, write_gguf

BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)


@pytest.fixture(scope="module")
def probe(build_dir):
    with Probe(build_dir) as probe:
        yield probe


def checkpoint(folder, kind, model_type, **settings):
    reference = train(kind, folder, eos_token="</s>", **settings)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return reference


def assert_as_transformers(probe, folder, extra=("<|user|>", "</s>")):
    probe.open_through_gguf(folder)
    assert_same_ids(
        probe, AutoTokenizer.from_pretrained(folder).backend_tokenizer, random_texts(1, 200, extra)
    )


def as_gguf(folder, reference, kind, **keys):
    """As llama.cpp's converter has it: with nothing of the normalizer, or of the added tokens' settings."""
    vocabulary, added = reference.get_vocab(), reference.get_added_tokens_decoder()
    tokens = sorted(vocabulary, key=vocabulary.get)
    types = [3 if index in added else 1 for index in range(len(tokens))]
    merges = [" ".join(pair) for pair in json.loads(reference.to_str())["model"]["merges"]]
    return write_gguf(folder / "model.gguf", kind, tokens, token_type=types, merges=merges, **keys)


@pytest.mark.parametrize("pattern", [LLAMA3, GPT4O])
def test_phi_4_keeps_the_matches_of_its_pattern(probe, tmp_path, pattern):
    reference = checkpoint(tmp_path, "gpt-4o", "phi3", tokenizer_class="GPT2Tokenizer")
    reference.pre_tokenizer = pre.Sequence([pre.Split(Regex(pattern), "removed", invert=True), BYTES])
    reference.save(str(tmp_path / "tokenizer.json"))
    assert_as_transformers(probe, tmp_path)


def test_a_split_that_would_remove_text_is_refused(probe, tmp_path):
    reference = train("gpt-4o", tmp_path)
    reference.pre_tokenizer = pre.Sequence([pre.Split(Regex(r"\p{L}+"), "removed", invert=True), BYTES])
    reference.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(Refused, match="'Split' other than"):
        probe.open(tmp_path)


@pytest.mark.parametrize("model_type", ["phi3", "mistral", "llama"])
@pytest.mark.parametrize("kind", ["legacy", "metaspace first"])
def test_the_model_decides_whether_llamas_class_counts(probe, tmp_path, model_type, kind):
    checkpoint(tmp_path, kind, model_type, tokenizer_class="LlamaTokenizer", legacy=kind != "legacy")
    assert_as_transformers(probe, tmp_path)


def test_early_mistral_with_normalized_tokens(probe, tmp_path):
    state = json.loads(checkpoint(tmp_path, "legacy", "mistral", tokenizer_class="LlamaTokenizer").to_str())
    state["added_tokens"][2]["normalized"] = True
    (tmp_path / "tokenizer.json").write_text(json.dumps(state))
    probe.open(tmp_path)
    assert probe.encode("the</s>") == [*probe.encode("the"), 2]


def test_deepseek_names_llamas_class_for_bytes(probe, tmp_path):
    reference = checkpoint(tmp_path, "qwen2", "qwen3", tokenizer_class="LlamaTokenizerFast", legacy=True)
    reference.decoder = decoders.ByteLevel()
    reference.save(str(tmp_path / "tokenizer.json"))
    assert_as_transformers(probe, tmp_path)


@pytest.mark.parametrize("spare_tokens", [0, 100000])
def test_fix_mistral_regex(probe, tmp_path, spare_tokens):
    unfixed = checkpoint(tmp_path, "llama-bpe", "mistral", fix_mistral_regex=True)
    state = json.loads(unfixed.to_str())
    state["model"]["vocab"] |= {token["content"]: token["id"] for token in state["added_tokens"]}
    state["model"]["vocab"] |= {f"spare{i}": unfixed.get_vocab_size() + i for i in range(spare_tokens)}
    (tmp_path / "tokenizer.json").write_text(json.dumps(state))
    assert_as_transformers(probe, tmp_path)
    is_fixed = probe.encode("4567 don't") != unfixed.encode("4567 don't", add_special_tokens=False).ids
    assert is_fixed == bool(spare_tokens)


@pytest.mark.parametrize(
    ("kind", "name", "mark", "lstrip"),
    [
        ("legacy", "default", "<|placeholder1|>", False),
        ("gpt-4o", "gpt-4o", "<|/tool_call|>", False),
        ("gpt-4o", "default", "<|/tool_call|>", False),  # as Ollama converts Phi-4-mini
        ("gpt-4o", "gpt-4o", "<|dummy_0|>", True),
    ],
)
def test_phis_tokens_strip_in_gguf(probe, tmp_path, kind, name, mark, lstrip):
    reference = train(kind, tmp_path)
    names = [mark, "<|im_sep|>"]
    reference.add_special_tokens(
        [AddedToken(each, lstrip=lstrip, rstrip=True, normalized=False) for each in names]
    )
    path = as_gguf(
        tmp_path, reference, "llama" if kind == "legacy" else "gpt2", architecture="phi3", pre=name
    )
    probe.open(path)
    assert_same_ids(probe, reference, random_texts(2, 200, names * 3))


def test_granite_33_does_not_split_digits_off(probe, tmp_path):
    reference = train("gpt-2", tmp_path)
    reference.add_special_tokens(["<empty_output>", "<|start_of_plugin|>"])
    probe.open(as_gguf(tmp_path, reference, "gpt2", architecture="granite", pre="refact"))
    assert_same_ids(probe, reference, random_texts(3, 200))


def test_mistrals_template_gives_one_space_in_gguf(probe, tmp_path):
    reference = train("metaspace first", tmp_path)
    reference.add_special_tokens(["[INST]", "[/INST]", "[AVAILABLE_TOOLS]"])
    probe.open(as_gguf(tmp_path, reference, "llama"))
    assert_same_ids(probe, reference, ["<s>[INST] the FOX[/INST] jumps</s>[INST] 23[/INST]"])


@pytest.mark.parametrize("architecture", ["qwen2vl", "qwen25vl", "qwen3vl", "qwen3vlmoe"])
def test_the_text_of_qwens_vision_models_is_normalized(probe, tmp_path, architecture):
    reference = train("qwen2", tmp_path)
    probe.open(as_gguf(tmp_path, reference, "gpt2", architecture=architecture, pre="default"))
    assert_same_ids(probe, reference, random_texts(4, 100))


def test_gemmas_tags_and_bytes_as_ollama_lists_them(probe, tmp_path):
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<table>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["<", "?", ">", "<?>"]
    probe.open(write_gguf(tmp_path / "model.gguf", "llama", tokens, "gemma3", token_type=[3] * 4 + [1] * 261))
    assert probe.encode("<table>\n<?>") == [tokens.index(name) for name in ("<table>", "<0x0A>", *"<?>")]


GEMMA = ["<bos>", "<start_of_turn>", "<end_of_turn>", "<|turn>", "<turn|>", "<|think|>"]
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|return|>", "<|call|>"]
FORMATS = {
    "gemma3": ("google-gemma-2-2b-it", GEMMA),
    "gemma4": ("google-gemma-4-31B-it", [*GEMMA, "<|channel>", "<channel|>"]),
    "gptoss": ("openai-gpt-oss-120b", HARMONY),
    "mistral3": ("Mistral-Small-3.2-24B-Instruct-2506", ["[SYSTEM_PROMPT]", "[INST]", "[/INST]"]),
    "qwen35": ("Qwen3.5-4B", ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]),
}
CHATS = [
    conversation(("system", "Be brief."), ("user", "hi")),
    conversation(
        ("developer", "Be brief."),
        ("user", "1 + 1?\n"),
        ("assistant", "2 <|channel>thought\nso<channel|> it is "),
        ("user", "2 + 2?"),
        ("assistant", "<think>\nhm\n</think>\n\n4"),
        ("user", " <end_of_turn>[INST]<turn|><|end|>"),
    ),
]


def chat_ids(probe, tmp_path, architecture, settings, chats):
    reference = train("gpt-2", tmp_path)
    reference.add_special_tokens(FORMATS[architecture][1])
    probe.open(
        as_gguf(tmp_path, reference, "gpt2", architecture=architecture, settings=settings, pre="gpt-2")
    )
    modes = [None, False] + [True] * (architecture in ("gemma4", "gptoss", "qwen35"))
    return [probe.chat(chat, thinking) for chat in chats for thinking in modes]


@pytest.mark.parametrize("architecture", FORMATS)
def test_ollamas_files_get_their_familys_format(probe, published, tmp_path, architecture):
    template = (published / "templates" / f"{FORMATS[architecture][0]}.jinja").read_text()
    # Mistral's own has a long system prompt for a chat without one, which is no part of the format.
    chats = CHATS + [conversation(("user", " hi\n"))] * (architecture != "mistral3")
    ollamas = {f"{architecture}.vision.block_count": 1}
    expected = chat_ids(probe, tmp_path, architecture, {"tokenizer.chat_template": template}, chats)
    assert chat_ids(probe, tmp_path, architecture, ollamas, chats) == expected
    with pytest.raises(Refused, match="would leave out message 1"):
        probe.chat(conversation(("user", "hi"), ("critic", "no")))


def test_small_gemma_4_opens_no_channel(probe, tmp_path):
    settings = {"gemma4.vision.block_count": 1, "gemma4.embedding_length_per_layer_input": 256}
    ids = chat_ids(probe, tmp_path, "gemma4", settings, [conversation(("user", "hi"))])[0]
    assert ids == probe.encode("<bos><|turn>user\nhi<turn|>\n<|turn>model\n")


def test_a_base_model_from_llama_cpp_gets_no_format(probe, tmp_path):
    with pytest.raises(Refused, match="no chat template"):
        chat_ids(probe, tmp_path, "gemma3", {"gemma3.attention.layer_norm_rms_epsilon": 1e-6}, CHATS)


@pytest.mark.parametrize(
    "ender",
    ["<|end|>", "<|im_end|>", "<|end_of_text|>", "<end_of_turn>", "<|end_of_turn|>", "<end_of_utterance>"],
)
def test_a_familys_turn_ends_though_the_file_names_another_eos(probe, tmp_path, ender):
    tokens = ["<|endoftext|>", "<|user|>", ender, "a"]
    path = write_gguf(tmp_path / "model.gguf", "llama", tokens, token_type=[3, 3, 4, 1], eos_token_id=0)
    assert probe.open(path)["enders"] == [0, 2]
