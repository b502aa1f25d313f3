"""Private module: element-by-element comparisons. Any NaN equals any NaN, and no element is left out."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from ..kernels.tables import Array
from ._bounds import Bounded, checked_bounded
from ._floats import bits, float_dtype, wide


def first_index(mask: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(mask), np.shape(mask))))


def _report(wrong: Array, name: str, **shown: ArrayLike) -> None:
    if np.any(wrong):
        index = first_index(wrong)
        details = ", ".join(
            f"{label} {float(np.broadcast_to(x, np.shape(wrong))[index])!r}" for label, x in shown.items()
        )
        raise AssertionError(
            f"{name}: {np.sum(wrong)} of {np.size(wrong)} elements are wrong, first at {index}: {details}"
        )


def _both_nan(a: Array, b: Array) -> Array:
    return np.asarray(np.isnan(wide(a)) & np.isnan(wide(b)))


def _same_kind(
    actual: ArrayLike, expected: ArrayLike, name: str, error: type[Exception] = AssertionError
) -> tuple[Array, Array]:
    a, b = np.asarray(actual), np.asarray(expected)
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        raise error(f"{name} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}")
    return a, b


def different_bits(a: Array, b: Array) -> Array:
    return np.asarray((bits(a) != bits(b)) & ~_both_nan(a, b))


def assert_same_bits(actual: ArrayLike, expected: ArrayLike, name: str = "array") -> None:
    """Raises AssertionError unless dtypes, shapes and bits are equal. The zeros differ; NaNs do not."""
    a, b = _same_kind(actual, expected, name)
    if a.tobytes() != b.tobytes():
        _report(different_bits(a, b), name, got=a, expected=b)


def ulp_distance(a: ArrayLike, b: ArrayLike) -> Array:
    """How many floats of their common dtype lie from each element of `a` to that of `b`, as float64.

    The two zeros are 0 apart, and so are two NaNs. A NaN is infinitely far from any number, and an infinity
    is 1 from the largest one.
    """
    b, a = _same_kind(b, a, "b", ValueError)
    sign = 1 << 8 * float_dtype("the arrays", a.dtype).itemsize - 1
    # Without its sign, a float's bits count the floats from zero to it.
    x, y = ((bits(each) & (sign - 1)).astype(np.uint64) for each in (a, b))
    distance = np.where((bits(a) ^ bits(b)) & sign, x + y, np.maximum(x, y) - np.minimum(x, y))
    nans = np.isnan(wide(a)).astype(int) + np.isnan(wide(b))
    return np.select([nans == 2, nans == 1], [0.0, np.inf], wide(distance))


def assert_within_ulps(actual: ArrayLike, expected: ArrayLike, ulps: float, name: str = "array") -> None:
    """Raises AssertionError unless dtypes and shapes are equal, and no `ulp_distance` is above `ulps`."""
    if not ulps >= 0:
        raise ValueError(f"ulps must be at least 0, not {ulps!r}")
    a, b = _same_kind(actual, expected, name)
    distance = ulp_distance(a, b)
    _report(distance > ulps, name, got=a, expected=b, ulps=distance)


@np.errstate(all="ignore")
def out_of_bounds(actual: Array, expected: Bounded) -> Array:
    actual, (value, error) = wide(actual), expected
    right = (actual == value) | _both_nan(actual, value) | (abs(actual - value) <= error) | np.isinf(error)
    return np.asarray(~right)


def assert_within(actual: ArrayLike, expected: Bounded, name: str = "array") -> None:
    """Raises AssertionError unless each element is within its bound.

    An infinite bound allows anything. Under any other, infinities and NaN must be met.
    """
    actual, expected = wide(actual), checked_bounded("expected", expected)
    if actual.shape != np.shape(expected.value):
        raise AssertionError(f"{name} has shape {actual.shape}, not {np.shape(expected.value)}")
    _report(out_of_bounds(actual, expected), name, got=actual, expected=expected.value, bound=expected.error)
