"""Private: reads all the ordinary NumPy and PyTorch arrays of an argument in one native call.

See csrc/reader/reader.c. This goes through ctypes because cffi would release the GIL.
"""

import ctypes
import functools
import sys
from typing import Any

import numpy as np

from ..kernels.library import ffi, shared_library_path
from ..kernels.tables import BFLOAT16, DTYPE_NAMES, TENSOR, Array, Tensors, numpy_dtype
from . import torch_api
from .torch_tensors import loaded_torch

_UNREAD = -1
_Counts = ctypes.c_int64 * 3


class _KnownObjects(ctypes.Structure):
    _fields_ = (
        ("object_header", ctypes.c_size_t),
        ("none", ctypes.c_void_p),
        ("ndarray_type", ctypes.c_void_p),
        ("numpy_dtypes", ctypes.c_void_p * (1 + len(DTYPE_NAMES))),
        ("torch", torch_api.TorchApi),
    )


@functools.cache
def _reader() -> Any:
    """The native function, or a string that says why there is none."""
    if sys.implementation.name != "cpython" or not np.__version__.startswith("2."):
        return "it knows the objects of CPython and NumPy 2 only"
    try:
        function = ctypes.PyDLL(shared_library_path("fusestep_reader")).fusestep_read_arrays
    except OSError as error:
        return str(error)
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    function.argtypes = (pointer, pointer, count, pointer, pointer, count, pointer)
    function.restype = None
    return function


def why_unavailable() -> str | None:
    if isinstance(reader := _reader(), str):
        return reader
    if (torch := loaded_torch()) is not None and isinstance(api := torch_api.find(torch), str):
        return f"for this PyTorch only: {api}"
    return None


@functools.cache
def _known_objects(torch: Any, has_bfloat16: bool) -> _KnownObjects:
    known = _KnownObjects(object.__basicsize__, id(None), id(np.ndarray))
    for code in DTYPE_NAMES:
        if code != BFLOAT16 or has_bfloat16:
            known.numpy_dtypes[code] = id(numpy_dtype(code))
    if torch is not None and not isinstance(api := torch_api.find(torch), str):
        known.torch = api
    return known


def _address(array: Array) -> int:
    return int(ffi.cast("uintptr_t", ffi.from_buffer(array)))


def read(arrays: tuple[Any, ...]) -> tuple[Tensors, list[int], int]:
    """Returns the table, the rows still to be filled in, and the number of PyTorch tensors read."""
    count, reader = len(arrays), _reader()
    if isinstance(reader, str):
        return (
            Tensors(np.zeros(count, TENSOR), [], [arrays]),
            [row for row, array in enumerate(arrays) if array is not None],
            0,
        )
    # Room for five axes on average. Rows that do not fit are left unread.
    rows, dims, counts = np.empty(count, TENSOR), np.empty(10 * count + 128, np.int64), _Counts()
    known = ctypes.byref(_known_objects(loaded_torch(), "ml_dtypes" in sys.modules))
    reader(known, id(arrays) + tuple.__basicsize__, count, _address(rows), _address(dims), len(dims), counts)
    dims_used, unread, from_torch = counts
    unread_rows = np.flatnonzero(rows["dtype"] == _UNREAD).tolist() if unread else []
    return Tensors(rows, [dims[:dims_used]], [arrays]), unread_rows, from_torch
