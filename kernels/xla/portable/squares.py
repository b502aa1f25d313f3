"""Private: norms in one pass, without float64.

The squares of float32 values span 2^508, and a float32 sum only 2^254. So the pass sums each tensor's squares
at the scales of all three of the protocol's bins, and afterwards keeps the finest sum that did not overflow.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..protocol import BIN_SCALE, LARGE, MEDIUM, NONFINITE, SMALL
from .formula import Scaling, clipped
from .scaled import Scaled

_BIN_PLACES = int(math.log2(BIN_SCALE))
# Leaves room to add 2^24 tensors and shards. The next bin then holds at least 2^-64, beside which its squares
# that underflowed, at under 2^-126 each, do not count.
_FULL = 2.0**104


class Gauge(NamedTuple):
    """The scalars of the pass."""

    scaling: Scaling
    bin_scales: tuple[Array, ...]

    @staticmethod
    def of(scaling: Scaling) -> "Gauge":
        scales = tuple(jnp.asarray(x, scaling.multiplier.dtype) for x in (BIN_SCALE, 1 / BIN_SCALE))
        # XLA would be free to rewrite (x*c) * (x*c) as (x*x) * (c*c) if it could see a constant.
        return Gauge(scaling, lax.optimization_barrier(scales))


def reading(tensor: Array, gauge: Gauge) -> list[Array]:
    """The three sums, and the largest magnitude once multiplied. Also the body of a Pallas kernel."""
    scaling, (up, down) = gauge
    stored = tensor.astype(scaling.multiplier.dtype)
    # Without a clamp the multiplier comes in afterwards, where it cannot overflow.
    x = stored if scaling.limit is None else clipped(stored, scaling)
    largest = jnp.abs(stored).max(initial=0) * jnp.abs(scaling.multiplier)
    return [*(jnp.sum(y * y) for y in (x * up, x, x * down)), largest]


def merged(readings: Array) -> Array:
    """One reading, from a row for each of a tensor's blocks."""
    is_largest = jnp.arange(readings.shape[1]) == NONFINITE
    return jnp.where(is_largest, readings.max(0), readings.sum(0))


def measures(readings: Array) -> Array:
    """From a row for each tensor. Infinity and NaN fit no bin, and so end in the last."""
    small, medium, large, largest = readings.T
    fits_small, fits_medium = small < _FULL, medium < _FULL
    columns = (
        jnp.where(fits_small, small, 0),
        jnp.where(fits_medium & ~fits_small, medium, 0),
        jnp.where(fits_medium, 0, large),
        (jnp.isnan(medium) | ~jnp.isfinite(largest)).astype(readings.dtype),
    )
    return jnp.stack(columns, axis=1)


def norm(measures: Array) -> Scaled:
    """Of each row. The bins are added in the unit of the largest that is not empty."""
    bins = {column: measures[..., column] for column in (SMALL, MEDIUM, LARGE)}
    top = jnp.where(bins[LARGE] != 0, LARGE, jnp.where(bins[MEDIUM] != 0, MEDIUM, SMALL)).astype(jnp.int32)
    small, medium, large = (
        Scaled.of(x, x.dtype).shifted(2 * _BIN_PLACES * (column - top)).value() for column, x in bins.items()
    )
    return Scaled.of(jnp.sqrt(small + medium + large), measures.dtype).shifted(_BIN_PLACES * (top - MEDIUM))
