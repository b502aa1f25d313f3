"""Private: turns what a user passes into arrays. All become NumPy's, except those that JAX is tracing."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import _arrays
from .._arrays import torch_tensors
from .._arrays.numpy_arrays import is_masked
from .._arrays.structure import Structure, refuse_used_up
from .._engine.indices import as_integers
from .._optim import functions as _functions
from ..kernels import tables
from ..kernels.tables import BFLOAT16, DTYPE_CODES, numpy_dtype
from . import replicas

DType = np.dtype[Any]
Shape = tuple[int, ...]

# Below this many bytes, NumPy has finished a copy before the engine has read its arguments.
_WORTH_THREADS = 256 * 1024


def is_traced(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.core.Tracer)


def is_from_jax(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def namespace(value: Any) -> Any:
    """The module whose functions suit `value`."""
    return value.__array_namespace__() if is_traced(value) else np


def is_float(dtype: DType) -> bool:
    """Whether `dtype` is one of the four formats that the kernels know."""
    return dtype.char in "fde" or dtype.type.__name__ == "bfloat16"


def is_supported(dtype: DType) -> bool:
    return is_float(dtype) or dtype.kind in "biu" or dtype.char in "FD"


def is_rounding(stored: DType, read: DType) -> bool:
    """Whether reading floats of the dtype `stored` as `read` may change them."""
    return read != stored and read.itemsize <= stored.itemsize


def full_precision(dtype: DType) -> DType:
    """What sums and moments of this float dtype are kept in."""
    return numpy_dtype(tables.full_precision(DTYPE_CODES[dtype.name]))


def as_dtype(dtype: Any) -> DType:
    try:
        return numpy_dtype(_arrays.float_dtype_code(dtype))
    except TypeError:
        named: DType = np.dtype(dtype)
        return named.newbyteorder("=")


def _from_torch(label: str, tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided:
        raise TypeError(f"{label} is a sparse PyTorch tensor; pass its rows as fusestep.IndexedSlices")
    tensor = tensor.detach().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(numpy_dtype(BFLOAT16))
    return tensor.numpy()


def as_array(label: str, value: Any) -> Any:
    """Numbers in their own dtype, copied only if need be."""
    if is_traced(value):
        return value
    if is_masked(value):
        raise TypeError(f"{label} is a masked array, whose mask would be ignored; pass its .filled()")
    array = np.asarray(_from_torch(label, value) if torch_tensors.is_tensor(value) else value)
    if not is_supported(array.dtype):
        found = f"dtype {array.dtype}" if hasattr(value, "dtype") else type(value).__name__
        raise TypeError(f"{label} must hold floats, integers, booleans or complex numbers, not {found}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def on_host(label: str, array: Any) -> Any:
    if is_traced(array):
        raise TypeError(
            f"{label} is being traced by JAX, but is needed as a NumPy array; to work on traced values, make "
            "the variables in the scope of a fusestep.distribute strategy, and use its run()"
        )
    return array


def is_python(value: object) -> bool:
    """Whether `value` is a Python number or a nest of them, which has no dtype of its own."""
    while isinstance(value, list | tuple | range) and value:
        value = value[0]
    return not hasattr(value, "dtype")


def default_dtype(value: object, array: Any) -> DType:
    """TensorFlow's choice for `value`, of which `array` is NumPy's reading."""
    dtype: DType = array.dtype
    if is_python(value) and dtype == np.float64:
        return np.dtype(np.float32)
    if is_python(value) and dtype == np.int64 and fits(array, np.dtype(np.int32)):
        return np.dtype(np.int32)
    return dtype


def fits(integers: Any, dtype: DType) -> bool:
    limits = np.iinfo(dtype)
    return not integers.size or limits.min <= int(integers.min()) <= int(integers.max()) <= limits.max


def copy_as(array: Any, dtype: DType, backend: str | None) -> Any:
    """A new array in C order. Floats are rounded once, to nearest even."""
    is_small_copy = array.dtype == dtype and array.nbytes < _WORTH_THREADS
    if is_float(array.dtype) and is_float(dtype) and not is_small_copy:
        return _functions.cast(array, dtype, out=np.empty(array.shape, dtype), backend=backend)
    with np.errstate(over="ignore"):
        return array.astype(dtype, order="C")


def _generality(dtype: DType) -> int:
    return {"b": 0, "i": 1, "u": 1, "c": 3}.get(dtype.kind, 2)


def _check_range(label: str, integers: Any, dtype: DType) -> None:
    if not integers.size or np.can_cast(integers.dtype, dtype):
        return
    error = ValueError(f"{label} is out of range for {dtype}")
    if not is_traced(integers):
        if not fits(integers, dtype):
            raise error
    elif (replica := replicas.replica()) is not None:
        stored = integers.astype(dtype)
        replica.flag((stored.astype(integers.dtype) != integers) | ((stored < 0) != (integers < 0)), error)


def convert(label: str, array: Any, dtype: DType, backend: str | None) -> Any:
    """`array` in `dtype`. Its values may be rounded, but are never truncated or wrapped around."""
    if array.dtype == dtype:
        return array
    if array.size and _generality(array.dtype) > _generality(dtype):
        raise TypeError(f"{label} is {array.dtype}, which cannot be stored as {dtype} without loss")
    if dtype.kind in "iu":
        _check_range(label, array, dtype)
    return array.astype(dtype) if is_traced(array) else copy_as(array, dtype, backend)


def has_wrapped(integers: Any, estimate: Any) -> Any:
    """Whether each integer result wrapped around, given the same computation's result in floats.

    Wrapping moves a result by a multiple of 2**bits, which is far more than the estimate's rounding error.
    """
    return abs(estimate - integers.astype(estimate.dtype)) > 2.0 ** (8 * integers.dtype.itemsize - 1)


def overflow(what: str, dtype: DType) -> ValueError:
    wider = "int64 (on replicas, with jax_enable_x64)" if dtype.itemsize < 8 else "floats"
    return ValueError(f"{what} is out of range for {dtype}, and would wrap around; use {wider}")


def as_list(label: str, entries: Iterable[Any]) -> list[Any]:
    refuse_used_up(label, entries, listed := list(entries))
    return listed


def as_gradient(label: str, value: Any) -> Any:
    """A float array. Python numbers keep all their digits, for the kernel to round."""
    array = as_array(label, value)
    if is_python(value) and array.dtype.kind in "iu":
        return array.astype(np.float64)
    if not is_float(array.dtype):
        raise TypeError(f"{label} must be float32, float64, float16 or bfloat16, not {array.dtype}")
    return array


def as_indices(value: Any) -> Any:
    if not is_traced(value):
        return as_integers("indices", value, any_empty=True)
    if value.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {value.dtype}")
    return value


def column(name: str, array: Any) -> _arrays.Column:
    return _arrays.read_entries(name, Structure(name, 1, single=True), (array,))
