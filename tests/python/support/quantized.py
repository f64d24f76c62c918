"""Reads the files that Nibble writes with the gguf package."""

import sys

import gguf
import numpy as np

from model_files import Q

TABLE = "per_layer_token_embd.weight"
# Relative RMS errors on normal weights.
BOUNDS = {
    "F32": 0,
    "MXFP4": 0,
    "F16": 3e-4,
    "Q8_0": 0.007,
    "Q6_K": 0.018,
    "Q5_K": 0.038,
    "Q5_0": 0.045,
    "Q4_K": 0.075,
    "I8": 0.087,
}


def relative_error(found, original):
    return np.linalg.norm(found - original) / np.linalg.norm(original)


def decode_with_gguf(path):
    reader = gguf.GGUFReader(path)
    fields = [reader.fields.get(f"nibble.tails.{name}") for name in ("names", "types", "widths")]
    lists = [field.contents() if field else [] for field in fields]
    tails = {name: (Q(kind), width) for name, kind, width in zip(*lists, strict=True)}
    result = {}
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    if scales := tensors.pop("per_layer_token_embd.scales", None):
        pairs = tensors.pop(TABLE).data
        assert (pairs.dtype, scales.data.dtype) == (np.int8, np.float16)
        codes = np.stack([pairs << 4 >> 4, pairs >> 4], -1).reshape(len(pairs), -1)
        assert scales.data.shape == (len(codes), -(-codes.shape[1] // 32))
        result[TABLE] = codes * scales.data.astype(np.float32).repeat(32, 1)[:, : codes.shape[1]]
    for tensor in tensors.values():
        assert (tensor.tensor_type == Q.I8) == (tensor.name in tails)
        kind, width = tails.get(tensor.name, (tensor.tensor_type, tensor.shape[0]))
        rows = tensor.data
        if tensor.name in tails:
            missing = -rows.shape[-1] % gguf.GGML_QUANT_SIZES[kind][1]
            rows = np.pad(rows.view(np.uint8), [(0, 0)] * (rows.ndim - 1) + [(0, missing)])
        result[tensor.name] = gguf.dequantize(rows, kind)[..., :width]
    return result


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


# A child's peak starts from its parent's, so a small process stands between.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


def peak_megabytes(cli, *arguments):
    result = cli(*arguments, prefix=(sys.executable, "-c", PEAK))
    return int(result.stderr.split()[-1]) * 1024 / 1e6, result
