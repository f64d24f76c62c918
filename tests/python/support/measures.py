"""What the end-to-end tests share that needs only numpy."""

import numpy as np
import pytest
from block_scales import SCALES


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


def median_error(found, expected):
    """Of rows of logits. The median leaves out tokens routed near a tie."""
    return np.median([relative_error(*pair) for pair in zip(found, expected, strict=True)])
