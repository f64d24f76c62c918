"""What surrounds a vocabulary: a checkpoint's files against transformers, and keys that a GGUF file lacks."""

import json
import shutil

import pytest
from tokenizers import AddedToken, Tokenizer, processors
from transformers import AutoTokenizer

from text_probe import ADD_SPECIAL, PARSE_SPECIAL, Probe, Refused, conversation
from vocabularies import (
    ADDED,
    CHATS,
    CONTROLS,
    assert_same_ids,
    gemma_tokenizer,
    random_texts,
    train,
    write_gguf,
)

NEW = ["<new>", "<two>", "<three>"]
CONTENTS = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def probe(build_dir):
    with Probe(build_dir) as probe:
        yield probe


def checkpoint(folder, kind, files=None, **settings):
    reference = train(kind, folder, **{"eos_token": "</s>", **settings})
    for name, content in {"config.json": {"model_type": "llama"}, **(files or {})}.items():
        (folder / name).write_text(json.dumps(content))
    return reference


def assert_as_transformers(probe, folder):
    probe.open_through_gguf(folder)
    reference = AutoTokenizer.from_pretrained(folder)
    for text in random_texts(6, 150, [*CONTROLS[1:], *ADDED, *NEW]):
        if not text.startswith("<s>"):  # we add no second BOS
            assert probe.encode(text, ADD_SPECIAL | PARSE_SPECIAL) == reference.encode(text), repr(text)
    return reference


@pytest.mark.parametrize("prefix", [None, True, False])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("legacy", {"tokenizer_class": "LlamaTokenizer"}),
        ("legacy", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("metaspace first", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("legacy", {"tokenizer_class": "PreTrainedTokenizerFast", "legacy": False}),
        ("llama-bpe", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("gpt-2", {"tokenizer_class": "GPT2Tokenizer", "unk_token": "<unk>"}),
        ("gpt-2", {}),
    ],
)
def test_the_space_before_a_text(probe, tmp_path, kind, settings, prefix):
    checkpoint(tmp_path, kind, **settings, **({} if prefix is None else {"add_prefix_space": prefix}))
    assert_as_transformers(probe, tmp_path)


@pytest.mark.parametrize("processor_adds", [False, True])
def test_the_post_processor_decides_on_bos_and_eos(probe, tmp_path, processor_adds):
    reference = checkpoint(tmp_path, "gpt-2", add_bos_token=not processor_adds, add_eos_token=True)
    if not processor_adds:
        reference.post_processor = processors.ByteLevel()
        reference.save(str(tmp_path / "tokenizer.json"))
    assert_as_transformers(probe, tmp_path)


def test_an_added_letter_that_spells_a_byte_still_stands_for_it(probe, tmp_path):
    reference = checkpoint(tmp_path, "gpt-2")
    reference.add_tokens(["é", "Ã"])  # the spellings of the first bytes of 都 and of ü
    reference.save(str(tmp_path / "tokenizer.json"))
    probe.open_through_gguf(tmp_path)
    for text in ("京都", "café, Zürich", "Ã"):
        assert probe.encode(text) == reference.encode(text, add_special_tokens=False).ids
    assert probe.decode(probe.encode("京都 Zürich")) == "京都 Zürich"


def added(content, **flags):
    return {"content": content, "special": False, "normalized": False, **flags}


@pytest.mark.parametrize("tokenizer_class", ["TokenizersBackend", "GPT2Tokenizer"])
@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({}, {"added_tokens.json": {"<two>": 705, "<new>": 704}}),
        ({}, {"added_tokens.json": {"<new>": 900}}),
        ({"pad_token": "<new>", "image_token": "<two>", "additional_special_tokens": ["<three>"]}, {}),
        ({"extra_special_tokens": {"audio": "<new>"}, "mask_token": "FOX"}, {}),
        ({"extra_special_tokens": ["<two>", "<new>"]}, {}),
        (
            {"pad_token": "<two>"},
            {"special_tokens_map.json": {"pad_token": {"content": "<new>", "lstrip": True}}},
        ),
        ({"added_tokens_decoder": {704: added("<new>", rstrip=True), 700: added("<tool>", lstrip=True)}}, {}),
        ({"added_tokens_decoder": {701: added("<new>")}}, {}),
        (
            {"added_tokens_decoder": {}},
            {"added_tokens.json": {"<new>": 704}, "special_tokens_map.json": {"pad_token": "<two>"}},
        ),
    ],
    ids=range(9),
)
def test_added_tokens(probe, tmp_path, tokenizer_class, settings, files):
    if "added_tokens_decoder" in settings:  # as transformers saves it, with every added token
        known = json.loads(train("gpt-2", tmp_path).to_str())["added_tokens"]
        whole = {token.pop("id"): token for token in known} | settings["added_tokens_decoder"]
        settings = {"added_tokens_decoder": whole}
    checkpoint(tmp_path, "gpt-2", files, tokenizer_class=tokenizer_class, unk_token="<unk>", **settings)
    assert_as_transformers(probe, tmp_path)


