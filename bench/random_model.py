"""Writes a GGUF file with a published model's shapes and random weights, for timing. llama.cpp runs it too.

Its vocabulary has a token for each byte, and what it generates means nothing.
"""

import argparse
import math
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

DEVIATION = 0.02
POOL_BYTES = 1 << 24
# Where a block keeps its f16 scale, and the multiple of it that, as the next f16, centres the weights.
SCALES = {
    Type.Q2_K: (80, 1.5),
    Type.Q3_K: (108, None),
    Type.Q4_K: (0, 7.5),
    Type.Q5_K: (0, 15.5),
    Type.Q6_K: (208, None),
    Type.Q4_1: (0, -7.5),
    Type.Q5_1: (0, -15.5),
}
PLAIN = ["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"]
SCALES |= {Type[name]: (0, None) for name in PLAIN}
MIXES = ["q4_k_m", *(kind.name.lower() for kind in SCALES)]


@dataclass
class Shape:
    architecture: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool = False
    experts: int = 0
    experts_used: int = 0


SHAPES = {
    "qwen3-0.6b": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, tied=True),
    "llama-3.2-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "llama-3.1-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, experts=128, experts_used=8),
    "gpt-oss-20b": Shape("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, experts=32, experts_used=4),
}


def random_blocks(kind, rng):
    """Blocks whose weights have a mean near 0 and a deviation near DEVIATION."""
    if kind == Type.F32:
        return rng.normal(0, DEVIATION, (POOL_BYTES // 4, 1)).astype(np.float32).view(np.uint8)
    block_bytes = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = rng.integers(0, 256, (POOL_BYTES // block_bytes, block_bytes), np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = 119 + blocks[:, 0] % 2
        return blocks
    place, centring = SCALES[kind]
    factors = np.array([1.0] if centring is None else [1.0, centring])
    halves = blocks[:, place : place + 2 * len(factors)]
    halves[:] = factors.astype(np.float16).view(np.uint8)
    scale = DEVIATION / gguf.dequantize(blocks[:256], kind).std()
    halves[:] = (factors * scale).astype(np.float16).view(np.uint8)
    return blocks


def matrix_type(shape, mix, name, layer=None):
    """gpt-oss is as published. Otherwise the output layer is Q6_K, as in nearly all of llama.cpp's mixes."""
    if name == "ffn_gate_inp":
        return Type.F32
    if shape.architecture == "gpt-oss":
        return Type.MXFP4 if name.endswith("_exps") else Type.Q8_0
    if name == ("token_embd" if shape.tied else "output"):
        return Type.Q6_K
    if mix != "q4_k_m":
        return Type[mix.upper()]
    if not name.startswith(("attn_v", "ffn_down")):
        return Type.Q4_K
    eighth = shape.layers // 8
    in_middle = eighth <= layer < shape.layers * 7 // 8
    return Type.Q4_K if in_middle and (layer - eighth) % 3 != 2 else Type.Q6_K


def layer_shapes(shape):
    """Those of a layer's vectors and matrices, with the row length last."""
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    shapes = {"attn_norm": (shape.width,), "attn_output": (shape.width, queries)}
    shapes |= {"attn_q": (queries, shape.width), "attn_k": (keys, shape.width), "attn_v": (keys, shape.width)}
    if shape.architecture.startswith("qwen3"):
        shapes |= {"attn_q_norm": (shape.head_size,), "attn_k_norm": (shape.head_size,)}
    if shape.architecture == "gpt-oss":
        shapes |= {"post_attention_norm": (shape.width,), "attn_sinks": (shape.heads,)}
    else:
        shapes["ffn_norm"] = (shape.width,)
    wide = (shape.mlp_width, shape.width)
    mlp = {"ffn_gate": wide, "ffn_up": wide, "ffn_down": wide[::-1]}
    if not shape.experts:
        return shapes | mlp
    shapes["ffn_gate_inp"] = (shape.experts, shape.width)
    return shapes | {f"{name}_exps": (shape.experts, *sizes) for name, sizes in mlp.items()}


def tensors(shape, mix):
    """Each one's name, shape and type."""
    for name in ["token_embd"] if shape.tied else ["token_embd", "output"]:
        yield f"{name}.weight", (shape.vocabulary, shape.width), matrix_type(shape, mix, name)
    yield "output_norm.weight", (shape.width,), Type.F32
    for layer in range(shape.layers):
        for name, sizes in layer_shapes(shape).items():
            is_matrix = len(sizes) > 1
            kind = matrix_type(shape, mix, name, layer) if is_matrix else Type.F32
            yield f"blk.{layer}.{name}.weight", sizes, kind
            if is_matrix and shape.architecture == "gpt-oss":
                yield f"blk.{layer}.{name}.bias", sizes[:-1], Type.F32


def add_settings(writer, shape):
    writer.add_block_count(shape.layers)
    writer.add_context_length(131072)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.mlp_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(5e5)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
        writer.add_expert_feed_forward_length(shape.mlp_width)
    if shape.architecture == "gpt-oss":
        writer.add_sliding_window(128)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(32)
        writer.add_rope_scaling_orig_ctx_len(4096)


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


def write(shape, mix, path):
    rng = np.random.default_rng(0)
    entries = list(tensors(shape, mix))
    pools = {kind: random_blocks(kind, rng) for kind in sorted({kind for _, _, kind in entries})}
    writer = gguf.GGUFWriter(path, shape.architecture)
    add_settings(writer, shape)
    add_vocabulary(writer, shape.vocabulary)
    for name, sizes, kind in entries:
        stored = gguf.quant_shape_to_byte_shape(sizes, kind)
        writer.add_tensor_info(name, stored, np.dtype(np.uint8), math.prod(stored), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, sizes, kind in entries:
        pool, blocks = pools[kind], math.prod(sizes) // gguf.GGML_QUANT_SIZES[kind][0]
        if "norm" in name:
            writer.write_tensor_data(np.ones(sizes, np.float32))
            continue
        run = pool[rng.integers(len(pool) // 2) :][:blocks]
        writer.write_tensor_data(np.resize(run, (blocks, pool.shape[1])))
    writer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("path")
    parser.add_argument("--type", choices=MIXES, default="q4_k_m", help="a mix, or every layer's one type")
    arguments = parser.parse_args()
    write(SHAPES[arguments.shape], arguments.type, arguments.path)


if __name__ == "__main__":
    main()
