"""Values that pass the range of the numbers that hold them give the right result, or an error."""

import pytest

import llamas
from conftest import present
from measures import relative_error
from nibble import Error, Model

LOUD = 0  # the only token with anything in the first column of its embedding
QUIET = [5, 9, 200, 31, 7]


def with_a_loud_token(projection):
    reference = llamas.random_llama()
    reference.model.embed_tokens.weight[:, 0] = 0
    reference.model.embed_tokens.weight[LOUD, 0] = 1
    getattr(reference.model.layers[0].self_attn, projection).weight[-1, 0] = -1e6
    return reference


@pytest.mark.parametrize("device", ["reference", "cpu", "cpu:portable", "cuda", "webgpu"])
@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_a_cache_entry_past_f16_is_an_error_that_leaves_no_trace(tmp_path, device, batch, projection):
    reference = with_a_loud_token(projection)
    folder = llamas.save(tmp_path, reference)
    with Model(folder, present(device), type="keep", context=32, batch=batch) as model:
        for select in (None, [3]):
            with pytest.raises(Error, match="range of f16, -65504 to 65504"):
                model.logits([*QUIET[:3], LOUD, *QUIET], select)
        later = model.logits(QUIET[:2])  # in the same page
    assert relative_error(later, llamas.logits_of(reference, QUIET[:2])) <= 1e-2


@pytest.mark.parametrize("batch", [1, 16])
def test_a_query_past_f16(tmp_path, device, batch):
    reference, ids = with_a_loud_token("q_proj"), [*QUIET, LOUD]
    with Model(llamas.save(tmp_path, reference), device, type="keep", batch=batch) as model:
        if device == "cuda":  # only its queries are f16
            with pytest.raises(Error, match="range of f16"):
                model.logits(ids)
        else:
            assert relative_error(model.logits(ids), llamas.logits_of(reference, ids)) <= 1e-2


@pytest.mark.parametrize("batch", [1, 16])
def test_values_just_within_f16(tmp_path, device, batch):
    reference = llamas.random_llama(attention_bias=True)
    attention = reference.model.layers[0].self_attn
    attention.v_proj.bias[:] = 65000 * attention.v_proj.bias.sign()
    attention.o_proj.weight /= 65000
    with Model(llamas.save(tmp_path, reference), device, type="keep", batch=batch) as model:
        assert relative_error(model.logits(QUIET), llamas.logits_of(reference, QUIET)) <= 1e-2


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_a_quantized_cache_has_the_same_range_and_keeps_no_trace(tmp_path, device, projection):
    folder = llamas.save(tmp_path, with_a_loud_token(projection))
    with Model(folder, device, type="keep", context=32, cache_type="q4") as model:
        before = model.logits(QUIET[:2])
        with pytest.raises(Error, match="range of f16, -65504 to 65504"):
            model.logits([LOUD, *QUIET])
        assert (model.logits(QUIET[:2]) == before).all()
