"""Private: gathers from and writes to a dense NumPy array. Every argument has been checked."""

import math
from typing import Any

import numpy as np

from .._engine.engine import Engine
from ..kernels.tables import Array
from .replicas import Write
from .values import DType, column, has_wrapped, is_float, overflow

_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
}


def _as_rows(array: Array, coordinates: Array) -> tuple[Array, Array]:
    """A view with the indexed axes merged into one, and the positions along it."""
    depth = coordinates.shape[1]
    if depth == 1:
        return array, coordinates[:, 0]
    leading = array.shape[:depth]
    steps = np.array([math.prod(leading[axis + 1 :]) for axis in range(depth)], np.int64)
    return array.reshape(math.prod(leading), *array.shape[depth:]), coordinates @ steps


def gather(array: Array, coordinates: Array, dtype: DType, backend: str | None) -> Array:
    rows, indices = _as_rows(array, coordinates)
    if not is_float(dtype):
        return rows[indices]
    gathered = np.empty((len(indices), *rows.shape[1:]), dtype)
    Engine(backend).gather(column("variable", rows), indices, column("rows", gathered))
    return gathered


def _divide_toward_zero(rows: Array, indices: Array, divisors: Array) -> None:
    # Unsigned, so that the most negative integer has a magnitude too.
    unsigned = f"u{rows.itemsize}"
    magnitudes = np.abs(rows).astype(unsigned)
    np.floor_divide.at(magnitudes, indices, np.abs(divisors).astype(unsigned))
    rows[...] = np.sign(rows) * magnitudes.astype(rows.dtype)
    np.multiply.at(rows, indices, np.sign(divisors))


@np.errstate(all="ignore")
def _scatter_with_numpy(rows: Array, indices: Array, updates: Array, op: str) -> None:
    """Works on a copy of the rows concerned, so that one assignment writes them all."""
    distinct, from_the_end = np.unique(indices[::-1], return_index=True)
    if op == "update":
        rows[distinct] = updates[::-1][from_the_end]
        return
    changed, positions = rows[distinct], np.searchsorted(distinct, indices)
    if op == "div" and rows.dtype.kind in "iu":
        _divide_toward_zero(changed, positions, updates)
    else:
        _UFUNCS[op].at(changed, positions, updates)
    rows[distinct] = changed


def apply(array: Array, write: Write, backend: str | None) -> None:
    """Writes in place, where integers may wrap around."""
    op: Any = write.op
    if write.coordinates is not None:
        rows, indices = _as_rows(array, write.coordinates)
        if is_float(array.dtype):
            Engine(backend).scatter(column("variable", rows), indices, column("updates", write.updates), op)
        else:
            _scatter_with_numpy(rows, indices, write.updates, op)
    elif op == "update":
        np.copyto(array, write.updates)
    else:
        with np.errstate(all="ignore"):
            _UFUNCS[op](array, write.updates, out=array)


def may_wrap(dtype: DType, op: str) -> bool:
    return dtype.kind in "iu" and op in ("add", "sub", "mul", "div")


def write(label: str, array: Array, write: Write, backend: str | None) -> None:
    if not may_wrap(array.dtype, write.op):
        return apply(array, write, backend)
    # Computes on a copy of the part concerned, and again in floats, to see whether a result wraps around.
    part: Any = ...
    if write.coordinates is not None:
        array, indices = _as_rows(array, write.coordinates)
        part, positions = np.unique(indices, return_inverse=True)
        write = write._replace(coordinates=positions[:, None])
    result, estimate = array[part].copy(), array[part].astype(np.float64)
    apply(result, write, None)
    apply(estimate, write._replace(updates=write.updates.astype(np.float64)), None)
    if has_wrapped(result, estimate).any():
        raise overflow(f"the new value of {label}", array.dtype)
    array[part] = result
