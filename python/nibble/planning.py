"""How a model is opened, and where its parts then go."""

from __future__ import annotations

import ctypes
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from . import _native as native
from ._native import Error, c_path, c_string, library
from .hub import download


@dataclass(frozen=True)
class PlanPart:
    """What one device holds. `free_bytes` is None if that is not known."""

    device: str
    free_bytes: int | None
    weight_bytes: int
    cache_bytes: int
    state_bytes: int
    work_bytes: int
    decode_bytes: int


@dataclass(frozen=True)
class Plan:
    """Where a model and one session go. Only `nibble.plan` estimates `decode_rate`, in tokens/s."""

    summary: str
    gpu: PlanPart | None
    host: PlanPart | None
    layers: int
    host_embedding: bool
    host_layers: int
    host_feed_forwards: int
    stream_tokens: int
    context: int
    batch: int
    cache_type: str
    decode_rate: float | None


def _from_c_part(part: Any) -> PlanPart | None:
    if not part.device:
        return None
    return PlanPart(
        part.device.decode(errors="replace"),
        None if part.free_bytes == 2**64 - 1 else part.free_bytes,
        part.weight_bytes,
        part.cache_bytes,
        part.state_bytes,
        part.work_bytes,
        part.decode_bytes,
    )


def from_c_plan(made: Any) -> Plan:
    return Plan(
        made.summary.decode(errors="replace"),
        _from_c_part(made.gpu),
        _from_c_part(made.host),
        made.layers,
        made.host_embedding,
        made.host_layers,
        made.host_feed_forwards,
        made.stream_tokens,
        made.session.context,
        made.session.batch,
        made.session.cache_type.decode(),
        made.decode_rate or None,
    )


def _in_bytes(gigabytes: float | None, name: str) -> int:
    if not 0 <= native.real(gigabytes or 0, name) < 2**32:
        raise Error(f"{name} is {gigabytes}; give a number of GB that is not negative")
    return math.ceil((gigabytes or 0) * 1e9)


def _c_gpu_layers(gpu_layers: int | None, gpu_memory: float | None) -> int:
    if gpu_layers == 0 or gpu_memory == 0:
        return native.NO_GPU_LAYERS
    return 0 if gpu_layers in (None, -1) else min(native.whole(gpu_layers, "gpu_layers"), 2**31 - 1)


def c_model_options(
    device: str = "auto",
    threads: int = 0,
    type: str = "auto",
    *,
    context: int = 0,
    batch: int = 0,
    pooling: str | None = None,
    lora: str | os.PathLike[str] | None = None,
    snapshot_memory: float = 0,
    cache_type: str = "f16",
    gpu_memory: float | None = None,
    host_memory: float | None = None,
    gpu_layers: int | None = None,
    n_cpu_moe: int = 0,
) -> Any:
    """The plan is for a table's session, which is the largest that `Model` makes."""
    session = native.SessionOptions(
        context=context,
        batch=batch,
        snapshot_bytes=_in_bytes(snapshot_memory, "snapshot_memory"),
        cache_type=c_string(cache_type, "cache_type"),
    )
    return native.ModelOptions(
        device=c_string(device, "device"),
        threads=threads,
        type=c_string(type, "type"),
        pooling=None if pooling is None else c_string(pooling, "pooling"),
        session=ctypes.pointer(session),
        use=native.USE_TABLE,
        gpu_bytes=_in_bytes(gpu_memory, "gpu_memory"),
        host_bytes=_in_bytes(host_memory, "host_memory"),
        gpu_layers=_c_gpu_layers(gpu_layers, gpu_memory),
        cpu_moe_layers=native.whole(n_cpu_moe, "n_cpu_moe", ctypes.c_uint32),
        lora=None if lora is None else c_path(download(lora, purpose="lora")),
    )


class _Planned(Exception):
    """Ends a download whose headers were enough."""


def plan(path: str | os.PathLike[str], *arguments: Any, **settings: Any) -> Plan:
    """The plan that `Model` would now make for the same arguments. Nothing is loaded or quantized, and of a
    hub name's weights only the headers are fetched."""
    options, made = c_model_options(*arguments, **settings), native.Plan()

    def from_headers(preview: str) -> None:
        try:
            library.nb_plan_model(c_path(preview), options, made)
        except Error as error:
            if error._status == native.ERROR_FORMAT:  # as when GPTQ's orders read as zeros
                return
            raise
        raise _Planned

    with suppress(_Planned):
        library.nb_plan_model(c_path(download(path, on_preview=from_headers)), options, made)
    return from_c_plan(made)
