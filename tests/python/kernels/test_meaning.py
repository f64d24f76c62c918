"""What the four kernels mean, as docs/kernels.md gives it, on every implementation.

The expected values are worked out by hand from the bytes, or come from float64 and the gguf package.
test_kernels.py has random data in many shapes, and tests/c/test_kernel_edges.c has extreme values.
"""

import numpy as np
import pytest

from measures import expand, random_rows, relative_error
from nibble import Error, kernels


def from_hex(*rows):
    return np.array([list(bytes.fromhex(row)) for row in rows], np.uint8)


def assert_exactly(got, expected, dtype):
    np.testing.assert_array_equal(got, np.array(expected, dtype), strict=True)


# ---- Q4_K product ----

# A weight is 0.5 * scale * code - 0.25 * minimum. The last four groups need the top bits of bytes 4 to 11.
#   group      0  1  2  3   4   5   6   7
#   scale      1  2  3  4  17  34  51  60
#   minimum    5  6  7  8   9  26  43  62
#   first code 1  2  3  4   5   6   7  15    every other code is 0
Q4_K_HEADER = "0038 0034 4182c3c4 054687c8 91a2b3ec"
Q4_K_BLOCK = from_hex(Q4_K_HEADER + "".join(first + "00" * 31 for first in ("21", "43", "65", "f7")))
Q4_K_VALUES = np.repeat([-1.25, -1.5, -1.75, -2, -2.25, -6.5, -10.75, -15.5], 32)
Q4_K_VALUES[::32] = [-0.75, 0.5, 2.75, 6, 40.25, 95.5, 167.75, 434.5]


def test_q4k_reads_each_field_of_a_block(tier):
    columns = [32 * group + place for group in range(8) for place in (0, 1, 31)]
    one_hot = np.eye(256, dtype=np.float16)[columns]
    got = kernels.q4k_matmul(one_hot, Q4_K_BLOCK, -2, tier)
    assert got.dtype == np.float16
    np.testing.assert_allclose(got[:, 0], -2 * Q4_K_VALUES[columns], rtol=1e-3)


