"""Private: measures as the primitives pass them, which is in PARTS layers that add up to `protocol`'s.

Three float32 parts hold all the bits of the C library's float64 sums, so a step that takes its norm from an
accumulation has the same bits as one outside XLA.
"""

import jax
import jax.numpy as jnp
import numpy as np

from .protocol import BIN_SCALE, LARGE, MEASURE_COLUMNS, MEDIUM, NONFINITE, SMALL, Measuring, widest

PARTS = 3
_UNITS = {SMALL: BIN_SCALE**-2, MEDIUM: 1.0, LARGE: BIN_SCALE**2}
# Between these, a sum's last part is a normal float32, and its first leaves room to add shards.
_LOW, _HIGH = 2.0**-70, 2.0**100


def in_parts(measures: jax.Array) -> jax.Array:
    return jnp.pad(measures[None], ((0, PARTS - 1), (0, 0), (0, 0)))


def whole(measures: jax.Array) -> jax.Array:
    """From measures in any number of parts."""
    return measures.reshape(-1, *measures.shape[-2:]).sum(0)


def sum_squares(measures: jax.Array) -> jax.Array:
    """Of each row. Needs `jax.enable_x64`."""
    bins = whole(measures.astype(jnp.float64))
    return jnp.asarray(sum(bins[:, column] * unit for column, unit in _UNITS.items()))


def encode(measuring: Measuring, sum_squares: jax.Array, largest: jax.Array) -> jax.Array:
    """From the C library's two float64 numbers a row. Needs `jax.enable_x64`."""
    multiplier = jnp.asarray(measuring.multiplier)
    finite = jnp.where(
        np.array([tensor.dtype == np.float64 for tensor in measuring.tensors]),
        jnp.isfinite(largest * multiplier),
        jnp.isfinite(largest.astype(jnp.float32) * multiplier.astype(jnp.float32)),
    )
    bin_of = jnp.where(sum_squares < _LOW, SMALL, jnp.where(sum_squares > _HIGH, LARGE, MEDIUM))
    columns = {column: jnp.where(bin_of == column, sum_squares / unit, 0) for column, unit in _UNITS.items()}
    columns[NONFINITE] = jnp.where(finite, 0.0, 1.0)
    rest = jnp.stack([columns[column] for column in range(MEASURE_COLUMNS)], axis=-1)
    parts = []
    for _ in range(PARTS):
        # A cast there and back would do, but XLA may drop it.
        parts.append(jax.lax.reduce_precision(rest, exponent_bits=11, mantissa_bits=23))
        rest = jnp.where(jnp.isfinite(rest), rest - parts[-1], 0)
    return jnp.stack(parts).astype(widest(measuring.tensors))
