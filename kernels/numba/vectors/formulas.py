"""Private: the per-element formulas that kernels share, with the order of operations of csrc/math/."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from .vector import Vector

_SMALLEST_NORMAL = {32: 2.0**-126, 64: 2.0**-1022}

# What a scatter makes of an element and its update.
COMBINATIONS: dict[str, Callable[[Vector, Vector], Vector]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "min": lambda x, update: x.unless(update < x, update),
    "max": lambda x, update: x.unless(update > x, update),
}


class VectorScaling(NamedTuple):
    multiplier: Vector
    limit: Vector
    factor: Vector


def unscale(grad: Vector, scaling: VectorScaling) -> Vector:
    """The gradient that a norm sees. NaN fails both comparisons and so passes through."""
    g = grad * scaling.multiplier
    g = g.unless(g < -scaling.limit, -scaling.limit)
    return g.unless(g > scaling.limit, scaling.limit)


def clip(grad: Vector, scaling: VectorScaling) -> Vector:
    return unscale(grad, scaling) * scaling.factor


def flush(moment: Vector) -> Vector:
    return moment.unless(abs(moment) < _SMALLEST_NORMAL[moment.width], 0.0)
