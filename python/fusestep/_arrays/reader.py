"""Private: loads the native reader, csrc/hosts/python, which describes ordinary NumPy and PyTorch arrays.

It has four functions. They are Python built-ins, so they keep the GIL and cost tens of nanoseconds to call.

`visit(columns, values, writes, left_over)` compares each `Column` with its value, which is a list, a tuple,
or for a column of one array that array. With `writes`, it rewrites the descriptors that differ. It returns
CHANGED or UNCHANGED, having set each column's `arrays`, `dtypes` and `from_torch`. At the first row that it
cannot settle it returns GAVE_UP, unless `left_over` is a list. Every value is then a tuple of entries, such
rows are appended to the list, and their column's attributes are not set.

`same(now, before)` says whether two settings are equal, and made only of tuples and of Python's immutable
scalars. `now` may have lists in place of tuples.

`pick(dicts, keys)` returns, for each tuple in `keys`, a tuple with each dict's value under its key, or None.

`identical(iterable, before)` says whether an iterable yields the very objects of the tuple `before`.
"""

import ctypes
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from ..kernels.library import constant, damaged_install, ffi, shared_library_path
from ..kernels.tables import BFLOAT16, DTYPE_NAMES, numpy_dtype
from . import torch_api
from .torch_tensors import loaded_torch

GAVE_UP, CHANGED, UNCHANGED = map(constant, ("FS_GAVE_UP", "FS_CHANGED", "FS_UNCHANGED"))
ROOM_FOR_AXES = constant("FS_ROOM_FOR_AXES")

_NAMES = {f"{name}_name": sys.intern(name) for name in ("memory", "arrays", "dtypes", "from_torch")}
_TYPES = {f"{kind.__name__}_type": kind for kind in (list, tuple, dict, bool, float, int, str)}


def _pointer(value: object) -> Any:
    return ffi.cast("void *", id(value))


known = ffi.new(
    "fs_known_objects *",
    {"object_header": object.__basicsize__}
    | {field: _pointer(value) for field, value in {"none": None, **_NAMES, **_TYPES}.items()},
)
# For each library whose arrays the reader has been told of, the reason why it cannot read them, or None.
_met: dict[str, str | None] = {}


def _meet_numpy() -> str | None:
    if not np.__version__.startswith("2."):
        return "it knows the arrays of NumPy 2 only"
    for code in DTYPE_NAMES.keys() - {BFLOAT16}:
        known.numpy_scalar_types[code] = _pointer(numpy_dtype(code).type)
    known.ndarray_types = [_pointer(np.ndarray), _pointer(np.memmap)]
    return None


def meet_new_libraries() -> None:
    """Tells the reader of the types that have been imported since the last call."""
    if "numpy" not in _met:
        _met["numpy"] = _meet_numpy()
    if "ml_dtypes" not in _met and hasattr(sys.modules.get("ml_dtypes"), "bfloat16"):
        known.numpy_scalar_types[BFLOAT16], _met["ml_dtypes"] = _pointer(numpy_dtype(BFLOAT16).type), None
    if "torch" not in _met and (torch := loaded_torch()) is not None:
        if (problem := torch_api.fill_in(known.torch, torch)) is None:
            known.tensor_types = [_pointer(torch.Tensor), _pointer(torch.nn.Parameter)]
        _met["torch"] = problem and f"for this PyTorch only: {problem}"


def why_unavailable() -> str | None:
    meet_new_libraries()
    return next(filter(None, _met.values()), None)


def _function(number: int) -> Callable[..., Any]:
    """A damaged install must still import, so that `info()` can say what is wrong."""
    try:
        make = ctypes.PyDLL(shared_library_path("fusestep_reader")).fusestep_reader_function
    except OSError as error:
        _met["reader"] = problem = damaged_install(error)

        def refuse(*_: object) -> NoReturn:
            raise RuntimeError(problem)

        return refuse
    make.restype, make.argtypes = ctypes.py_object, (ctypes.c_int, ctypes.py_object)
    function: Callable[..., Any] = make(number, int(ffi.cast("uintptr_t", known)))
    return function


visit: Callable[[tuple[Any, ...], tuple[Any, ...], bool, list[int] | None], int] = _function(0)
same: Callable[[object, object], bool] = _function(1)
pick: Callable[[list[Any], tuple[tuple[str | None, ...], ...]], tuple[tuple[Any, ...], ...]] = _function(2)
identical: Callable[[Iterable[Any], tuple[Any, ...]], bool] = _function(3)
