"""Whole models with a q8 or q4 KV cache. tests/c/ops holds each back end's codes to the reference's."""

import numpy as np
import pytest

from measures import median_error
from nibble import Model

# Between them: windows, sinks, shared caches, keys as values, heads of 512, and gates.
VARIANTS = ["qwen3", "gpt_oss", "gemma4", "gemma4_k_eq_v", "qwen3_5"]
# A code of b bits errs by about 1.5 / 2^b of its head, and these random layers make that a few times more.
BOUNDS = {"q8": 0.02, "q4": 0.25}


def run(made, device, cache_type, **options):
    with Model(made.folder, device, type="keep", cache_type=cache_type, **options) as model:
        return model.logits(made.ids)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_are_as_close_as_the_bits_allow(sample, device_or_reference, variant):
    if device_or_reference == "cuda":
        pytest.skip("CUDA has only the f16 cache")
    made = sample(variant)
    errors = {kind: median_error(run(made, device_or_reference, kind), made.logits) for kind in BOUNDS}
    assert 4 * errors["q8"] < errors["q4"]
    assert all(errors[kind] <= BOUNDS[kind] for kind in BOUNDS)


@pytest.mark.parametrize("cache_type", BOUNDS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_cpu_gives_the_same_bits_in_any_batch(sample, variant, cache_type):
    made = sample(variant)
    expected = run(made, "cpu", cache_type, threads=1)
    for batch in (1, 21):
        np.testing.assert_array_equal(run(made, "cpu", cache_type, threads=3, batch=batch), expected)


@pytest.mark.parametrize("cache_type", BOUNDS)
def test_forked_and_truncated_pages_give_the_bits_of_new_ones(tiny, cache_type):
    def scores(model, prompt):
        return model.choose(prompt, ["a cat", "a dog", "no"], raw=True, exact=True)

    prompts = [
        "The quick brown fox jumps over the lazy dog. "[:length] + "Then" for length in (44, 31, 32, 9)
    ]
    with Model(tiny, "cpu", type="keep", cache_type=cache_type) as used:
        for prompt in prompts:
            with Model(tiny, "cpu", type="keep", cache_type=cache_type) as new:
                np.testing.assert_array_equal(scores(used, prompt), scores(new, prompt))
