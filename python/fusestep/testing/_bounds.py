"""Private module: forward error analysis, carried out element by element alongside the formula.

A `Bounded` holds the value x that the float64 specification computes, and a limit e on how far a kernel's
value x' for the same quantity can be from it. With u the kernel's unit roundoff (2^-24 or 2^-53), w = 2^-53
the specification's, and s the kernel's smallest subnormal, each operation first propagates its operands'
errors, without dropping second-order terms:

    a + b     e = ea + eb
    a * b     e = |a| eb + |b| ea + ea eb
    a / b     e = (ea + |a/b| eb) / (|b| - eb)
    sqrt(a)   e = min(sqrt(ea), ea / (sqrt(a) + sqrt(a - ea)))
    max, clamp: e = the larger of the operands' errors, since neither stretches a distance

and then adds the kernel's and the specification's roundings, (u + w) (|x| + e) + s. So a bound follows the
operands, not the result, and stays valid under cancellation.

Infinities and NaN in the input go through IEEE arithmetic alike in any precision, and so have no error.
Where a kernel may overflow, a divisor may be zero, or an infinity meets a factor of unknown sign, nothing can
be said and the error is infinite.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..kernels.reference import DType, round_to
from ._floats import F64, WIDE, float_dtype, limits, wide

# A library's pow, exp or log is good to 4 ulps.
LIBRARY_ROUNDINGS = 8


def roundoff(dtype: DTypeLike) -> float:
    return float(limits(dtype).eps) / 2


def gamma(roundings: float, dtype: DTypeLike = F64) -> float:
    """The relative error of a chain of roundings: (1 + u)^n - 1."""
    return math.expm1(roundings * math.log1p(roundoff(dtype)))


class Bounded(NamedTuple):
    """A float64 `value`, and how far a kernel's value may be from it.

    An infinite `error` allows anything. Compute with an `Arithmetic`: Python's operators raise TypeError.
    """

    value: Any
    error: Any

    def _refuse(self, other: object) -> NoReturn:
        raise TypeError(
            "a Bounded has no operators, since its error depends on the kernel's precision: "
            "use an Arithmetic, as in Arithmetic(np.float32).add(a, b)"
        )

    # As a tuple, a Bounded would be joined, repeated or ordered in silence, and NumPy would broadcast it.
    __add__ = __radd__ = __mul__ = __rmul__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse  # type: ignore[misc]


Bounded.__array_ufunc__ = None  # type: ignore[attr-defined]


def exact(x: ArrayLike) -> Bounded:
    """An input, which a kernel and the reference both hold without error."""
    return Bounded(wide(x), np.float64(0))


def checked_bounded(name: str, x: object) -> Bounded:
    if not isinstance(x, Bounded):
        raise TypeError(f"{name} must be a Bounded, as from exact(), not {type(x).__name__}")
    return x


@np.errstate(all="ignore")
def stored_as(x: Bounded, dtype: DType) -> Bounded:
    """A float32 result once it is rounded to the nearest of `dtype`, which keeps values in their order."""
    if dtype in WIDE:
        return x
    low, high = (abs(wide(round_to(wide(x.value + side * x.error), dtype)) - x.value) for side in (-1, 1))
    return Bounded(x.value, np.where(np.isfinite(x.value + x.error), np.maximum(low, high), x.error))


def _unless_sign_is_unknown(result: Bounded, a: Bounded, factor: Bounded) -> Bounded:
    """An infinite `a` becomes either infinity or NaN, by the sign that `factor` has in the kernel."""
    unknown = np.isinf(a.value) & (factor.error > 0) & (abs(factor.value) <= factor.error)
    return Bounded(result.value, np.where(unknown, np.inf, result.error))


class Arithmetic:
    """The operations of a kernel that computes in `dtype`, on `Bounded` operands.

    Write a formula with them, and the result holds its float64 value and a rigorous bound on the kernel's
    error. Fused multiply-adds and wider intermediates only round less, so the bound covers them too.
    With `flush_subnormals`, the kernel may read and write any subnormal number as zero.
    """

    def __init__(self, dtype: DTypeLike, *, flush_subnormals: bool = False) -> None:
        self.dtype = float_dtype("dtype", dtype)
        info = limits(dtype)
        self._relative = roundoff(dtype) + roundoff(F64)
        self._normal, self._largest = float(info.smallest_normal), float(info.max)
        self._flushes = flush_subnormals
        self._underflow = self._normal if flush_subnormals else float(info.smallest_subnormal)

    def _read(self, a: Bounded) -> Bounded:
        a = checked_bounded("an operand", a)
        if not self._flushes:
            return a
        return Bounded(a.value, a.error + np.where(abs(a.value) < self._normal, abs(a.value), 0))

    def _round(self, value: Any, error: Any, *operands: Bounded) -> Bounded:
        error = error + self._relative * (abs(value) + error) + self._underflow
        error = np.where(abs(value) + error <= self._largest, error, np.inf)
        for operand in operands:
            error = np.where(np.isfinite(operand.value), error, 0)
        for operand in operands:
            error = np.where(np.isinf(operand.error), np.inf, error)
        return Bounded(value, error)

    @np.errstate(all="ignore")
    def convert(self, a: Bounded) -> Bounded:
        """`a`, rounded to the dtype."""
        return self._round(*checked_bounded("an operand", a), a)

    @np.errstate(all="ignore")
    def add(self, a: Bounded, b: Bounded) -> Bounded:
        """a + b."""
        a, b = self._read(a), self._read(b)
        return self._round(a.value + b.value, a.error + b.error, a, b)

    def subtract(self, a: Bounded, b: Bounded) -> Bounded:
        """a - b."""
        value, error = checked_bounded("an operand", b)
        return self.add(a, Bounded(-value, error))

    @np.errstate(all="ignore")
    def multiply(self, a: Bounded, b: Bounded) -> Bounded:
        """a * b."""
        a, b = self._read(a), self._read(b)
        error = abs(a.value) * b.error + abs(b.value) * a.error + a.error * b.error
        product = self._round(a.value * b.value, error, a, b)
        return _unless_sign_is_unknown(_unless_sign_is_unknown(product, a, b), b, a)

    @np.errstate(all="ignore")
    def divide(self, a: Bounded, b: Bounded) -> Bounded:
        """a / b."""
        a, b = self._read(a), self._read(b)
        quotient, margin = a.value / b.value, abs(b.value) - b.error
        error = np.where(margin > 0, (a.error + abs(quotient) * b.error) / margin, np.inf)
        return _unless_sign_is_unknown(self._round(quotient, error, a, b), a, b)

    @np.errstate(all="ignore")
    def sqrt(self, a: Bounded) -> Bounded:
        """The square root of an `a` that is not negative in the kernel either."""
        a = self._read(a)
        root, lowest = np.sqrt(a.value), np.sqrt(np.maximum(a.value - a.error, 0))
        return self._round(root, np.fmin(np.sqrt(a.error), a.error / (root + lowest)), a)

    @np.errstate(all="ignore")
    def maximum(self, a: Bounded, b: Bounded) -> Bounded:
        """The larger of `a` and `b`, or NaN if either is."""
        a, b = self._read(a), self._read(b)
        return Bounded(np.maximum(a.value, b.value), np.maximum(a.error, b.error))

    @np.errstate(all="ignore")
    def clamp(self, a: Bounded, limit: float) -> Bounded:
        """`a`, kept within ±`limit`."""
        if not limit >= 0:
            raise ValueError(f"limit must be at least 0, not {limit!r}")
        a, c = self._read(a), self.convert(exact(limit))
        # An element that both the kernel and the reference clamp has only the limit's error.
        beyond = abs(a.value) - a.error > c.value + c.error
        inside = abs(a.value) + a.error < c.value - c.error
        error = np.select([beyond, inside], [c.error, a.error], np.maximum(a.error, c.error))
        return Bounded(np.clip(a.value, -c.value, c.value), error)

    @np.errstate(all="ignore")
    def flush(self, a: Bounded) -> Bounded:
        """`a`, set to zero where it is subnormal in the dtype."""
        a = checked_bounded("an operand", a)
        # Near the smallest normal number, the kernel may flush where the reference does not, or vice versa.
        both, neither = abs(a.value) + a.error < self._normal, abs(a.value) - a.error >= self._normal
        error = np.select([both, neither], [0, a.error], a.error + self._normal)
        return Bounded(np.where(abs(a.value) < self._normal, 0, a.value), error)

    @np.errstate(all="ignore")
    def loosen(self, a: Bounded, roundings: float) -> Bounded:
        """`a` after more roundings, as from an approximate instruction. An ulp is up to two."""
        a = checked_bounded("an operand", a)
        extra = np.where(np.isfinite(a.value + a.error), abs(a.value) + a.error, 0)
        return Bounded(a.value, a.error + gamma(roundings, self.dtype) * extra)
