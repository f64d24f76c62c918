"""Small Llama models made by transformers, as checkpoints and as GGUF files."""

import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

TINY = {
    "vocab_size": 331,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
END = "<|im_end|>"
CHATML = (
    "{% for m in messages %}{{ '<s>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{{ '<s>assistant\n' }}"
)
WORDS = ["_yes", "_no", "_very", "_good", "_bad", "yes", "no", "very", "EN"]


def random_llama(**settings):
    """Activations stay near 1, attention is sharp, and no norm or bias is neutral."""
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**{**TINY, **settings})).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(0, 0.3 if weight.ndim == 1 or "embed" in name else weight.shape[1] ** -0.5)
    return model


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)


def logits_of(model, ids):
    return model(torch.tensor([list(map(int, ids))])).logits[0].double().numpy()


def small_tokenizer(sentencepiece=False, added=()):
    """Bytes and a few words: byte-level, or in the style of Llama 2."""
    space = "▁" if sentencepiece else "Ġ"
    if sentencepiece:
        tokens = ["<s>", END, *(f"<0x{byte:02X}>" for byte in range(256)), space, *"ENyesnovrgdba"]
    else:
        tokens = ["<s>", END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = {}
    for word in [word.replace("_", space) for word in WORDS] + ([] if sentencepiece else ["?Ċ"]):
        merges |= {word[: end + 1]: (word[:end], word[end]) for end in range(1, len(word))}
    vocabulary = {token: index for index, token in enumerate([*tokens, *merges])}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(merges.values()), byte_fallback=sentencepiece))
    if sentencepiece:
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend(space), normalizers.Replace(" ", space)]
        )
        steps = [
            decoders.Replace(space, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
        tokenizer.decoder = decoders.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", END])
    tokenizer.add_tokens(list(added))
    return tokenizer


def save(folder, model, tokenizer=None, template=CHATML):
    model.save_pretrained(folder)
    if tokenizer:
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"bos_token": "<s>", "eos_token": END, "chat_template": template}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def scripted_llama(tokenizer, script):
    """A model that follows each token of `script` with its value, and any other with the end of the turn."""
    model = random_llama(hidden_size=384, num_hidden_layers=1, tie_word_embeddings=False)
    layer, output = model.model.layers[0], model.lm_head.weight
    for weight in (layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight, output):
        weight.zero_()
    torch.nn.init.eye_(model.model.embed_tokens.weight)
    output[tokenizer.token_to_id(END)] = 1
    for token, following in script.items():
        output[tokenizer.token_to_id(following), tokenizer.token_to_id(token)] = 3
    return model


def gguf_tensors(model):
    """(GGUF's name, the model's tensor, the order in which GGUF stores its rows)."""
    gguf = pytest.importorskip("gguf")
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        order = np.arange(len(tensor))
        if "q_proj" in name or "k_proj" in name:  # the halves of a head become adjacent pairs
            order = order.reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).ravel()
        yield names.get_name(name, try_suffixes=(".weight", ".bias")), tensor, order


def add_tokenizer(writer, tokenizer, count, pre):
    kinds = {
        index: 3 if token.special else 4 for index, token in tokenizer.get_added_tokens_decoder().items()
    }
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([tokenizer.id_to_token(index) or f"spare{index}" for index in range(count)])
    writer.add_token_types([kinds.get(index, 1) for index in range(count)])
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]])


def add_settings(writer, config, tokenizer, pre):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    if config.head_dim * config.num_attention_heads != config.hidden_size:
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if tokenizer:
        add_tokenizer(writer, tokenizer, config.vocab_size, pre)
        writer.add_eos_token_id(config.eos_token_id)


def write_gguf(path, model, encode, tokenizer=None, pre="gpt-2", **options):
    """`encode(name, matrix)` gives a matrix's data and the name of its type."""
    pytest.importorskip("gguf")
    import model_files

    tensors = {}
    for name, tensor, order in gguf_tensors(model):
        if tensor.ndim == 1:
            tensors[name] = np.ones(len(order), np.float32) if tensor.is_meta else tensor[order].numpy()
        else:
            data, kind = encode(name, tensor[order])
            tensors[name] = data, model_files.Q[kind]
    return model_files.write_gguf(
        path, tensors, lambda writer: add_settings(writer, model.config, tokenizer, pre), **options
    )


def as_f16(name, matrix):
    return matrix.half().numpy(), "F16"


def take_weights(model, *paths):
    """Gives the model the weights of GGUF files, as the gguf package expands them. Returns their types."""
    gguf = pytest.importorskip("gguf")
    stored = {tensor.name: tensor for path in paths for tensor in gguf.GGUFReader(path).tensors}
    for name, tensor, order in gguf_tensors(model):
        values = gguf.dequantize(stored[name].data, stored[name].tensor_type)
        tensor[order] = torch.tensor(np.array(values, np.float32))
    return {tensor.tensor_type.name for tensor in stored.values()}
