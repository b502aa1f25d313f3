"""Private: gathers from and writes to a dense NumPy array. Every argument has been checked."""

import math
from typing import Any

import numpy as np

from .._engine.engine import Engine
from ..kernels.tables import Array
from .values import DType, column, is_float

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


@np.errstate(all="ignore")
def assign(array: Array, value: Array, op: str) -> None:
    if op == "update":
        np.copyto(array, value)
    else:
        _UFUNCS[op](array, value, out=array)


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


def scatter(array: Array, coordinates: Array, updates: Array, op: Any, backend: str | None) -> None:
    rows, indices = _as_rows(array, coordinates)
    if is_float(array.dtype):
        Engine(backend).scatter(column("variable", rows), indices, column("updates", updates), op)
    else:
        _scatter_with_numpy(rows, indices, updates, op)
