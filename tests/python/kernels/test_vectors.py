"""The inputs and outputs of the shaders that define the kernels, on every implementation."""

import numpy as np
import pytest
from safetensors import safe_open

from measures import relative_error
from nibble import kernels


@pytest.fixture
def vector(shared_dir, name):
    with safe_open(shared_dir / "vectors" / f"{name}.safetensors", "np") as file:
        names = file.keys()
        numbers = {key: float(text) if "." in text else int(text) for key, text in file.metadata().items()}
        return numbers | {key: file.get_tensor(key) for key in names}


@pytest.mark.parametrize("name", ["q4k_gemv_a", "q4k_gemv_b", "q4k_gemv_c"])
@pytest.mark.parametrize(("eight_bit", "bound"), [(False, 1e-3), (True, 1e-2)])
def test_q4k_product(vector, tier, eight_bit, bound):
    got = kernels.q4k_matmul(
        vector["activations"], vector["weights"], vector["alpha"], tier, eight_bit=eight_bit
    )
    assert got.dtype == np.float16
    assert relative_error(got, vector["exact"]) <= bound


@pytest.mark.parametrize("name", ["mxfp4_expert_a", "mxfp4_expert_b"])
def test_mxfp4_expert(vector, tier):
    got = kernels.mxfp4_expert(vector["blocks"], vector["scales"], vector["expert"], tier)
    np.testing.assert_array_equal(got, vector["output"], strict=True)


@pytest.mark.parametrize("name", ["int4_gather_a", "int4_gather_b"])
def test_int4_gather(vector, tier):
    got = kernels.int4_gather(
        vector["table"],
        vector["indices"],
        width=vector["table_width"],
        columns=(vector["column_offset"], vector["output"].shape[1]),
        scale=vector["scale"],
        offset_binary=vector["offset_binary"],
        device=tier,
        index_offset=vector["index_offset"],
    )
    np.testing.assert_array_equal(got, vector["output"], strict=True)


@pytest.mark.parametrize("name", ["selected_logits_a", "selected_logits_b"])
def test_selected_logits(vector, tier):
    got = kernels.selected_logits(
        vector["hidden"],
        vector["weights"],
        vector["token_ids"],
        vector["vocab_major"],
        vector["softcap"],
        tier,
        hidden_offset=vector["hidden_offset"],
    )
    assert relative_error(got, vector["exact"]) <= 1e-5
