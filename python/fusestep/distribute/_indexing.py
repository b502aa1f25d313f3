"""Private: reads and writes of one copy in jax.numpy, and the tests for indices that XLA would let pass."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._variables import values
from .._variables.values import Shape

# The index of a row that only pads IndexedSlices to another replica's length. Being in the indices, the mask
# survives whatever is done to the values. It is a number that no overflow or off-by-one error arrives at.
PADDING = -2_000_000_011


_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "update": lambda old, update: update,
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jax.lax.div,  # which truncates integers toward zero
    # So that a stored NaN stays, and a NaN update is ignored.
    "min": lambda old, update: jnp.where(update < old, update, old),
    "max": lambda old, update: jnp.where(update > old, update, old),
}


def is_real(coordinates: Any, rank: int = 1) -> jax.Array:
    """Whether each entry is more than padding, with `rank` axes so as to broadcast over its values."""
    return jnp.expand_dims((jnp.asarray(coordinates, int) != PADDING).all(1), range(1, rank))


def is_out_of_range(coordinates: Any, shape: Shape) -> jax.Array:
    coordinates = jnp.asarray(coordinates, int)
    wrong = (coordinates < 0) | (coordinates >= np.array(shape[: coordinates.shape[1]], np.int64))
    return jnp.logical_and(wrong, is_real(coordinates, 2))


@functools.partial(jax.jit, static_argnums=0, inline=True)
def written(op: str, copy: jax.Array, updates: jax.Array, coordinates: jax.Array | None) -> jax.Array:
    """The copy, which has a leading axis of 1, after a `Write`."""
    if coordinates is None:
        assigned: jax.Array = _OPS[op](copy, updates[None])
        return assigned
    if not updates.size or not copy.size:
        return copy
    depth = coordinates.shape[1]

    def write_entry(copy: jax.Array, entry: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        at, update, counts = entry
        start = [0, *at, *[0] * update.ndim]
        old = jax.lax.dynamic_slice(copy, start, (1,) * (1 + depth) + update.shape)
        new = jnp.where(counts, _OPS[op](old, update.reshape(old.shape)), old)
        return jax.lax.dynamic_update_slice(copy, new, start), None

    # XLA's own scatter takes duplicates in any order, which may differ from one replica to the next.
    copy, _ = jax.lax.scan(write_entry, copy, (coordinates.astype(int), updates, is_real(coordinates)))
    return copy


def wraps(op: str, copy: jax.Array, updates: jax.Array, coordinates: jax.Array | None) -> jax.Array:
    """Which elements of an integer copy a `Write` would make wrap around."""
    estimate = written(op, copy.astype(jnp.float32), updates.astype(jnp.float32), coordinates)
    wrapped: jax.Array = values.has_wrapped(written(op, copy, updates, coordinates), estimate)
    return wrapped


def gathered(copy: jax.Array, coordinates: Any) -> jax.Array:
    """The parts of a copy at `coordinates`. Padding reads as zeros."""
    count, depth = coordinates.shape
    if not depth:
        return jnp.broadcast_to(copy, (count, *copy.shape))
    if not copy.size:
        return jnp.zeros((count, *copy.shape[depth:]), copy.dtype)
    parts = copy.at[tuple(coordinates.T)].get(mode="clip")
    return jnp.where(is_real(coordinates, parts.ndim), parts, jnp.zeros((), copy.dtype))


def _axes_indexed(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return np.ndim(part) if not isinstance(part, slice) and part.dtype == bool else 1


def checked_key(key: Any, shape: Shape) -> tuple[tuple[Any, ...], list[jax.Array]]:
    """Raises what NumPy would for `array[key]`. For each traced part, tells where it is out of range."""
    parts: tuple[Any, ...] = tuple(
        part
        if part is None or part is Ellipsis or isinstance(part, slice)
        else values.as_array("index", part)
        for part in (key if isinstance(key, tuple) else (key,))
    )
    stand_ins = (np.zeros(part.shape, part.dtype) if values.is_traced(part) else part for part in parts)
    np.broadcast_to(False, shape)[tuple(stand_ins)]
    axis, wrong = 0, []
    for part in parts:
        if values.is_traced(part) and part.dtype != bool:
            lowest = 0 if part.dtype.kind == "u" else -shape[axis]
            wrong.append((part.astype(int) < lowest) | (part.astype(int) >= shape[axis]))
        axis += len(shape) - sum(map(_axes_indexed, parts)) if part is Ellipsis else _axes_indexed(part)
    return parts, wrong
