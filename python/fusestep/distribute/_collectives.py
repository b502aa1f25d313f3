"""Private: how replicas combine their values. All of this is traced, on one replica's arrays."""

import enum
import math
from typing import Any

import jax
import jax.numpy as jnp

from .._variables import replicas, values
from .._variables.enums import VariableAggregation
from .._variables.slices import IndexedSlices, one_row_each

AXIS = "replica"


class ReduceOp(enum.StrEnum):
    """How `reduce` and `all_reduce` combine the replicas' values. Each member equals its lower-case name."""

    __module__ = "fusestep.distribute"  # what pickles name, so that this file may move
    SUM = enum.auto()
    MEAN = enum.auto()


def reduction(op: object) -> VariableAggregation:
    if not isinstance(op, str) or op.lower() not in ("sum", "mean"):
        raise ValueError(f'the reduction must be a ReduceOp, "sum" or "mean", not {op!r}')
    return VariableAggregation(op.lower())


def wide_sum(array: jax.Array) -> jax.Array:
    """The sum over replicas. 16-bit floats are summed in float32, and stay so."""
    if values.is_float(array.dtype):
        array = array.astype(values.full_precision(array.dtype))
    total: jax.Array = jax.lax.psum(array, AXIS)
    return total


def _integer_sum(array: jax.Array) -> jax.Array:
    total: jax.Array = jax.lax.psum(array, AXIS)
    wrapped = values.has_wrapped(total, wide_sum(array.astype(jnp.float32)))
    replicas.require_replica("a sum").flag(wrapped, values.overflow("a sum over replicas", array.dtype))
    return total


def combine(aggregation: VariableAggregation, array: jax.Array, axes: tuple[int, ...] = ()) -> jax.Array:
    """The aggregate over the replicas and over `axes`, which every replica gets."""
    if aggregation == VariableAggregation.ONLY_FIRST_REPLICA:
        # A sum with zeros would move less, but lose -0.0 and subnormal numbers.
        first: jax.Array = jax.lax.all_gather(array, AXIS)[0]
        return first
    if aggregation == VariableAggregation.SUM and array.dtype.kind in "iu":
        return _integer_sum(array)
    if aggregation == VariableAggregation.MEAN and array.dtype.kind in "iu":
        array = array.astype(float)  # since their sum could wrap around
    wide = array.astype(values.full_precision(array.dtype)) if values.is_float(array.dtype) else array
    total = wide_sum(wide.sum(axes) if axes else wide)
    if aggregation == VariableAggregation.MEAN:
        total = total / float(jax.lax.axis_size(AXIS) * math.prod(array.shape[axis] for axis in axes))
    return total.astype(array.dtype) if values.is_float(array.dtype) else total


def differs_from_neighbour(share: jax.Array) -> jax.Array:
    """Whether any bit differs from the next replica's. If none does on any replica, all copies are alike."""
    count = jax.lax.axis_size(AXIS)
    bits = share if share.dtype.kind in "biu" else share.view(f"u{min(share.dtype.itemsize, 4)}")
    different: jax.Array = bits != jax.lax.ppermute(
        bits, AXIS, [(at, (at + 1) % count) for at in range(count)]
    )
    return different.any()


def combine_entries(aggregation: VariableAggregation, indices: Any, updates: Any) -> tuple[Any, Any]:
    """Sparse entries are not merged: they follow each other in replica order."""
    if aggregation == VariableAggregation.ONLY_FIRST_REPLICA:
        return combine(aggregation, indices), combine(aggregation, updates)
    if aggregation == VariableAggregation.MEAN:
        updates = updates / jax.lax.axis_size(AXIS)
    return jax.lax.all_gather(indices, AXIS, tiled=True), jax.lax.all_gather(updates, AXIS, tiled=True)


def is_slices(value: object) -> bool:
    return isinstance(value, IndexedSlices)


def all_reduce(aggregation: VariableAggregation, tree: Any) -> Any:
    """Combines a pytree of arrays and IndexedSlices."""

    def reduced(leaf: Any) -> Any:
        if not is_slices(leaf):
            return combine(aggregation, jnp.asarray(leaf))
        indices, rows = jnp.asarray(leaf.indices), jnp.asarray(leaf.values)
        indices, rows = combine_entries(aggregation, indices.reshape(-1), one_row_each(rows, indices))
        return IndexedSlices(rows, indices, leaf.dense_shape)

    return jax.tree.map(reduced, tree, is_leaf=is_slices)
