"""Layers wide enough for a GPU to split sums and to give a block many rows, in weights of mixed types."""

import copy

import numpy as np
import pytest
import torch

import llamas
from measures import random_rows, relative_error
from nibble import Model

IDS = np.random.default_rng(0).integers(1, 331, 300)
KINDS = {
    "blk.0.attn_v.weight": "Q6_K",
    "blk.0.ffn_up.weight": "Q5_K",
    "blk.0.ffn_down.weight": "Q6_K",
    "blk.1.attn_k.weight": "Q8_0",
    "blk.1.attn_output.weight": "Q4_1",
    "blk.1.ffn_up.weight": "F16",
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A file, and its logits from transformers. Biases take the inputs of products past f16's range."""
    path, rng = tmp_path_factory.mktemp("wide") / "model.gguf", np.random.default_rng(3)
    model = llamas.random_llama(
        hidden_size=1024,
        intermediate_size=4352,
        num_attention_heads=16,
        head_dim=128,
        attention_bias=True,
        mlp_bias=True,
    )
    model.model.layers[1].mlp.up_proj.bias *= 1e6
    model.model.layers[1].mlp.down_proj.weight *= 1e-2

    def encode(name, matrix):
        kind = KINDS.get(name, "Q4_K")
        if kind == "F16":
            return llamas.as_f16(name, matrix)
        return random_rows(rng, kind, *matrix.shape, float(matrix.std())), kind

    llamas.write_gguf(path, model, encode)
    assert llamas.take_weights(model, path) == {"F32", "Q4_K", *KINDS.values()}
    return path, llamas.logits_of(model, IDS)


@pytest.mark.parametrize("batch", [1, 5, 20, 40, 300])
def test_every_batch_matches_and_repeats_its_bits(wide, device, batch):
    path, expected = wide
    count = min(len(IDS), 40 * batch)
    with Model(path, device, batch=batch) as model:
        first = model.logits(IDS[:count])
        model.logits([0])  # so that nothing is taken from the cache
        np.testing.assert_array_equal(model.logits(IDS[:count]), first)
    # The CPU's bound is that of test_gguf_of_each_type, for its 8-bit inputs.
    assert relative_error(first, expected[:count]) <= (3e-2 if device == "cpu" else 1e-2)


@pytest.fixture(scope="module", params=[torch.bfloat16, torch.float16])
def wide_floats(tmp_path_factory, request):
    """A checkpoint whose rows end inside a tile, and its logits. BF16 has rows outside f16's range."""
    folder = tmp_path_factory.mktemp("wide_floats")
    model = llamas.random_llama(hidden_size=600, intermediate_size=2200, num_attention_heads=10, head_dim=64)
    if request.param == torch.bfloat16:
        for layer, factor in zip(model.model.layers, (1e9, 1e-9), strict=True):
            layer.mlp.up_proj.weight *= factor
            layer.mlp.down_proj.weight /= factor
    llamas.save(folder, model.to(request.param))
    return folder, llamas.logits_of(llamas.load(folder), IDS)


@pytest.mark.parametrize("batch", [1, 5, 20, 40, 300])
def test_16_bit_weights_in_every_batch(wide_floats, device, batch):
    folder, expected = wide_floats
    ids, select = IDS[: 20 * batch], [330, 0, 17]
    with Model(folder, device, type="keep", batch=batch) as model:
        logits = model.logits(ids)
        np.testing.assert_array_equal(model.logits(ids, select), logits[:, select])
    assert relative_error(logits, expected[: len(ids)]) <= 2e-3


@pytest.mark.parametrize("batch", [1, 64])
def test_a_nan_stays_in_its_own_sequence(tmp_path, device, batch):
    reference = llamas.random_llama()
    damaged = copy.deepcopy(reference)
    damaged.model.embed_tokens.weight[0, 3] = np.nan
    with Model(llamas.save(tmp_path, damaged), device, type="keep", context=32, batch=batch) as model:
        spoiled = model.logits([*IDS[:20], 0, *IDS[:5]])
        assert np.isnan(spoiled[20:]).all()
        later = model.logits(IDS[1:9])  # in the same page
    assert relative_error(later, llamas.logits_of(reference, IDS[1:9])) <= 1e-2
