"""The four kernels. A result is a numpy array, or a DeviceArray if the main input is one or `out` is."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import _native as native
from ._arrays import TYPES, Array, Call, Operand, float_type, indices, reals, require_axes, typed
from ._native import Error, Handle, Resource, library, real, whole
from .device import Device

__all__ = ["Matrix", "int4_gather", "mxfp4_expert", "q4k_matmul", "selected_logits"]


def _product(
    call: Call, x: Array, shape: tuple[int, ...], dtype: DTypeLike | None, eight_bit: bool, out: Array | None
) -> tuple[Any, Array]:
    kind = float_type(dtype or (x if out is None else out).dtype)
    output = call.output(shape, kind, x, out)
    product = native.Product(
        count=x.shape[0] if len(x.shape) > 1 else 1,
        input=call.memory(x),
        input_type=float_type(x.dtype).number,
        output=call.output_memory(output),
        output_type=kind.number,
        eight_bit=eight_bit,
    )
    return product, output


def _rows(x: Operand) -> Array:
    array = reals(x, "x")
    require_axes(array, "x", "[K] or [M, K]", 1, 2)
    return array


def _require_whole_rows(weights: Any, name: str) -> None:
    """Where the input's length is all that gives K, too short an input would pass for rows with a stride."""
    kind = next(kind for kind in TYPES.values() if kind.number == weights.type)
    blocks = weights.row_stride // kind.block_bytes
    if blocks > -(-weights.columns // kind.block_values):
        held = f"{blocks} blocks of {kind.block_values}"
        raise Error(f"{name} has {weights.columns} columns, but the weights' rows have {held}")


def _selection(
    call: Call,
    hidden: Array,
    columns: int,
    ids: Operand,
    softcap: float,
    offset: int | None,
    count: int | None,
    out: Array | None,
) -> tuple[Any, Array]:
    chosen = indices(ids, "ids")
    require_axes(chosen, "ids", "[count]", 1)
    vectors: tuple[int, ...] = () if count is None else (whole(count, "hidden_count"),)
    if offset is None and count is None:
        require_axes(hidden, "hidden", "[K] or [M, K]", 1, 2)
        if hidden.shape[-1] != columns:
            raise Error(f"hidden has {hidden.shape[-1]} columns, but the weights have {columns}")
        vectors = hidden.shape[:-1]
    output = call.output((*vectors, *chosen.shape), TYPES["f32"], hidden, out)
    selection = native.Selection(
        hidden=call.memory(hidden),
        hidden_offset=offset or 0,
        hidden_count=math.prod(vectors),
        ids=call.memory(chosen),
        id_count=chosen.shape[0],
        softcap=softcap,
        output=call.output_memory(output),
    )
    return selection, output


def q4k_matmul(
    x: Operand,
    weights: Operand,
    alpha: float = 1.0,
    device: str | Device = "cpu",
    *,
    dtype: DTypeLike | None = None,
    eight_bit: bool = False,
    out: Array | None = None,
) -> Any:
    """`alpha * x @ weights.T`, of x's type unless `dtype` is given.

    `x` is [K] or [M, K]. `weights` are uint8 Q4_K rows, [N, bytes] or [N, blocks, 144]; a row may end after
    the last 64 values that it uses. `eight_bit` allows 8-bit activations, with error up to 1e-2.
    """
    call, rows = Call(device), _rows(x)
    described = call.weights(weights, "q4_k", rows.shape[-1])
    if described.experts != 1:
        raise Error("weights must be [N, bytes] or [N, blocks, 144]")
    _require_whole_rows(described, "x")
    product, output = _product(call, rows, (*rows.shape[:-1], described.rows), dtype, eight_bit, out)
    library.nb_q4k_matmul(call.handle, described, real(alpha, "alpha"), product)
    return output


def mxfp4_expert(
    blocks: Operand,
    scales: Operand | None,
    expert: int,
    device: str | Device = "cpu",
    *,
    dtype: DTypeLike = np.float32,
    ocp_scales: bool = False,
    out: Array | None = None,
) -> Any:
    """Expands one expert to [rows, groups * 32], as float32, float16 or "bf16" (bits in uint16).

    `blocks` are [experts, rows, groups, 16] and `scales` [experts, rows, groups]. With `scales` None, blocks
    have GGUF's 17 bytes. Scale bytes 0 and 255 give zeros; with `ocp_scales` they are 2^-127 and NaN.
    """
    call, kind, array = Call(device), float_type(dtype), typed(blocks, "blocks", np.uint8)
    described = call.weights(array, "mxfp4", scales=scales, stacked=True)
    output = call.output((described.rows, described.columns), kind, array, out)
    expansion = native.Expansion(
        expert=expert, output=call.output_memory(output), output_type=kind.number, ocp_scales=ocp_scales
    )
    library.nb_mxfp4_expert(call.handle, described, expansion)
    return output


def _scale_block(shape: tuple[int, ...], rows: int, width: int, given: int | None) -> int:
    if shape in ((), (1,)) and given is None:
        return 0
    blocks = math.prod(shape[1:])
    if len(shape) not in (1, 2) or shape[0] != rows or blocks == 0:
        raise Error(f"scale must be a number, [{rows}] or [{rows}, blocks], not of shape {shape}")
    if given is None and width % blocks:
        raise Error(f"{blocks} scales do not divide a row of {width} evenly; give `scale_block`")
    block = width // blocks if given is None else whole(given, "scale_block")
    if block == 0 or -(-width // block) != blocks:
        raise Error(f"a row of {width} does not have {blocks} blocks of {block}")
    return block


def int4_gather(
    table: Operand,
    ids: Operand,
    width: int | None = None,
    columns: tuple[int, int] | None = None,
    scale: Operand = 0.0625,
    offset_binary: bool = False,
    device: str | Device = "cpu",
    *,
    index_offset: int = 0,
    scale_block: int | None = None,
    dtype: DTypeLike = np.float16,
    out: Array | None = None,
) -> Any:
    """Rows `ids[index_offset:]` of a uint8 table [rows, (width + 1) // 2]; zeros for an id outside it.

    `columns` is (first, count). `scale` is one number, one for each row, or [rows, blocks].
    """
    call, kind = Call(device), float_type(dtype)
    data, chosen, scales = typed(table, "table", np.uint8), indices(ids, "ids", True), reals(scale, "scale")
    require_axes(data, "table", "[rows, bytes]", 2)
    require_axes(chosen, "ids", "[count]", 1)
    rows, row_bytes = data.shape
    width = 2 * row_bytes if width is None else whole(width, "width")
    if (width + 1) // 2 != row_bytes:
        raise Error(f"a row of width {width} has {(width + 1) // 2} bytes, but the table's have {row_bytes}")
    if columns is not None and np.shape(columns) != (2,):
        raise Error(f"columns must be (first, count), not {columns!r}")
    if whole(index_offset, "index_offset") > chosen.shape[0]:
        raise Error(f"index_offset is {index_offset}, but there are {chosen.shape[0]} ids")
    described = native.Int4Table(
        rows=rows,
        width=width,
        data=call.memory(data),
        offset_binary=offset_binary,
        scales=call.memory(scales),
        scale_type=float_type(scales.dtype).number,
        scale_block=_scale_block(scales.shape, rows, width, scale_block),
    )
    first, count = (0, width) if columns is None else columns
    gather = native.Gather(
        ids=call.memory(chosen),
        index_offset=index_offset,
        count=chosen.shape[0] - index_offset,
        first_column=first,
        columns=count,
        output_type=kind.number,
    )
    output = call.output((gather.count, gather.columns), kind, chosen, out)
    gather.output = call.output_memory(output)
    library.nb_int4_gather(call.handle, described, gather)
    return output


def selected_logits(
    hidden: Operand,
    weights: Operand,
    ids: Operand,
    vocab_major: bool = True,
    softcap: float = 0.0,
    device: str | Device = "cpu",
    *,
    type: str | None = None,
    columns: int | None = None,
    hidden_offset: int | None = None,
    hidden_count: int | None = None,
    out: Array | None = None,
) -> Any:
    """The float32 logits of `ids` for `hidden`, [K] or [M, K]; above 0, `softcap * tanh(logit / softcap)`.

    `weights` are [vocab, K], or [K, vocab] without `vocab_major`. `type` names uint8 rows ("q4_k", "q6_k",
    "q8_0", ...) or "bf16". With `hidden_offset` or `hidden_count`, `hidden` is a flat run of values that
    holds the vectors, and `columns` gives K if a quantized row ends inside a block.
    """
    call, vectors = Call(device), reals(hidden, "hidden", keep_half=False)
    implied = columns is None and hidden_offset is None and hidden_count is None and vectors.shape
    described = call.weights(weights, type, vectors.shape[-1] if implied else columns, None, not vocab_major)
    if implied:
        _require_whole_rows(described, "hidden")
    selection, output = _selection(
        call, vectors, described.columns, ids, softcap, hidden_offset, hidden_count, out
    )
    library.nb_selected_logits(call.handle, described, selection)
    return output


class Matrix(Resource):
    """Weights packed once into a device's own layout.

    `weights` are [rows, row] or [experts, rows, row]: floats, or uint8 rows of `type`. `columns` is needed if
    a row ends inside a block, and `scales` for MXFP4 as checkpoints store it.
    """

    def __init__(
        self,
        weights: Operand,
        type: str | None = None,
        device: str | Device = "cpu",
        *,
        columns: int | None = None,
        scales: Operand | None = None,
    ) -> None:
        call = Call(device)
        described = call.weights(weights, type, columns, scales)
        self._handle = Handle.create(library.nb_matrix_create, library.nb_matrix_free, call.handle, described)
        self.device = call.device
        self.experts: int = described.experts
        self.rows: int = described.rows
        self.columns: int = described.columns

    def _require_width(self, x: Array) -> None:
        if x.shape[-1] != self.columns:
            raise Error(f"x has {x.shape[-1]} columns, but the matrix has {self.columns}")

    def matmul(
        self,
        x: Operand,
        alpha: float = 1.0,
        *,
        dtype: DTypeLike | None = None,
        eight_bit: bool = False,
        out: Array | None = None,
    ) -> Any:
        """As `q4k_matmul`, for weights of any type."""
        call, rows = Call(self.device), _rows(x)
        self._require_width(rows)
        product, output = _product(call, rows, (*rows.shape[:-1], self.rows), dtype, eight_bit, out)
        library.nb_matmul(self._open_handle(), real(alpha, "alpha"), product)
        return output

    def routed_matmul(
        self,
        x: Operand,
        experts: Operand,
        weights: Operand | None = None,
        *,
        dtype: DTypeLike | None = None,
        eight_bit: bool = False,
        out: Array | None = None,
    ) -> Any:
        """Multiplies `x`, [M, K] or [M, slots, K], by `experts` [M, slots], without expanding them.

        The result is [M, slots, rows] or, with `weights` [M, slots], the weighted sum [M, rows].
        """
        call, rows, chosen = Call(self.device), reals(x, "x"), indices(experts, "experts")
        require_axes(rows, "x", "[M, K] or [M, slots, K]", 2, 3)
        require_axes(chosen, "experts", "[M, slots]", 2)
        self._require_width(rows)
        if rows.shape[:-1] not in (chosen.shape, chosen.shape[:1]):
            raise Error(f"x of shape {rows.shape} does not go with experts of shape {chosen.shape}")
        routing = native.Routing(
            slots=chosen.shape[1], experts=call.memory(chosen), input_per_slot=len(rows.shape) == 3
        )
        if weights is not None:
            shares = reals(weights, "weights", keep_half=False)
            if shares.shape != chosen.shape:
                raise Error(f"weights must have the shape {chosen.shape} of experts, not {shares.shape}")
            routing.weights = call.memory(shares)
        shape = (*chosen.shape[: 2 if weights is None else 1], self.rows)
        product, output = _product(call, rows, shape, dtype, eight_bit, out)
        library.nb_routed_matmul(self._open_handle(), routing, product)
        return output

    def selected_logits(
        self,
        hidden: Operand,
        ids: Operand,
        softcap: float = 0.0,
        *,
        hidden_offset: int | None = None,
        hidden_count: int | None = None,
        out: Array | None = None,
    ) -> Any:
        """As the function `selected_logits`."""
        call, vectors = Call(self.device), reals(hidden, "hidden", keep_half=False)
        selection, output = _selection(
            call, vectors, self.columns, ids, softcap, hidden_offset, hidden_count, out
        )
        library.nb_matrix_selected_logits(self._open_handle(), selection)
        return output
