"""nibble.kernels against float64 and the gguf package."""

import tempfile

import numpy as np
import pytest

from measures import SCALES, expand, random_rows, relative_error
from nibble import Device, DeviceArray, Error, kernels, to_device

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def nibbles(data):
    return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)


def mxfp4_values(blocks, scales, ocp=False):
    powers = 2.0 ** (scales.astype(int) - 127)
    powers = np.where(scales == 255, np.nan, powers) if ocp else np.where(scales % 255 == 0, 0, powers)
    return (E2M1[nibbles(blocks)] * powers[..., None]).reshape(*scales.shape[:-1], -1)


def in_gguf_layout(blocks, scales):
    codes = nibbles(blocks)
    return np.concatenate([scales[..., None], codes[..., :16] | codes[..., 16:] << 4], -1)


@pytest.mark.parametrize(
    ("count", "rows", "columns"), [(1, 1, 1), (1, 37, 576), (5, 17, 257), (33, 50, 1100)]
)
def test_q4k_product_in_every_shape_of_row(rng, tier, count, rows, columns):
    weights = random_rows(rng, "Q4_K", rows, columns)
    x = rng.normal(size=(count, columns)).astype(np.float16)
    exact = -0.5 * x.astype(np.float64) @ expand(weights, "Q4_K")[:, :columns].T
    whole = kernels.q4k_matmul(x, weights, -0.5, tier)
    assert relative_error(whole, exact) <= 1e-3
    trimmed = weights[:, : weights.shape[1] - 32 * (-columns % 256 // 64)]
    padded = np.pad(weights, ((0, 0), (0, 6)), constant_values=255)
    for same in (weights.reshape(rows, -1, 144), trimmed, padded, np.asfortranarray(weights)):
        np.testing.assert_array_equal(kernels.q4k_matmul(np.asfortranarray(x), same, -0.5, tier), whole)
    fast = kernels.q4k_matmul(x, weights, -0.5, tier, dtype=np.float32, eight_bit=True)
    assert fast.dtype == np.float32
    assert relative_error(fast, exact) <= 1e-2


@pytest.mark.parametrize(("eight_bit", "bound"), [(False, 1e-3), (True, 1e-2)])
def test_a_group_whose_sum_passes_f16(rng, tier, eight_bit, bound):
    weights, x = random_rows(rng, "Q4_K", 20, 256), np.zeros(256, np.float16)
    x[32:64] = 3000
    got = kernels.q4k_matmul(x, weights, device=tier, eight_bit=eight_bit)
    assert relative_error(got, expand(weights, "Q4_K") @ x.astype(np.float64)) <= bound


@pytest.mark.parametrize("kind", SCALES)
def test_quantized_matrices_agree_with_gguf(rng, tier, kind):
    weights, x = random_rows(rng, kind, 45, 512), rng.normal(size=(3, 512)).astype(np.float32)
    exact, ids = x @ expand(weights, kind).T, [44, 0, 7, 7]
    with kernels.Matrix(weights, kind, tier) as matrix:
        assert relative_error(matrix.matmul(x, 2), 2 * exact) <= 1e-3
        assert relative_error(matrix.matmul(x[0], eight_bit=True), exact[0]) <= 1e-2
        assert relative_error(matrix.selected_logits(x, ids), exact[:, ids]) <= 1e-3
    assert (
        relative_error(kernels.selected_logits(x, weights, ids, device=tier, type=kind), exact[:, ids])
        <= 1e-3
    )


@pytest.mark.parametrize("ocp", [False, True])
def test_mxfp4_expands_exactly_at_every_scale(tier, ocp):
    codes = np.arange(16, dtype=np.uint8)
    blocks = np.tile(codes | codes[::-1] << 4, (2, 64, 4, 1))
    scales = np.stack([np.ones((64, 4)), np.arange(256).reshape(64, 4)]).astype(np.uint8)
    exact = mxfp4_values(blocks, scales, ocp)[1]
    with np.errstate(over="ignore"):
        singles, halves = exact.astype(np.float32), exact.astype(np.float16)
    for layout in ((blocks, scales), (in_gguf_layout(blocks, scales), None)):
        np.testing.assert_array_equal(
            kernels.mxfp4_expert(*layout, 1, tier, ocp_scales=ocp), singles, strict=True
        )
        got = kernels.mxfp4_expert(*layout, 1, tier, dtype=np.float16, ocp_scales=ocp)
        np.testing.assert_array_equal(got, halves, strict=True)
        bits = kernels.mxfp4_expert(*layout, 1, tier, dtype="bf16", ocp_scales=ocp)
        np.testing.assert_array_equal((bits.astype(np.uint32) << 16).view(np.float32), singles)


def test_mxfp4_agrees_with_gguf(rng, tier):
    blocks = rng.integers(0, 256, (2, 5, 3, 17), np.uint8)
    blocks[..., 0] = rng.integers(2, 250, (2, 5, 3))
    rows = blocks.reshape(2, 5, -1)
    np.testing.assert_array_equal(kernels.mxfp4_expert(rows, None, 1, tier), expand(rows[1], "MXFP4"))


@pytest.mark.parametrize("gguf_layout", [False, True])
def test_routed_product(rng, tier, gguf_layout):
    blocks, scales = (
        rng.integers(0, 256, (5, 19, 3, 16), np.uint8),
        rng.integers(120, 126, (5, 19, 3), np.uint8),
    )
    experts, shares = rng.integers(0, 5, (7, 2)), rng.uniform(size=(7, 2))
    x, chosen = rng.normal(size=(7, 2, 96)).astype(np.float32), mxfp4_values(blocks, scales)[experts]
    stored, apart = (in_gguf_layout(blocks, scales), None) if gguf_layout else (blocks, scales)
    matrix = kernels.Matrix(stored, "mxfp4", tier, scales=apart)
    assert (
        relative_error(matrix.routed_matmul(x[:, 0], experts), np.einsum("msnk,mk->msn", chosen, x[:, 0]))
        <= 1e-3
    )
    summed = np.einsum("msnk,msk,ms->mn", chosen, x, shares)
    assert relative_error(matrix.routed_matmul(x, experts, shares), summed) <= 1e-3


@pytest.mark.parametrize("offset_binary", [False, True])
@pytest.mark.parametrize(("shape", "block"), [((), None), ((9,), None), ((9, 4), 32)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_gather(rng, tier, offset_binary, shape, block, dtype):
    table, scale = rng.integers(0, 256, (9, 51), np.uint8), rng.uniform(-1, 1, shape).astype(dtype)
    codes = nibbles(table)[:, :101].astype(int)
    spread = np.repeat(scale, block, 1)[:, :101] if block else scale.reshape(-1, 1)
    values = ((codes if offset_binary else codes ^ 8) - 8).astype(np.float32) * spread.astype(np.float32)
    ids = [1, 8, 9, -1, 0, 2**32, 2**32 + 1, -(2**32), 3]
    expected = np.array([values[id, 33:100] if 0 <= id < 9 else np.zeros(67) for id in ids[1:]], dtype)
    got = kernels.int4_gather(
        table, ids, 101, (33, 67), scale, offset_binary, tier, index_offset=1, scale_block=block, dtype=dtype
    )
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_selected_logits(rng, tier, dtype):
    weights, hidden = rng.normal(size=(41, 301)).astype(dtype), rng.normal(size=(3, 301)).astype(np.float32)
    ids = [40, 0, 5, 5]
    exact = hidden.astype(np.float64) @ weights[ids].astype(np.float64).T
    assert relative_error(kernels.selected_logits(hidden, weights, ids, device=tier), exact) <= 1e-5
    capped = kernels.selected_logits(hidden[0], weights.T, ids, False, 30, tier)
    assert relative_error(capped, 30 * np.tanh(exact[0] / 30)) <= 1e-5
    later = kernels.selected_logits(
        hidden.ravel(), weights, ids, device=tier, hidden_offset=301, hidden_count=2
    )
    assert relative_error(later, exact[1:]) <= 1e-5


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K"])
def test_selected_logits_have_the_bits_of_the_product(rng, tier, kind):
    count = {"cuda": 1, "webgpu": 23}.get(tier, 70)  # the most that is promised on a GPU
    x, ids = rng.normal(size=(count, 2048)).astype(np.float32), [44, 0, 17, 17]
    with kernels.Matrix(random_rows(rng, kind, 45, 2048), kind, tier) as matrix:
        np.testing.assert_array_equal(matrix.selected_logits(x, ids), matrix.matmul(x)[:, ids])


def test_the_last_of_the_most_rows_and_columns():
    """Each lies past 4 GiB, in a file of holes."""
    last = 2**30 - 1

    def holes(shape, dtype=np.uint8):
        with tempfile.TemporaryFile() as file:
            return np.memmap(file, dtype, "w+", shape=shape)

    tall, scales = holes((last + 1, 8)), holes((last + 1, 2), np.float32)
    tall[last], scales[last] = 0x21, (2, 3)
    assert kernels.int4_gather(tall, [last], scale=scales).tolist() == [[2, 4] * 4 + [3, 6] * 4]
    wide = holes((20, 2**29))
    wide[19, -20:] = 0x21
    assert kernels.int4_gather(wide, [19], columns=(last - 39, 40), scale=2).tolist() == [[2, 4] * 20]
    rows, columns = holes((last + 1, 8), np.float16), holes((8, last + 1), np.float16)
    rows[last] = columns[:, last] = 1.5
    assert kernels.selected_logits(np.ones(8), rows, [last, 0]).tolist() == [12, 0]
    assert kernels.selected_logits(np.ones(8), columns, [last, 0], vocab_major=False).tolist() == [12, 0]
    blocks, powers = holes((last + 1, 1, 1, 16)), holes((last + 1, 1, 1))
    blocks[last], powers[last] = 0x32, 128
    assert kernels.mxfp4_expert(blocks, powers, last).tolist() == [[2, 3] * 16]


def test_arrays_stay_on_the_device(rng, device):
    table, weights = rng.integers(0, 256, (9, 48), np.uint8), rng.normal(size=(32, 96)).astype(np.float16)
    ids = np.array([3, 1, 8], np.uint32)
    matrix = kernels.Matrix(weights, device=device)
    rows = kernels.int4_gather(to_device(table, device), to_device(ids, device), device=device)
    product = DeviceArray((3, 32), np.float32, device)
    assert isinstance(rows, DeviceArray)
    assert matrix.matmul(rows, out=product) is product
    logits = kernels.selected_logits(product, to_device(weights, device), ids, False, device=device)
    exact = kernels.int4_gather(table, ids, device="reference").astype(np.float64) @ weights.T
    assert relative_error(logits.numpy(), exact @ weights[:, ids]) <= 1e-3


def test_a_matrix_outlives_its_closed_device(device):
    with Device(device) as own:
        matrix, array = kernels.Matrix(np.eye(4, dtype=np.float32), device=own), to_device([1.0], own)
    with pytest.raises(Error, match="closed"):
        matrix.matmul(np.ones(4))
    del own, matrix, array


def test_nothing_asked_is_nothing_given(device):
    assert kernels.q4k_matmul(np.ones((0, 256)), np.zeros((3, 144), np.uint8), device=device).shape == (0, 3)
    assert kernels.int4_gather(np.zeros((2, 4), np.uint8), [], device=device).shape == (0, 8)
    assert kernels.selected_logits(np.ones(4), np.ones((2, 4), np.float16), [], device=device).shape == (0,)


BYTES, HALVES, X = np.zeros((3, 144), np.uint8), np.zeros((3, 256), np.float16), np.ones(256, np.float32)
BLOCKS, POWERS = np.zeros((2, 3, 4, 16), np.uint8), np.zeros((2, 3, 4), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.q4k_matmul(np.ones(257), BYTES), "144"),
        (lambda: kernels.q4k_matmul(X, np.tile(BYTES, 2)), "256 columns.*2 blocks"),
        (lambda: kernels.q4k_matmul(np.ones((512, 1)), np.tile(BYTES, 2)), "1 columns"),
        (lambda: kernels.selected_logits(X, np.tile(BYTES, 2), [0], type="q4_k"), "2 blocks"),
        (lambda: kernels.q4k_matmul(X, BYTES.astype(np.int32)), "uint8"),
        (lambda: kernels.q4k_matmul(X, BYTES[0]), "shape"),
        (lambda: kernels.q4k_matmul(X.astype(complex), BYTES), "complex"),
        (lambda: kernels.q4k_matmul(np.ones((2, 2, 256)), BYTES), "shape"),
        (lambda: kernels.q4k_matmul(X, BYTES, dtype=np.int8), "int8"),
        (lambda: kernels.q4k_matmul(X, BYTES, out=np.zeros(6, np.float32)[::2]), "contiguous"),
        (lambda: kernels.q4k_matmul(X, BYTES, device="abacus"), "abacus"),
        (lambda: kernels.q4k_matmul(to_device(X, "reference"), BYTES), "reference"),
        (lambda: kernels.mxfp4_expert(BLOCKS, POWERS, 2), "expert"),
        (lambda: kernels.mxfp4_expert(BLOCKS, POWERS, -1), "expert"),
        (lambda: kernels.mxfp4_expert(BLOCKS, POWERS, 2**64), "expert"),
        (lambda: kernels.mxfp4_expert(BLOCKS, POWERS.reshape(2, 4, 3), 0), "scales"),
        (lambda: kernels.int4_gather(BYTES, [0], width=100), "width"),
        (lambda: kernels.int4_gather(BYTES, [0], columns=(280, 9)), "column"),
        (lambda: kernels.int4_gather(BYTES, [0], columns=(-1, 9)), "column"),
        (lambda: kernels.int4_gather(BYTES, [0.5]), "integers"),
        (lambda: kernels.int4_gather(BYTES, [0], index_offset=2), "index_offset"),
        (lambda: kernels.int4_gather(BYTES, [0], scale=np.ones(2)), "scale"),
        (lambda: kernels.int4_gather(BYTES, [0], scale=np.ones((3, 5))), "scale_block"),
        (lambda: kernels.selected_logits(X, HALVES, [3]), "3"),
        (lambda: kernels.selected_logits(X, HALVES, [-1]), "-1"),
        (lambda: kernels.selected_logits(X, HALVES, [2**32]), "4294967296"),
        (lambda: kernels.selected_logits(X[1:], HALVES, [0]), "255"),
        (lambda: kernels.selected_logits(X, HALVES, [0], hidden_offset=1), "hidden"),
        (lambda: kernels.selected_logits(X, BYTES, [0]), "type"),
        (lambda: kernels.selected_logits(X, BYTES, [0], type="tq2_0"), "tq2_0"),
        (lambda: kernels.Matrix(HALVES).matmul(np.ones(512)), "512"),
        (
            lambda: kernels.Matrix(BLOCKS, "mxfp4", scales=POWERS).routed_matmul(np.ones((1, 128)), [[2]]),
            "experts",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(Error, match=message):
        call()