@pytest.mark.parametrize("kind", ["qwen2", "prefixed", "metaspace first"])
def test_normalized_tokens_are_found_second(probe, tmp_path, kind):
    reference = train(kind, tmp_path)
    names = ["caf\u00e9", "the<to", "<new>"]
    reference.add_tokens([AddedToken(name, normalized=True, lstrip=name == "<new>") for name in names])
    reference.save(str(tmp_path / "tokenizer.json"))
    probe.open_through_gguf(tmp_path)
    pieces = [*names, "cafe\u0301", "the<tool>", "<new>\u0338", "</s>"] * 3
    assert_same_ids(probe, reference, random_texts(7, 300, pieces))


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [("legacy", "<new>", "by Prepend"), ("gemma", "a b", "by Replace"), ("qwen2", "e\u0301x", "by NFC")],
)
def test_tokens_that_the_normalizer_would_respell(probe, tmp_path, kind, name, message):
    checkpoint(tmp_path, kind, {"added_tokens.json": {name: 2000}})
    with pytest.raises(Refused, match=f"'{name}' is normalized {message}"):
        probe.open(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"split_special_tokens": True},
        {"fast_tokenizer_files": ["tokenizer.4.0.json"]},
        {"add_prefix_space": True, "tokenizer_class": "Qwen2Tokenizer"},
        {
            "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
            "clean_up_tokenization_spaces": True,
        },
    ],
    ids=range(4),
)
def test_settings_are_refused_by_name(probe, tmp_path, settings):
    checkpoint(tmp_path, "qwen2", **settings)
    with pytest.raises(Refused, match=f"{next(iter(settings))} is not supported"):
        probe.open_through_gguf(tmp_path)


def test_the_tokens_that_a_template_may_name(probe, tmp_path):
    names = ["bos_token", "eos_token", "pad_token", "sep_token", "image_token", "audio", "unk_token"]
    template = "<s>" + "".join(f"{{{{ {name} }}}}," for name in names) + CONTENTS
    settings = {"bos_token": None, "sep_token": "<|end|>", "image_token": "<tool>", "chat_template": template}
    files = {
        "special_tokens_map.json": {"eos_token": "<|user|>"},
        "generation_config.json": {"bos_token_id": 2},
    }
    checkpoint(tmp_path, "gpt-2", files, extra_special_tokens={"audio": "<|system|>"}, **settings)
    reference = assert_as_transformers(probe, tmp_path)
    assert probe.chat(CHATS[0]) == reference.apply_chat_template(CHATS[0])["input_ids"]


@pytest.mark.parametrize("listed", [None, ["[left]"]])
def test_sanitized_control_tokens(probe, tmp_path, listed):
    settings = {"sanitize_control_tokens": True, "chat_control_tokens": listed}
    checkpoint(tmp_path, "gpt-2", chat_template="<s><tool>" + CONTENTS, **settings)
    reference = assert_as_transformers(probe, tmp_path)
    chat = conversation(("user", "the<tool>fox[left]jumps"))
    assert probe.chat(chat) == reference.apply_chat_template(chat)["input_ids"]


