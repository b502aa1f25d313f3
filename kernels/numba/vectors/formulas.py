"""Private: the per-element formulas. The order of every operation is that of csrc/math/adamw.h."""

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


class VectorCoefficients(NamedTuple):
    decay: Vector
    beta1: Vector
    gain1: Vector
    beta2: Vector
    gain2: Vector
    step_size: Vector
    eps: Vector


def unscale(grad: Vector, scaling: VectorScaling) -> Vector:
    """The gradient that a norm sees. NaN fails both comparisons and so passes through."""
    g = grad * scaling.multiplier
    g = g.unless(g < -scaling.limit, -scaling.limit)
    return g.unless(g > scaling.limit, scaling.limit)


def clip(grad: Vector, scaling: VectorScaling) -> Vector:
    return unscale(grad, scaling) * scaling.factor


def flush(moment: Vector) -> Vector:
    return moment.unless(abs(moment) < _SMALLEST_NORMAL[moment.width], 0.0)


def first_moment(m: Vector, g: Vector, c: VectorCoefficients) -> Vector:
    return c.beta1 * m + c.gain1 * g


def second_moment(v: Vector, g: Vector, c: VectorCoefficients) -> Vector:
    return c.beta2 * v + (c.gain2 * g) * g


def running_max(v_max: Vector, v: Vector) -> Vector:
    return v_max.unless((v_max < v) | v.is_nan(), v)


def new_weight(p: Vector, m: Vector, v: Vector, c: VectorCoefficients) -> Vector:
    return p * c.decay - c.step_size * m / (v.apply("sqrt") + c.eps)
