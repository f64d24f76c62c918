"""What the end-to-end tests share that needs only numpy."""

import numpy as np
import pytest

# Where a block keeps its f16 scale, and the multiple of it that, as the next f16, centres the values.
SCALES = {
    "Q4_0": (0, None),
    "Q4_1": (0, -7.5),
    "Q5_0": (0, None),
    "Q5_1": (0, -15.5),
    "Q8_0": (0, None),
    "Q3_K": (108, None),
    "Q4_K": (0, 7.5),
    "Q5_K": (0, 15.5),
    "Q6_K": (208, None),
    "IQ4_NL": (0, None),
    "IQ4_XS": (0, None),
    "Q2_K": (80, 1.5),
    "IQ2_XXS": (0, None),
    "IQ2_XS": (0, None),
    "IQ2_S": (0, None),
    "IQ3_XXS": (0, None),
    "IQ3_S": (0, None),
}


def relative_error(got, exact):
    assert np.shape(got) == np.shape(exact)
    exact = np.asarray(exact, np.float64)
    return np.linalg.norm(got - exact) / np.linalg.norm(exact)


def expand(data, kind):
    """Rows of blocks as float64, by the gguf package."""
    gguf = pytest.importorskip("gguf")
    return gguf.dequantize(data, gguf.GGMLQuantizationType[kind]).astype(np.float64)


def random_rows(rng, kind, rows, columns, deviation=0.05):
    """uint8 rows of whole random blocks, whose values have about the given deviation."""
    gguf = pytest.importorskip("gguf")
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = rng.integers(0, 256, (rows * -(-columns // values), size), np.uint8)
    offset, centring = SCALES[kind]

    def set_scales(scale):
        scales = (
            scale * rng.uniform(0.5, 1.5, (len(blocks), 1)) * ([1] if centring is None else [1, centring])
        )
        blocks[:, offset : offset + 2 * scales.shape[1]] = scales.astype(np.float16).view(np.uint8)

    set_scales(1)
    set_scales(deviation / expand(blocks[:256], kind).std())
    return blocks.reshape(rows, -1)
