"""Checks the arrays of a kernel call, and describes them to C."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ._native import Error, Handle, Weights, whole
from .device import Device, DeviceArray, as_device, host_memory

Array = NDArray[Any] | DeviceArray
Operand = ArrayLike | DeviceArray


class Type(NamedTuple):
    number: int
    block_values: int
    block_bytes: int
    storage: type = np.uint8


TYPES = {
    "f32": Type(0, 1, 4, np.float32),
    "f16": Type(1, 1, 2, np.float16),
    "bf16": Type(30, 1, 2, np.uint16),
    "q4_0": Type(2, 32, 18),
    "q4_1": Type(3, 32, 20),
    "q5_0": Type(6, 32, 22),
    "q5_1": Type(7, 32, 24),
    "q8_0": Type(8, 32, 34),
    "q2_k": Type(10, 256, 84),
    "q3_k": Type(11, 256, 110),
    "q4_k": Type(12, 256, 144),
    "q5_k": Type(13, 256, 176),
    "q6_k": Type(14, 256, 210),
    "iq2_xxs": Type(16, 256, 66),
    "iq2_xs": Type(17, 256, 74),
    "iq2_s": Type(22, 256, 82),
    "iq3_xxs": Type(18, 256, 98),
    "iq3_s": Type(21, 256, 110),
    "iq4_nl": Type(20, 32, 18),
    "iq4_xs": Type(23, 256, 136),
    "mxfp4": Type(39, 32, 17),
    "q4_z32": Type(1024, 32, 20),
    "q4_z128": Type(1025, 128, 68),
}


def float_type(dtype: DTypeLike) -> Type:
    """The type for float32, float16, or "bf16", which numpy lacks and so holds as uint16."""
    name = getattr(dtype, "__name__", str(dtype))
    name = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}.get(name, name)
    if name not in ("f32", "f16", "bf16"):
        raise Error(f"{name} is not float32, float16 or bf16")
    return TYPES[name]


def as_array(value: Operand, name: str) -> Array:
    return value if isinstance(value, DeviceArray) else host_array(value, name)


def host_array(value: ArrayLike, name: str) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise Error(f"{name}: {error}") from None


def host_output(shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):
        raise Error(f"cannot make an output of shape {shape}") from None


def typed(value: Operand, name: str, *dtypes: type) -> Array:
    """An array whose bytes are used as they are."""
    array = as_array(value, name)
    if array.dtype not in dtypes:
        raise Error(f"{name} must be {' or '.join(dtype.__name__ for dtype in dtypes)}, not {array.dtype}")
    return array


def reals(value: Operand, name: str, keep_half: bool = True) -> Array:
    """Real numbers on the host become float32, unless they may stay float16."""
    array = as_array(value, name)
    dtypes = (np.float32, np.float16) if keep_half else (np.float32,)
    if isinstance(array, np.ndarray) and array.dtype.kind in "fi" and array.dtype not in dtypes:
        array = array.astype(np.float32)
    return typed(array, name, *dtypes)


def integers(value: ArrayLike, name: str) -> NDArray[Any]:
    array = host_array(value, name)
    if array.size == 0:
        return array.astype(np.int64)
    if array.dtype.kind not in "iu":
        raise Error(f"{name} must be integers, not {array.dtype}")
    return array


def indices(value: Operand, name: str, saturate: bool = False) -> Array:
    """uint32 indices. One that does not fit is an error or, with `saturate`, becomes the largest."""
    if isinstance(value, DeviceArray):
        return typed(value, name, np.uint32, np.int32)
    array = integers(value, name)
    narrow = array.astype(np.uint32)
    wrapped = narrow != array
    if wrapped.any() and not saturate:
        raise Error(f"{name} holds {array[wrapped].flat[0]}, which is out of range")
    narrow[wrapped] = 2**32 - 1
    return narrow


def require_axes(array: Array, name: str, shapes: str, *axes: int) -> None:
    if len(array.shape) not in axes:
        raise Error(f"{name} must be {shapes}, not of shape {array.shape}")


class Call:
    """Keeps the memory of one call alive."""

    def __init__(self, device: str | Device) -> None:
        self.device = as_device(device)
        self.handle = self.device._open_handle()
        self._kept: list[NDArray[Any] | Handle] = []

    def memory(self, array: Array) -> Any:
        if isinstance(array, np.ndarray):
            contiguous = np.require(array, requirements=["C", "A"])
            self._kept.append(contiguous)
            return host_memory(contiguous)
        if array.device is not self.device:
            raise Error(f"an array is on {array.device.description}, which is not the call's device")
        handle = array._open_handle()
        self._kept.append(handle)
        return handle._as_parameter_

    def output_memory(self, output: Array) -> Any:
        """Comes after the memory of every input, to refuse an output that overlaps one."""
        memory = self.memory(output)
        *inputs, written = self._kept
        if isinstance(written, np.ndarray):
            overlaps = any(
                isinstance(each, np.ndarray) and np.may_share_memory(each, written) for each in inputs
            )
        else:
            overlaps = any(each is written for each in inputs)
        if overlaps:
            raise Error("out overlaps an input")
        return memory

    def output(self, shape: tuple[int, ...], kind: Type, beside: Array, out: Array | None) -> Array:
        """The caller's `out`, or a new array where `beside` is."""
        if out is None and isinstance(beside, DeviceArray):
            return DeviceArray(shape, kind.storage, self.device)
        if out is None:
            return host_output(shape, kind.storage)
        usable = isinstance(out, DeviceArray) or (isinstance(out, np.ndarray) and out.flags.carray)
        if not usable or out.shape != shape or out.dtype != kind.storage:
            raise Error(f"out must be a writable, contiguous {kind.storage.__name__} array of shape {shape}")
        return out

    def weights(
        self,
        value: Operand,
        type: str | None,
        columns: int | None = None,
        scales: Operand | None = None,
        transposed: bool = False,
        stacked: bool = False,
    ) -> Any:
        """[rows, row] or [experts, rows, row], where a row of bytes may also be [blocks, block bytes].
        `stacked` says that there are experts, which one block a row would leave in doubt."""
        array = as_array(value, "weights")
        if type is None and array.dtype not in (np.float32, np.float16):
            raise Error(f"weights must be float16 or float32, not {array.dtype}, unless their type is given")
        kind = float_type(array.dtype) if type is None else TYPES.get(str(type).lower())
        if kind is None:
            raise Error(f"unknown weight type {type!r}; the types are {', '.join(TYPES)}")
        shape = typed(array, "weights", kind.storage).shape
        block_bytes = kind.block_bytes - (scales is not None)
        if kind.block_values > 1 and len(shape) >= 3 + stacked and shape[-1] == block_bytes:
            shape = (*shape[:-2], shape[-2] * shape[-1])
        if len(shape) not in (2 + stacked, 3) or 0 in shape:
            raise Error(f"weights cannot have the shape {array.shape}")
        stride = shape[-1] * array.dtype.itemsize
        rows, held = shape[-2], stride // block_bytes * kind.block_values
        if transposed:
            rows, held, stride = shape[-1], shape[-2], 0
        elif columns is None and stride % block_bytes:
            raise Error(f"rows of {stride} bytes are not whole blocks of {block_bytes}; give `columns`")
        if kind.block_values == 1 and columns is not None and whole(columns, "columns") != held:
            raise Error(f"the weights have {held} columns, not {columns}")
        described = Weights(
            type=kind.number,
            rows=rows,
            columns=held if columns is None else columns,
            data=self.memory(array),
            row_stride=0 if scales is not None else stride,
            experts=math.prod(shape[:-2]),
            transposed=transposed,
        )
        if scales is not None:
            scale_bytes, expected = typed(scales, "scales", np.uint8), (*shape[:-1], stride // block_bytes)
            if scale_bytes.shape != expected or -(-described.columns // kind.block_values) != expected[-1]:
                raise Error(f"scales of shape {scale_bytes.shape} do not go with {array.shape} blocks")
            described.scales = self.memory(scale_bytes)
        return described
