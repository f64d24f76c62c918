"""The INT4 tables of .tflite and .litertlm files. Graphs are not run."""

from __future__ import annotations

import ctypes
import dataclasses
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import kernels
from ._arrays import TYPES, Array, Operand
from ._native import Error, Handle, Int4Table, Resource, library
from .device import Device, DeviceArray, to_device

__all__ = ["File", "Table"]


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """`data` is uint8 [rows, (width + 1) // 2]. `scales` is [1], or [rows, blocks] along each row."""

    data: Array
    scales: Array
    width: int
    offset_binary: bool

    @property
    def rows(self) -> int:
        return self.data.shape[0]

    def gather(
        self,
        ids: Operand,
        columns: tuple[int, int] | None = None,
        device: str | Device | None = None,
        *,
        dtype: DTypeLike = np.float16,
        out: Array | None = None,
    ) -> Any:
        """As `kernels.int4_gather`. The default device is the one that the table is on."""
        if device is None:
            device = self.data.device if isinstance(self.data, DeviceArray) else "cpu"
        return kernels.int4_gather(
            self.data, ids, self.width, columns, self.scales, self.offset_binary, device, dtype=dtype, out=out
        )

    def to_device(self, device: str | Device) -> Table:
        """A copy that stays on a device. A GPU would otherwise copy the table on every call."""
        data, scales = to_device(self.data, device), to_device(self.scales, device)
        return dataclasses.replace(self, data=data, scales=scales)


class _Mapped:
    """The base of read-only views into a file. It keeps the file mapped."""

    def __init__(self, file: Handle, memory: Any) -> None:
        self.file = file
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (memory.bytes,),
            "data": (memory.data, True),
        }


class File(Resource):
    """A mapped file. `names` lists its tables, and `file[name]` gives one, which may outlive the File."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        encoded = os.fsencode(path)
        if b"\0" in encoded:
            raise Error("the path holds a NUL character")
        handle = self._handle = Handle.create(library.nb_litert_open, library.nb_litert_close, encoded)
        names = (library.nb_litert_table_name(handle, index) for index in itertools.count())
        self._names = {name.decode(errors="surrogateescape"): name for name in iter(names.__next__, None)}
        self.names: tuple[str, ...] = tuple(self._names)

    def __getitem__(self, name: str) -> Table:
        """Raises Error, with the reason, for a table that the gather would read wrongly."""
        handle, pointer = self._open_handle(), ctypes.POINTER(Int4Table)()
        if name not in self._names:
            raise Error(f"there is no INT4 table named {name!r}")
        library.nb_litert_get_table(handle, self._names[name], pointer)
        table = pointer.contents
        data: NDArray[np.uint8] = np.asarray(_Mapped(handle, table.data)).reshape(table.rows, -1)
        scale_type = np.float16 if table.scale_type == TYPES["f16"].number else np.float32
        scales = np.asarray(_Mapped(handle, table.scales)).view(scale_type)
        shape = (table.rows, -1) if table.scale_block else (1,)
        return Table(data, scales.reshape(shape), table.width, table.offset_binary)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)
