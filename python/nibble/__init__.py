"""Runs 4-bit language models, and gives their kernels on numpy arrays."""

from . import kernels, litert
from ._native import CancelledError, ContextError, Error, library
from ._spans import Span
from ._tables import Note
from .device import Device, DeviceArray, to_device
from .files import Quantized, quantize
from .files import inspect as inspect  # not in __all__, where it would hide the standard module
from .hub import CachedModel, download, remove
from .hub import list as list  # not in __all__, where it would hide the built-in from `import *`
from .model import Model, Score
from .planning import Plan, PlanPart, plan
from .replies import CallPiece, Piece, Reply, ToolCall

__version__: str = library.nb_version().decode()
__all__ = [
    "CachedModel",
    "CallPiece",
    "CancelledError",
    "ContextError",
    "Device",
    "DeviceArray",
    "Error",
    "Model",
    "Note",
    "Piece",
    "Plan",
    "PlanPart",
    "Quantized",
    "Reply",
    "Score",
    "Span",
    "ToolCall",
    "download",
    "kernels",
    "litert",
    "plan",
    "quantize",
    "remove",
    "to_device",
]