def test_json_as_python_and_editors_write_it(probe, tmp_path):
    reference = checkpoint(tmp_path, "legacy", model_max_length=int(1e30), odd=float("nan"), far=float("inf"))
    assert "\0" in reference.get_vocab()
    settings, tokenizer = tmp_path / "tokenizer_config.json", tmp_path / "tokenizer.json"
    settings.write_text('{"chat_template": "first", ' + settings.read_text()[1:], "utf-8-sig")
    repeated = tokenizer.read_text().replace('"vocab": {', '"merges": [], "vocab": {"a": 5, ', 1)
    assert json.loads(repeated) == json.loads(tokenizer.read_text())
    tokenizer.write_text(repeated, "utf-8-sig")
    probe.open_through_gguf(tmp_path)
    assert_same_ids(probe, reference, ["a\0 \ufdd0", *random_texts(8, 50)])
    assert probe.chat(CHATS[0]) == reference.encode("<|user|>\nhi<|end|>\n<|assistant|>").ids


def test_smollm_with_other_settings(probe, smollm, tmp_path):
    for name in "config.json", "tokenizer.json":
        shutil.copy(smollm / name, tmp_path)
    settings = json.loads((smollm / "tokenizer_config.json").read_text())
    settings |= {"add_prefix_space": True, "clean_up_tokenization_spaces": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    probe.open(tmp_path)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    assert probe.encode("Hello , it 's<|im_end|>me .") == reference.encode("Hello , it 's<|im_end|>me .")
    ids = reference.convert_tokens_to_ids(["a", "Ġ,", "Ġ."])
    assert probe.decode(ids) == reference.decode(ids)


def parts_of(reference: Tokenizer):
    model = json.loads(reference.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(pair) for pair in model["merges"]]


@pytest.mark.parametrize("architecture", ["gemma3", "gemma4"])
def test_ollamas_gemma(probe, tmp_path, architecture):
    """No add_space_prefix, the kind "llama" for both models, and a turn ends at an ordinary token."""
    reference = gemma_tokenizer("<end_of_turn>")
    tokens, merges = parts_of(reference)
    keys = {"token_type": [3, 3, 3, 2, 1] + [6] * 256 + [1] * (len(tokens) - 261), "eos_token_ids": [1, 0]}
    if architecture == "gemma3":
        keys |= {"pre": "default", "scores": [-float(id) for id in range(len(tokens))]}
    else:
        keys |= {"pre": "gemma4", "scores": [float(id) for id in range(len(tokens))], "merges": merges}
    reply = probe.open(write_gguf(tmp_path / "t.gguf", "llama", tokens, architecture, **keys))
    assert reply["enders"] == [0, 1, 4]
    assert_same_ids(probe, reference, ["ab ab", "b<end_of_turn>a> </é\n", " ab"])
    assert probe.encode("", ADD_SPECIAL) == [2]


@pytest.mark.parametrize("keys", [{}, {"pre": "default"}])
@pytest.mark.parametrize(
    ("kind", "architecture", "token"),
    [
        ("qwen2", "qwen3", "<|x|>"),
        ("gpt-4o", "gptoss", "<|x|>"),
        ("llama-bpe", "llama", "<|start_header_id|>"),
    ],
)
def test_a_family_gives_the_missing_pre_tokenizer(probe, tmp_path, kind, architecture, token, keys):
    reference = train(kind, tmp_path)
    tokens, merges = parts_of(reference)
    tokens += [token, "<|begin_of_text|>"]
    probe.open(write_gguf(tmp_path / "t.gguf", "gpt2", tokens, architecture, merges=merges, **keys))
    assert_same_ids(probe, reference, random_texts(9, 200, ["<|user|>", "</s>"]))
    assert probe.encode("", ADD_SPECIAL) == [len(tokens) - 1] * (kind == "llama-bpe")


def test_smollm_with_no_pre_tokenizer(probe, smollm, tmp_path):
    reference = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    tokens, merges = parts_of(reference)
    probe.open(write_gguf(tmp_path / "t.gguf", "gpt2", tokens, merges=merges))
    assert_same_ids(probe, reference, random_texts(10, 200, ["<|im_end|>"]))


def test_merges_serve_where_there_are_no_scores(probe, tmp_path):
    tokens = ["<unk>", "a", "b", "c", "ab", "bc"]
    probe.open(
        write_gguf(tmp_path / "t.gguf", "llama", tokens, merges=["b c", "a b"], add_space_prefix=False)
    )
    assert probe.encode("abc") == [1, 5]
