"""Runs 4-bit language models, and gives their kernels on numpy arrays."""

from . import kernels, litert
from ._native import ContextError, Error, library
from ._tables import Note
from .device import Device, DeviceArray, to_device
from .model import Model, Score

__version__: str = library.nb_version().decode()
__all__ = [
    "ContextError",
    "Device",
    "DeviceArray",
    "Error",
    "Model",
    "Note",
    "Score",
    "kernels",
    "litert",
    "to_device",
]
