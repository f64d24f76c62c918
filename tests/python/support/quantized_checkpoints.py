"""Turns a checkpoint into a quantized one, and into the floats that the format's makers read back from that.

Each format is a function from a module's name and weight to its stored tensors and its dequantized weight.
compressed-tensors, MLX and transformers' FP8 are the makers' own code. AutoAWQ and GPTQModel do not install
without a GPU's libraries, so their packing is written out here.
"""

import re
import shutil

import numpy as np
import torch

from families import edit_config, put_tensors, tensors_in

PROJECTIONS = r"_proj$|\.w[123]$"


def write(source, folder, quantize, modules=PROJECTIONS, **settings):
    """Gives the quantized folder and the dequantized one. `quantize` may return None to leave a module."""
    torch.manual_seed(0)
    stored, floats = {}, tensors_in(source)
    for name, weight in floats.items():
        module = name.removesuffix(".weight")
        made = quantize(module, weight) if re.search(modules, module) and weight.ndim > 1 else None
        stored |= {module + suffix: part for suffix, part in made[0].items()} if made else {name: weight}
        floats[name] = made[1].float() if made else weight
    quantized = edit_config(put_tensors(shutil.copytree(source, folder / "quantized"), stored), **settings)
    return quantized, put_tensors(shutil.copytree(source, folder / "floats"), floats)


# ---- AWQ and GPTQ ----


def round_to_groups(weight, bits, groups, symmetric):
    """Codes, f16 scales and zero points, where column j is in group groups[j]. Every zero point occurs."""
    count, top = int(groups.max()) + 1, 2**bits - 1
    peaks = torch.stack([weight[:, groups == group].abs().amax(1) for group in range(count)], 1)
    scales = (2 * peaks / top).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not symmetric:
        zeros = (zeros + torch.randint(-1, 2, zeros.shape)).clamp(0, top)
        zeros.view(-1)[: top + 1] = torch.arange(top + 1)[: zeros.numel()]
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top).long()
    return codes, scales, zeros, scales[:, groups].float() * (codes - zeros[:, groups])


def words(codes, bits):
    """Each row's codes as one stream of bits, the lowest first, in 32-bit words."""
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1).astype(np.uint8)
    return torch.from_numpy(
        np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32)
    )


def groups_of(weight, size):
    return torch.arange(weight.shape[1]) // (size if size > 0 else weight.shape[1])


def pack_awq(codes, scales, zeros):
    def interleaved(values):
        return words(values.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {".qweight": interleaved(codes), ".qzeros": interleaved(zeros), ".scales": scales.T}


def awq(size):
    def quantize(module, weight):
        *parts, floats = round_to_groups(weight, 4, groups_of(weight, size), symmetric=False)
        return pack_awq(*parts), floats

    return quantize


def pack_gptq(codes, scales, zeros, groups, bits, version):
    """`version` is "v2", "v1", or "gptqmodel" for the first format as that package writes it."""
    packed_zeros = words((zeros.T - int(version == "v1")) % 2**bits, bits)
    if version == "gptqmodel":
        packed_zeros -= (2**32 - 1) // (2**bits - 1)
    return {
        ".qweight": words(codes, bits).T,
        ".qzeros": packed_zeros,
        ".scales": scales.T,
        ".g_idx": groups.int(),
    }


def shuffled(groups, module):
    """Matrices that have one input get one order, as they do from calibration."""
    seed = sum(re.sub(r"[qkv]_proj|gate_proj|up_proj", "", module).encode())
    return groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(seed))]


def gptq(size, bits=4, symmetric=True, ordered=False, version="v1"):
    def quantize(module, weight):
        groups = shuffled(groups_of(weight, size), module) if ordered else groups_of(weight, size)
        *parts, floats = round_to_groups(weight, bits, groups, symmetric)
        return pack_gptq(*parts, groups, bits, version), floats

    return quantize


# ---- compressed-tensors ----


def compressed_tensors(scale_type=torch.float16, ordered=False, **arguments):
    """The format and its settings."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = QuantizationArgs(**arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    form = "float-quantized" if weights.type == "float" else "pack-quantized"
    compressor = BaseCompressor.get_value_from_registry(form)

    def quantize(module, weight):
        rows, columns = weight.shape
        sizes = {"tensor": (rows, columns), "channel": (1, columns), "group": (1, weights.group_size)}
        height, width = weights.block_structure or sizes[weights.strategy]
        padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
        blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), weights)
        if weights.strategy == "tensor":
            scale, zero = scale[0], zero[0]
        given = {"weight": weight, "weight_scale": scale.to(scale_type).float(), "weight_zero_point": zero}
        stored = compressor.compress(given, scheme)
        floats = compressor.decompress(stored, scheme)["weight"]
        stored["weight_scale"] = scale.to(scale_type)
        if ordered:  # today's package no longer writes this, so the columns are moved here
            from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32

            order = shuffled(torch.arange(columns), module)
            codes = unpack_from_int32(stored["weight_packed"], weights.num_bits, weight.shape)
            stored["weight_packed"] = pack_to_int32(codes[:, order], weights.num_bits)
            stored["weight_g_idx"], floats = (order // width).int(), floats[:, order]
        return {f".{name}": part for name, part in stored.items()}, floats

    groups = {"group_0": scheme.model_dump(mode="json")}
    return quantize, {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


# ---- MLX ----


def mlx(scale_type="float16", **settings):
    import mlx.core as mx

    def to_torch(array):
        if array.dtype == mx.bfloat16:
            return torch.from_numpy(np.array(array.astype(mx.float32))).bfloat16()
        return torch.from_numpy(np.array(array))

    def quantize(module, weight):
        own = settings.get(module, settings)
        given = {name: own[name] for name in ("group_size", "bits", "mode") if name in own}
        if weight.shape[-1] % own["group_size"]:
            return None
        parts = mx.quantize(mx.array(weight.numpy()).astype(getattr(mx, scale_type)), **given)
        exact = [
            part.astype(mx.float32) if mx.issubdtype(part.dtype, mx.floating) else part for part in parts
        ]
        stored = dict(zip((".weight", ".scales", ".biases"), map(to_torch, parts), strict=False))
        return stored, to_torch(mx.dequantize(*exact, **given))

    return quantize


# ---- FP8 ----


def fp8(block, suffix="_scale_inv"):
    """A `block` of None is the whole matrix, and a size of None in it a whole row."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def quantize(module, weight):
        height, width = block or weight.shape[-2:]
        blocks = weight.unflatten(-1, (-1, width or weight.shape[-1])).unflatten(-3, (-1, height))
        scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
        values = (blocks / scales).reshape(weight.shape).to(torch.float8_e4m3fn)
        scales = scales.squeeze((-3, -1)) if block else scales.reshape(())
        floats = Fp8Dequantize(None).convert({"weight": [values], "weight_scale_inv": [scales]})["weight"]
        name = "" if weight.ndim == 3 else ".weight"
        return {name: values, name + suffix: scales}, floats

    return quantize
