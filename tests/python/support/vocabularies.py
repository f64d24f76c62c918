"""Small tokenizers from the `tokenizers` package, texts for them, and comparisons of token ids."""

import json
import random

import gguf
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from text_probe import conversation

ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = ENDING + "|" + LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
GPT4O = (
    f"{LEAD}{UPPER}*{LOWER}+{ENDING}?|{LEAD}{UPPER}+{LOWER}*{ENDING}?|"
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + SPACES
)
CONTROLS = ["<unk>", "<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>", "<|end|>"]
WORDS = "the quick Brown FOX jumps don't I'LL we've 'S 1 23 4567 ½ ٣ . , !? ... / <| |> < s> "
WORDS += "naïve e\u0301 a\u0323\u0307 한국 \u1112\u1161\u11ab 中文 Привет 🙂 👩\u200d👧 ▁ ſ"
PIECES = [
    *WORDS.split(),
    *[" "] * 12,
    *["  ", "\n", "\n\n", "\r\n", "\t", "\x00", "\x04", "\x1c", "\x85", "\xa0", "\u180e", "\u2028", "\u3000"],
]
ADDED = ["<tool>", "<tool>x", "[left]", "[right]"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content | trim + '<|end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CHATS = [
    conversation(("user", "hi")),
    conversation(
        ("system", " Be brief.\n"), ("user", "naïve\x00 🙂?"), ("assistant", ""), ("user", "\n\n1 <2")
    ),
]


def random_texts(seed, count, extra=(), rare=0.05):
    rng = random.Random(seed)
    # Ranges whose properties are the same in every Unicode version that the libraries may have.
    ranges = [(0, 0x24F), (0x400, 0x486), (0x2000, 0x2064), (0x4E00, 0x9FA5), (0x1F600, 0x1F64F)]

    def piece():
        return chr(rng.randint(*rng.choice(ranges))) if rng.random() < rare else rng.choice([*PIECES, *extra])

    return ["".join(piece() for _ in range(rng.randrange(30))) for _ in range(count)]


def split_bytes(pattern):
    return pre.Sequence(
        [pre.Split(Regex(pattern), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)]
    )


FALLBACK = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
LEGACY = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
# The normalizer, the pre-tokenizer and the model's options.
KINDS = {
    "gpt-2": (None, pre.ByteLevel(add_prefix_space=False), {}),
    "prefixed": (None, pre.ByteLevel(add_prefix_space=True), {}),
    "llama-bpe": (None, split_bytes(LLAMA3), {"ignore_merges": True}),
    "qwen2": (normalizers.NFC(), split_bytes(LLAMA3.replace("{1,3}", "")), {}),
    "gpt-4o": (None, split_bytes(GPT4O), {}),
    "own pattern": (None, pre.Sequence([pre.Digits(), split_bytes(r"\p{Lu}|\s+$")]), {}),
    "legacy": (LEGACY, None, FALLBACK),
    "gemma": (normalizers.Replace(" ", "▁"), pre.Split(" ", "merged_with_previous"), FALLBACK),
    "metaspace first": (None, pre.Metaspace(prepend_scheme="first", split=False), FALLBACK),
    "metaspace split": (None, pre.Metaspace(prepend_scheme="always"), {"unk_token": "<unk>"}),
    "metaspace never": (
        None,
        pre.Metaspace(prepend_scheme="never"),
        {"unk_token": "<unk>", "fuse_unk": True},
    ),
}


def train(kind, folder, **settings):
    """Writes a tiny checkpoint tokenizer, and returns its reference."""
    normalizer, pre_tokenizer, options = KINDS[kind]
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    alphabet = [] if "unk_token" in options else pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=CONTROLS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(random_texts(0, 300, rare=0), trainer)
    state = json.loads(tokenizer.to_str())
    vocabulary = state["model"]["vocab"]
    if options.get("byte_fallback"):
        vocabulary.update({f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)})
    if options.get("ignore_merges"):
        del state["model"]["merges"][-200:]
    tokenizer = Tokenizer.from_str(json.dumps(state))
    tokenizer.add_tokens(
        [
            AddedToken(name, lstrip=name == "[left]", rstrip=name == "[right]", normalized=False)
            for name in ADDED
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def write_gguf(path, kind, tokens, architecture="llama", settings=None, **keys):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (settings or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, value in {"model": kind, "tokens": tokens, **keys}.items():
        is_id = key.endswith("_id") and isinstance(value, int) and value >= 0  # llama.cpp takes no other type
        value_type = gguf.GGUFValueType.UINT32 if is_id else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"tokenizer.ggml.{key}", value, value_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def assert_same_ids(probe, reference, texts):
    for text in texts:
        assert probe.encode(text) == reference.encode(text, add_special_tokens=False).ids, repr(text)


def expected_ids(path):
    """A vocabulary of llama.cpp's tests has its texts and their ids beside it."""
    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    return [(text, list(map(int, line.split()))) for text, line in zip(texts, lines, strict=True)]


def assert_expected_ids(probe, path, source=None):
    probe.open(source or path)
    for text, ids in expected_ids(path):
        assert probe.encode(text, 0) == ids, repr(text)
        assert probe.decode(ids) == text


def gemma_tokenizer(end_of_turn):
    """Indents and HTML tags are added tokens, and one token spans a space."""
    controls = ["<pad>", "<eos>", "<bos>", "<unk>", end_of_turn]
    merges = [("▁", "▁"), ("▁▁", "▁"), ("<", "/"), ("▁", "</"), (">", "▁</"), ("▁", "a"), ("a", "b")]
    tokens = [*controls, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁</>ab", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges, **FALLBACK))
    tokenizer.normalizer, tokenizer.pre_tokenizer, _ = KINDS["gemma"]
    tokenizer.add_special_tokens(controls)
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in ("▁▁", "\n\n", "<s>", "</s>")])
    return tokenizer
