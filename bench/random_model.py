"""Writes a GGUF file with a model's shapes and random weights, for timing. llama.cpp runs it too.

Its vocabulary has a token for each byte, and what it generates means nothing.
"""

import argparse
import functools
import json
import math
from pathlib import Path

import gguf
import numpy as np
from block_scales import SCALES
from gguf import GGMLQuantizationType as Type
from model_layout import ConfigError, layout_of
from model_shapes import SHAPES

DEVIATION = 0.02
# Random layers pull all tokens towards one state, for which routers would choose the same few experts.
# An embedding of this size outweighs them.
ROUTED_EMBEDDING_DEVIATION = 128
POOL_BYTES = 1 << 20
MIXES = ["q4_k_m", *(name.lower() for name in SCALES)]
BYTE_TOKENS = 256
# What llama-quantize takes where a row is no whole number of blocks of 256. For the rest it is IQ4_NL.
NARROW_TYPES = {
    Type.Q2_K: Type.Q4_0,
    Type.Q3_K: Type.Q4_0,
    Type.Q4_K: Type.Q5_0,
    Type.Q5_K: Type.Q5_1,
    Type.Q6_K: Type.Q8_0,
}


def block_size(kind):
    return gguf.GGML_QUANT_SIZES[kind][0]


def random_blocks(kind, deviation, rng):
    """Blocks whose weights have a mean near 0 and about that deviation."""
    block_bytes = gguf.GGML_QUANT_SIZES[kind][1]
    if block_size(kind) == 1:
        values = rng.standard_normal((POOL_BYTES // block_bytes, 1), np.float32) * np.float32(deviation)
        return gguf.quantize(values, kind).view(np.uint8)
    blocks = rng.integers(0, 256, (POOL_BYTES // block_bytes, block_bytes), np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = 119 + blocks[:, 0] % 2
        return blocks
    place, centring = SCALES[kind.name]
    factors = np.array([1.0] if centring is None else [1.0, centring])
    halves = blocks[:, place : place + 2 * len(factors)]
    halves[:] = factors.astype(np.float16).view(np.uint8)
    scale = deviation / gguf.dequantize(blocks[:256], kind).std()
    halves[:] = (factors * scale).astype(np.float16).view(np.uint8)
    return blocks


def deviation_of(layout, name):
    if name != "token_embd.weight" or not layout.experts:
        return DEVIATION
    is_scaled = layout.architecture == "gemma4"
    return ROUTED_EMBEDDING_DEVIATION / (math.sqrt(layout.width) if is_scaled else 1)


def constant_of(layout, name):
    """Where a large embedding is the output layer too, the last norm brings the logits back to size."""
    values = np.resize(np.float32(layout.constants[name]), layout.tensors[name])
    if name == "output_norm.weight" and layout.tied:
        values *= DEVIATION / deviation_of(layout, "token_embd.weight")
    return values


def is_favoured(index, count):
    """The first and last eighth, and every third between."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def q4_k_m_type(layout, name):
    """llama-quantize's choice."""
    values = [each for each in layout.tensors if each.endswith(("attn_v.weight", "attn_qkv.weight"))]
    if layout.experts == 8 and (name in values or "attn_k." in name):
        return Type.Q8_0
    if layout.experts == 8 and "attn_output" in name:
        return Type.Q5_K
    if name in values and is_favoured(values.index(name), len(values)):
        return Type.Q6_K
    if name in values and layout.layers == 80:
        return Type.Q5_K
    if "ffn_down" in name and is_favoured(int(name.split(".")[1]), layout.layers):
        return Type.Q6_K
    return Type.Q4_K


def fit_width(kind, width):
    if width % block_size(kind):
        kind = NARROW_TYPES.get(kind, Type.IQ4_NL)
    return Type.F16 if width % block_size(kind) else kind


def tensor_type(layout, mix, name):
    """gpt-oss is as published. Otherwise the output layer is Q6_K, as in nearly all of llama.cpp's mixes."""
    shape = layout.tensors[name]
    if len(shape) == 1 or name in layout.constants or name.endswith(("ffn_gate_inp.weight", ".bias")):
        return Type.F32
    if name == "per_layer_model_proj.weight":
        return Type.BF16
    if layout.architecture == "gpt-oss":
        kind = Type.MXFP4 if "_exps" in name else Type.Q8_0
    elif name == "output.weight" or (layout.tied and "token_embd" in name):
        kind = Type.Q6_K
    else:
        kind = q4_k_m_type(layout, name) if mix == "q4_k_m" else Type[mix.upper()]
    return fit_width(kind, shape[-1])


def add_settings(writer, layout):
    adders = {
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in layout.keys.items():
        adders[type(value)](f"{layout.architecture}.{key}", value)


def add_vocabulary(writer, size):
    characters = gguf.vocab.bytes_to_unicode()
    end = len(characters)
    tokens = [characters[byte] for byte in range(end)] + ["<|endoftext|>", "zq"]
    tokens += [f"w{token}" for token in range(len(tokens), size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i == end else gguf.TokenType.NORMAL for i in range(size)]
    )
    writer.add_token_merges(["z q"])  # llama.cpp wants at least one
    writer.add_bos_token_id(end)
    writer.add_eos_token_id(end)


def write_header(layout, mix, path):
    """Returns the writer, and each tensor's type."""
    if layout.vocabulary < BYTE_TOKENS + 2:
        raise ConfigError(f"vocab_size must be at least {BYTE_TOKENS + 2}")
    types = {name: tensor_type(layout, mix, name) for name in layout.tensors}
    writer = gguf.GGUFWriter(path, layout.architecture)
    add_settings(writer, layout)
    add_vocabulary(writer, layout.vocabulary)
    for name, shape in layout.tensors.items():
        stored = gguf.quant_shape_to_byte_shape(shape, types[name])
        writer.add_tensor_info(name, stored, np.dtype(np.uint8), math.prod(stored), types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer, types


def write_file(layout, mix, path):
    writer, types = write_header(layout, mix, path)
    rng = np.random.default_rng(0)
    pool_of = functools.cache(random_blocks)
    for name, shape in layout.tensors.items():
        if name in layout.constants:
            writer.write_tensor_data(constant_of(layout, name))
            continue
        pool = pool_of(types[name], deviation_of(layout, name), rng)
        blocks = math.prod(shape) // block_size(types[name])
        # Drawn one by one, so that no two rows are equal: ties among logits would make sequences merge.
        writer.write_tensor_data(pool.take(rng.integers(len(pool), size=blocks), axis=0))
    writer.close()


def write(config, mix, path):
    layout = layout_of(config)
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder; name the file to write")
    draft = Path(f"{path}.part")  # or the other scripts would take an unfinished file for a model
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        write_file(layout, mix, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_config(model):
    if model in SHAPES:
        return SHAPES[model]
    path = Path(model, "config.json") if Path(model).is_dir() else Path(model)
    if not path.is_file():
        raise ConfigError(f"{path} is neither a file nor one of {', '.join(SHAPES)}")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ConfigError(f"{path} is not a JSON object")
    return config


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a config.json, its folder, or one of {', '.join(SHAPES)}")
    parser.add_argument("path", help="the file to write")
    parser.add_argument("--type", choices=MIXES, default="q4_k_m", help="a mix, or every layer's one type")
    arguments = parser.parse_args()
    try:
        write(read_config(arguments.model), arguments.type, arguments.path)
    except (ConfigError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