@pytest.mark.parametrize("width", [1, 31, 32, 33, 64, 65, 193, 255, 257, 576])
def test_q4k_ignores_the_unused_values_of_its_last_block(tier, width):
    row, values = np.tile(Q4_K_BLOCK, -(-width // 256)), np.tile(Q4_K_VALUES, 3)[:width]
    used_bytes = row.size - 32 * (-width % 256 // 64)
    x = np.zeros(width + 256, np.float32)
    x[width - 1], x[width:] = 1, np.nan  # reading past the input would show
    for weights in (row, row[:, :used_bytes]):
        got = kernels.q4k_matmul(x[:width], weights, device=tier)
        np.testing.assert_allclose(got, [values[-1]], rtol=1e-3)
    with pytest.raises(Error, match=f"{used_bytes} bytes"):
        kernels.q4k_matmul(x[:width], row[:, : used_bytes - 1], device=tier)


@pytest.mark.parametrize(("eight_bit", "bound"), [(False, 1e-3), (True, 1e-2)])
def test_q4k_sums_pass_f16_before_alpha_brings_them_back(tier, eight_bit, bound):
    x = np.full(256, 1000, np.float16)  # the weights add up to 746.5 - 31 * 41.5 = -540
    got = kernels.q4k_matmul(x, Q4_K_BLOCK, 1 / 1000, tier, eight_bit=eight_bit)
    np.testing.assert_allclose(got, [-540], rtol=bound)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("eight_bit", "bound"), [(False, 1e-3), (True, 1e-2)])
def test_q4k_keeps_its_accuracy_over_a_long_row(tier, dtype, eight_bit, bound):
    rng = np.random.default_rng(0)
    weights, x = random_rows(rng, "Q4_K", 64, 14336), rng.normal(size=14336).astype(dtype)
    got = kernels.q4k_matmul(x, weights, device=tier, eight_bit=eight_bit)
    assert got.dtype == dtype
    assert relative_error(got, expand(weights, "Q4_K") @ x.astype(np.float64)) <= bound


# ---- MXFP4 experts ----

MXFP4_BYTES = from_hex("10 32 54 76 98 ba dc fe" + "00" * 7 + "7f")[0]
LOW_NIBBLES = [0, 1, 2, 4, 0, -1, -2, -4, *[0] * 7, -6]
HIGH_NIBBLES = [0.5, 1.5, 3, 6, -0.5, -1.5, -3, -6, *[0] * 7, 6]


def test_mxfp4_orders_a_group_as_its_layout_does(tier):
    got = kernels.mxfp4_expert(MXFP4_BYTES.reshape(1, 1, 1, 16), np.uint8([[[127]]]), 0, tier)
    assert_exactly(got[:, 0::2], [LOW_NIBBLES], np.float32)
    assert_exactly(got[:, 1::2], [HIGH_NIBBLES], np.float32)
    got = kernels.mxfp4_expert(np.uint8([[[[127, *MXFP4_BYTES]]]]), None, 0, tier)
    assert_exactly(got, [LOW_NIBBLES + HIGH_NIBBLES], np.float32)


@pytest.mark.parametrize(("ocp", "at_0", "at_255"), [(False, 0, 0), (True, 2.0**-127, np.nan)])
def test_mxfp4_scales_each_group_of_the_chosen_expert(tier, ocp, at_0, at_255):
    ones = np.full((3, 2, 3, 16), 0x22, np.uint8)
    scales = np.full((3, 2, 3), 140, np.uint8)
    scales[1] = [[127, 130, 0], [255, 125, 254]]
    got = kernels.mxfp4_expert(ones, scales, 1, tier, ocp_scales=ocp)
    assert_exactly(got, np.repeat([[1, 8, at_0], [at_255, 0.25, 2.0**127]], 32, 1), np.float32)


def test_mxfp4_rows_of_90_groups_agree_with_gguf(tier):
    """That is gpt-oss's width. The gguf package reads only its own layout, so the nibbles are moved."""
    rng = np.random.default_rng(0)
    codes, scales = (
        rng.integers(0, 16, (3, 5, 90, 32), np.uint8),
        rng.integers(110, 135, (3, 5, 90), np.uint8),
    )
    theirs = np.concatenate([scales[..., None], codes[..., :16] | codes[..., 16:] << 4], -1)
    got = kernels.mxfp4_expert(codes[..., 0::2] | codes[..., 1::2] << 4, scales, 2, tier)
    assert_exactly(got, expand(theirs[2].reshape(5, -1), "MXFP4"), np.float32)


# ---- INT4 gather ----

TABLE = from_hex("10 87 ef", "32 a9 54")  # two rows of width 5, so the last nibble of each is padding
TWOS_COMPLEMENT = np.array([[0, 1, 7, -8, -1], [2, 3, -7, -6, 4]])
OFFSET_BINARY = np.array([[-8, -7, -1, 0, 7], [-6, -5, 1, 2, -4]])


@pytest.mark.parametrize(("offset_binary", "codes"), [(False, TWOS_COMPLEMENT), (True, OFFSET_BINARY)])
def test_gather_gives_any_range_of_columns_at_the_default_scale(tier, offset_binary, codes):
    for first in range(5):
        for count in range(1, 6 - first):
            got = kernels.int4_gather(
                TABLE, [1, 0], 5, (first, count), offset_binary=offset_binary, device=tier
            )
            assert_exactly(got, codes[[1, 0], first : first + count] / 16, np.float16)


@pytest.mark.parametrize("offset_binary", [False, True])
def test_gather_starts_at_index_offset_and_gives_zeros_outside_the_table(tier, offset_binary):
    ids, out = np.uint32([0, 0, 2, 1, 2**32 - 1]), np.full((3, 5), np.nan, np.float16)
    kernels.int4_gather(TABLE, ids, 5, None, 1, offset_binary, tier, index_offset=2, out=out)
    row = OFFSET_BINARY[1] if offset_binary else TWOS_COMPLEMENT[1]
    assert_exactly(out, [[0] * 5, row, [0] * 5], np.float16)


def test_gather_takes_a_scale_for_each_row_or_block(tier):
    by_row = kernels.int4_gather(TABLE, [1, 0], 5, scale=[2, -0.5], device=tier, dtype=np.float32)
    assert_exactly(by_row, [[-1, -1.5, 3.5, 3, -2], [0, 2, 14, -16, -2]], np.float32)
    scales = [[1, 2, 3], [10, 20, 30]]
    by_block = kernels.int4_gather(TABLE, [1, 0], 5, (1, 4), scales, device=tier, scale_block=2)
    assert_exactly(by_block, [[30, -140, -120, 120], [1, 14, -16, -3]], np.float16)


@pytest.mark.parametrize(
    ("code", "scale", "expected"),
    [
        (1, 1 + 2**-11, 1),  # halfway between two f16 values: to the even one, downwards
        (1, 1 + 3 * 2**-11, 1 + 2**-9),  # and upwards
        (3, 1 + 2**-11, 3 + 2**-9),  # a scale rounded to f16 first would give 3
        (3, 2**-25, 2**-23),  # 1.5 times the smallest subnormal
        (7, 9359, 65504),  # 65,513 is nearest to the largest f16
        (7, 9360, np.inf),  # 65,520 is halfway to the next power of two
    ],
)
def test_gather_rounds_the_f32_product_once(tier, code, scale, expected):
    table = np.full((1, 20), code * 0x11, np.uint8)
    assert_exactly(kernels.int4_gather(table, [0], scale=scale, device=tier), [[expected] * 40], np.float16)


# ---- Selected logits ----

HEAD = np.float16([[1, 2, 3], [-4, 0.5, 0], [60000, 60000, 60000], [0, 0, -8]])
HIDDEN = np.float32([np.nan, 2, 4, -0.5, 1, 1, 1, np.nan])  # two vectors of 3, from offset 1
IDS = [3, 0, 2, 0, 1]
LOGITS = np.array([[4, 8.5, 330000, 8.5, -6], [-8, 6, 180000, 6, -3.5]])


@pytest.mark.parametrize("vocab_major", [True, False])
@pytest.mark.parametrize(("softcap", "expected"), [(0, LOGITS), (-5, LOGITS), (5, 5 * np.tanh(LOGITS / 5))])
def test_selected_logits_in_either_order_are_capped_only_above_0(tier, vocab_major, softcap, expected):
    weights = HEAD if vocab_major else HEAD.T
    got = kernels.selected_logits(
        HIDDEN, weights, IDS, vocab_major, softcap, tier, hidden_offset=1, hidden_count=2
    )
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_selected_logits_keep_the_hidden_vector_in_f32(tier):
    hidden = np.float32([1 + 2**-12, 1e5])  # f16 would round the first by 2e-4, and cannot hold the second
    got = kernels.selected_logits(hidden, np.eye(2, dtype=np.float16), [0, 1], device=tier)
    np.testing.assert_allclose(got, hidden, rtol=1e-5)


@pytest.mark.parametrize("vocab_major", [True, False])
def test_selected_logits_refuse_an_id_past_the_last_and_write_nothing(tier, vocab_major):
    out = np.float32([7, 7])
    with pytest.raises(Error, match=r"ids\[1\] is 4"):
        kernels.selected_logits(
            np.ones(3), HEAD if vocab_major else HEAD.T, [0, 4], vocab_major, 0, tier, out=out
        )
    assert out.tolist() == [7, 7]
