"""Private: how the reference reads a table's tensors as float64, and rounds what it stores in them."""

import numpy as np

from .. import reference
from ..tables import Array, Measures, Tensors
from . import compact as reference_compact


def optional(column: Tensors | None, row: int) -> Array | None:
    return None if column is None else column.view(row)


def required(column: Tensors | None, row: int) -> Array:
    array = optional(column, row)
    assert array is not None, "the table was checked"
    return array


def arrays(column: Tensors) -> list[Array]:
    return [required(column, row) for row in range(len(column))]


def load(x: Array, master: Array | None = None, scales: Array | None = None) -> Array:
    if scales is not None:
        return reference_compact.decode(x, scales)
    if master is not None and master.dtype == np.int8:
        return reference_compact.join_short_master(x, master)
    return reference.join_master(x, master)


def store(
    target: Array,
    value: Array,
    noise: Array | None = None,
    master: Array | None = None,
    scales: Array | None = None,
) -> None:
    """Without `noise`, the value is rounded to nearest."""
    words = reference_compact.NO_NOISE if noise is None else noise
    if scales is not None:
        target[...], scales[...] = reference_compact.encode(value, words, target.dtype)
    elif master is not None and master.dtype == np.int8:
        target[...], master[...] = reference_compact.split_short_master(value, words, target.dtype)
    elif master is not None:
        target[...], master[...] = reference.split_master(value, target.dtype)
    elif noise is not None and target.dtype.name == "bfloat16":
        target[...] = reference_compact.to_bfloat16(value, noise, target.dtype)
    else:
        target[...] = reference.round_to(value, target.dtype)


def measure(measures: Measures, row: int, x: Array) -> None:
    measures.sum_squares[row], measures.largest[row] = reference.sum_squares(x), reference.largest(x)
