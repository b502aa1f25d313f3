"""Private: reads all the ordinary NumPy and PyTorch arrays of an argument in one native call.

See csrc/hosts/python/reader.c. This goes through ctypes because cffi would release the GIL.
"""

import ctypes
import functools
import sys
from typing import Any

import numpy as np

from ..kernels.devices import Device
from ..kernels.library import shared_library_path
from ..kernels.tables import BFLOAT16, DTYPE_NAMES, TENSOR, Tensors, address_of, numpy_dtype
from . import torch_api
from .torch_device import TorchDevice
from .torch_tensors import loaded_torch

_UNREAD = -1
_Counts = ctypes.c_int64 * 2


class _KnownObjects(ctypes.Structure):
    _fields_ = (
        ("object_header", ctypes.c_size_t),
        ("none", ctypes.c_void_p),
        ("ndarray_types", ctypes.c_void_p * 2),
        ("numpy_scalar_types", ctypes.c_void_p * (1 + len(DTYPE_NAMES))),
        ("torch", torch_api.TorchApi),
    )


@functools.cache
def _reader() -> Any:
    """The native library, or a string that says why there is none."""
    if sys.implementation.name != "cpython" or not np.__version__.startswith("2."):
        return "it knows the objects of CPython and NumPy 2 only"
    try:
        library = ctypes.PyDLL(shared_library_path("fusestep_reader"))
    except OSError as error:
        return str(error)
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    for function, result, more_arguments in (
        (library.fusestep_read_arrays, None, (pointer, pointer, count, pointer)),
        (library.fusestep_recheck_arrays, count, (pointer, pointer)),
        (library.fusestep_advance_versions, count, ()),
    ):
        function.restype, function.argtypes = result, (pointer, pointer, count, *more_arguments)
    return library


def why_unavailable() -> str | None:
    if isinstance(reader := _reader(), str):
        return reader
    if (torch := loaded_torch()) is not None and isinstance(api := torch_api.find(torch), str):
        return f"for this PyTorch only: {api}"
    return None


@functools.cache
def _known_objects(torch: Any, has_bfloat16: bool, device: Device | None) -> _KnownObjects:
    """Only arrays on `device` are known."""
    if device is not None:
        known = _KnownObjects(object.__basicsize__, id(None))
        if isinstance(device, TorchDevice) and not isinstance(
            api := torch_api.find(torch, device.kind, device.ordinal), str
        ):
            known.torch = api
        return known
    known = _KnownObjects(object.__basicsize__, id(None), (id(np.ndarray), id(np.memmap)))
    for code in DTYPE_NAMES:
        if code != BFLOAT16 or has_bfloat16:
            known.numpy_scalar_types[code] = id(numpy_dtype(code).type)
    if torch is not None and not isinstance(api := torch_api.find(torch), str):
        known.torch = api
    return known


def _call(function: Any, arrays: tuple[Any, ...], device: Device | None, *arguments: object) -> Any:
    known = _known_objects(loaded_torch(), "ml_dtypes" in sys.modules, device)
    return function(ctypes.addressof(known), id(arrays) + tuple.__basicsize__, len(arrays), *arguments)


def read(arrays: tuple[Any, ...], device: Device | None = None) -> tuple[Tensors, list[int], int]:
    """Returns the table, the rows still to be filled in, and the number of PyTorch tensors read."""
    count, reader = len(arrays), _reader()
    if isinstance(reader, str):
        return (
            Tensors(np.zeros(count, TENSOR), [], device),
            [row for row, array in enumerate(arrays) if array is not None],
            0,
        )
    # Room for five axes on average. Rows that do not fit are left unread.
    dims, counts = np.empty(10 * count + 128, np.int64), _Counts()
    tensors = Tensors(np.empty(count, TENSOR), [dims], device)
    _call(reader.fusestep_read_arrays, arrays, device, tensors.address, address_of(dims), len(dims), counts)
    unread, from_torch = counts
    return tensors, np.flatnonzero(tensors.rows["dtype"] == _UNREAD).tolist() if unread else [], from_torch


def recheck(arrays: tuple[Any, ...], tensors: Tensors) -> list[int] | None:
    """None if any of `arrays` is not as `tensors` describes it, or else the rows left to check."""
    if len(arrays) != len(tensors):
        return None
    if isinstance(reader := _reader(), str):
        return list(range(len(arrays)))
    unread = (ctypes.c_int64 * len(arrays))()
    count = _call(reader.fusestep_recheck_arrays, arrays, tensors.device, tensors.address, unread)
    return None if count < 0 else unread[:count]


def advance_versions(arrays: tuple[Any, ...]) -> int:
    """Returns the number of PyTorch tensors that it dealt with."""
    reader = _reader()
    return 0 if isinstance(reader, str) else int(_call(reader.fusestep_advance_versions, arrays, None))
