"""Forward error analysis, carried out element by element alongside the formula.

A `Bounded` holds the value x that the float64 specification computes, and a limit e on how far a kernel's
value x' for the same quantity can be from it. With u the kernel's unit roundoff (2^-24 or 2^-53), w = 2^-53
the specification's, and s the kernel's smallest subnormal, each operation first propagates its operands'
errors, without dropping second-order terms:

    a + b     e = ea + eb
    a * b     e = |a| eb + |b| ea + ea eb
    a / b     e = (ea + |a/b| eb) / (|b| - eb)
    sqrt(a)   e = min(sqrt(ea), ea / (sqrt(a) + sqrt(a - ea)))
    max, clamp: e = the larger of the operands' errors, since neither stretches a distance

and then adds both sides' roundings, (u + w) (|x| + e) + s. So a bound follows the operands, not the result,
and stays valid under cancellation.

Infinities and NaN in the input go through IEEE arithmetic alike in any precision, and so have no error.
Where a kernel may overflow, or a divisor may be zero, nothing can be said and the error is infinite.
"""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .floats import F64, wide


def roundoff(dtype):
    return float(ml_dtypes.finfo(dtype).eps) / 2


def gamma(roundings, dtype=F64):
    """The relative error of a chain of roundings: (1 + u)^n - 1."""
    return math.expm1(roundings * math.log1p(roundoff(dtype)))


class Bounded(NamedTuple):
    value: Any
    error: Any


def exact(x):
    return Bounded(wide(x), np.float64(0))


class Arithmetic:
    """The operations of a kernel that computes in `dtype`. Callers silence NumPy's warnings."""

    def __init__(self, dtype):
        info = ml_dtypes.finfo(dtype)
        self._relative = roundoff(dtype) + roundoff(F64)
        self._subnormal, self._normal = float(info.smallest_subnormal), float(info.smallest_normal)
        self._largest = float(info.max)

    def _round(self, value, error, *operands):
        error = error + self._relative * (abs(value) + error) + self._subnormal
        error = np.where(abs(value) + error <= self._largest, error, np.inf)
        for operand in operands:
            error = np.where(np.isfinite(operand.value), error, 0)
        for operand in operands:
            error = np.where(np.isinf(operand.error), np.inf, error)
        return Bounded(value, error)

    def convert(self, a):
        return self._round(a.value, a.error, a)

    def add(self, a, b):
        return self._round(a.value + b.value, a.error + b.error, a, b)

    def subtract(self, a, b):
        return self._round(a.value - b.value, a.error + b.error, a, b)

    def multiply(self, a, b):
        error = abs(a.value) * b.error + abs(b.value) * a.error + a.error * b.error
        return self._round(a.value * b.value, error, a, b)

    def divide(self, a, b):
        quotient, margin = a.value / b.value, abs(b.value) - b.error
        error = np.where(margin > 0, (a.error + abs(quotient) * b.error) / margin, np.inf)
        return self._round(quotient, error, a, b)

    def sqrt(self, a):
        root, lowest = np.sqrt(a.value), np.sqrt(np.maximum(a.value - a.error, 0))
        return self._round(root, np.fmin(np.sqrt(a.error), a.error / (root + lowest)), a)

    def maximum(self, a, b):
        return Bounded(np.maximum(a.value, b.value), np.maximum(a.error, b.error))

    def clamp(self, a, limit):
        """An element beyond the limit on both sides, by overflow too, has only the limit's error."""
        limit = self.convert(exact(limit))
        beyond = abs(a.value) - np.where(np.isinf(a.error), 0, a.error) > limit.value + limit.error
        inside = abs(a.value) + a.error < limit.value - limit.error
        error = np.select([beyond, inside], [limit.error, a.error], np.maximum(a.error, limit.error))
        return Bounded(np.clip(a.value, -limit.value, limit.value), error)

    def flush(self, a):
        """Near the smallest normal, one side may flush and the other not."""
        both, neither = abs(a.value) + a.error < self._normal, abs(a.value) - a.error >= self._normal
        error = np.select([both, neither], [0, a.error], a.error + self._normal)
        return Bounded(np.where(abs(a.value) < self._normal, 0, a.value), error)

    def scale(self, a, factor):
        """A clip factor keeps its relative precision, however small it is."""
        error = factor.error + self._relative * (factor.value + factor.error)
        return self.multiply(a, Bounded(factor.value, error))


DOUBLE = Arithmetic(F64)


def power(base, exponent):
    """Any order of multiplications loses under `exponent` roundings, and the specification's pow two."""
    value = np.float64(base) ** exponent
    return Bounded(value, value * gamma(exponent + 2) + 2.0**-1022)


def norm_error(norm, tensors):
    """The error of the norm of `Bounded` tensors, whose n squares are summed in float64 in any order.

    The elements' own errors move a norm by at most their norm. Each square then meets at most n roundings
    on either side, which the root halves before it rounds once more; or it underflows, by 2^-1074.
    """
    if not math.isfinite(norm):
        return 0.0
    count = sum(np.size(x.value) for x in tensors)
    inherited = math.sqrt(sum(np.sum(np.broadcast_to(x.error, np.shape(x.value)) ** 2) for x in tensors))
    return inherited + gamma(count + 2) * (norm + inherited) + math.sqrt(count * 2.0**-1074)


def clip_factor_error(norm, max_norm):
    """min(1, c / norm) is monotonic, so its values at the ends of the norm's range enclose both sides'."""
    ends = norm.value + norm.error, norm.value - norm.error
    lowest, highest = (1.0 if end <= max_norm else max_norm / end for end in ends)
    return 0.0 if lowest == 1 else highest - lowest + gamma(4) * highest
