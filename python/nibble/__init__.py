"""Runs 4-bit language models, and gives their kernels on numpy arrays."""

from . import kernels, litert
from ._native import ContextError, Error, library
from ._tables import Note
from .device import Device, DeviceArray, to_device
from .files import Quantized, quantize
from .files import inspect as inspect  # not in __all__, where it would hide the standard module
from .hub import CachedModel, download, remove
from .hub import list as list  # not in __all__, where it would hide the built-in from `import *`
from .model import Model, Score
from .planning import Plan, PlanPart, plan

__version__: str = library.nb_version().decode()
__all__ = [
    "CachedModel",
    "ContextError",
    "Device",
    "DeviceArray",
    "Error",
    "Model",
    "Note",
    "Plan",
    "PlanPart",
    "Quantized",
    "Score",
    "download",
    "kernels",
    "litert",
    "plan",
    "quantize",
    "remove",
    "to_device",
]
