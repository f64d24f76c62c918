"""Devices, and arrays that stay on them."""

from __future__ import annotations

import ctypes
import functools
import math
import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ._native import Error, Handle, Memory, Resource, c_string, library, whole


class Device(Resource):
    """`name` is "auto", "cpu", "cuda", "cuda:N", "webgpu", a CPU tier like "cpu:avx2", or "reference".
    With `threads` 0, the CPU uses the usable cores."""

    def __init__(self, name: str = "auto", threads: int = 0) -> None:
        arguments = c_string(name, "device"), whole(threads, "threads", ctypes.c_uint32)
        self._handle = Handle.create(library.nb_device_open, library.nb_device_close, *arguments)
        self.description: str = library.nb_device_description(self._handle).decode()

    def wait(self) -> None:
        """Waits for calls whose output stays on a GPU."""
        library.nb_device_wait(self._open_handle())

    def __repr__(self) -> str:
        return f"<nibble.Device {self.description}>"


_named: dict[tuple[int, str], Device] = {}  # by process too, as a forked child lacks its parent's threads


def as_device(device: str | Device) -> Device:
    """A name stands for one device that the whole process shares."""
    if isinstance(device, Device):
        return device
    key = os.getpid(), str(device)
    if key not in _named:
        _named.setdefault(key, Device(device))  # another thread may have opened one meanwhile
    elif _named[key]._handle is None:
        _named[key] = Device(device)
    return _named[key]


def host_memory(array: NDArray[Any]) -> Any:
    return Memory(data=array.ctypes.data, bytes=array.nbytes)


class DeviceArray(Resource):
    """A contiguous array in a device's memory. It starts as zeros."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, device: str | Device) -> None:
        self.shape = tuple(whole(length, "a length") for length in shape)
        self.dtype = np.dtype(dtype)
        self.device = as_device(device)
        if self.dtype.kind not in "fiu":
            raise Error(f"a DeviceArray holds numbers, not {self.dtype}")
        owner, memory = self.device._open_handle(), Memory()
        library.nb_device_allocate(
            owner, whole(math.prod(self.shape) * self.dtype.itemsize, "the size"), memory
        )
        self._handle = Handle(memory, functools.partial(library.nb_device_deallocate, owner))

    def numpy(self) -> NDArray[Any]:
        """A copy on the host."""
        array = np.empty(self.shape, self.dtype)
        library.nb_device_copy(self.device._open_handle(), host_memory(array), self._open_handle())
        return array

    def __repr__(self) -> str:
        return f"<nibble.DeviceArray {self.shape} {self.dtype} on {self.device.description}>"


def to_device(array: ArrayLike | DeviceArray, device: str | Device) -> DeviceArray:
    """Copies an array to a device. A DeviceArray goes by way of the host."""
    source = array.numpy() if isinstance(array, DeviceArray) else np.asarray(array, order="C")
    copy = DeviceArray(source.shape, source.dtype, device)
    library.nb_device_copy(copy.device._open_handle(), copy._open_handle(), host_memory(source))
    return copy
