"""Qwen 3.5, whose layers are mostly gated delta nets: against transformers, and to and from llama.cpp."""

import pytest

from families import HYBRIDS
from measures import relative_error
from nibble import Model

BOUND = 1e-2


def run(path, ids, device="cpu", **options):
    with Model(path, device, type="keep", **options) as model:
        return model.logits(ids)


@pytest.mark.parametrize("variant", HYBRIDS)
def test_checkpoints(sample, device_or_reference, variant):
    made = sample(variant)
    for batch in (512, 1):
        error = relative_error(run(made.folder, made.ids, device_or_reference, batch=batch), made.logits)
        print(f"batch {batch}: relative error {error:.2g}")
        assert error <= BOUND
