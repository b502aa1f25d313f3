"""Private, compiled: the scalar side of a step, in float64, as in csrc/math/scalars.h.

`single` says that a row's arithmetic is float32.
"""

import math
from typing import Any

import numpy as np

from ..tables import KERAS_EPS
from .compiling import helper
from .memory import double_from_bits

_FLOAT32_MAX, _FLOAT32_MIN = (2 - 2.0**-23) * 2.0**127, 2.0**-126


@helper
def round_to(single: bool, x: float) -> float:
    return np.float64(np.float32(x)) if single else x


@helper
def _power(base: float, exponent: int) -> float:
    """Square-and-multiply, because pow differs between libraries."""
    power = 1.0
    while exponent > 0:
        if exponent & 1:
            power *= base
        exponent, base = exponent >> 1, base * base
    return power


@helper
def clip_factor(norm: float, max_norm: float) -> float:
    return 1.0 if norm <= max_norm else max_norm / norm


@helper
def stays_finite(single: bool, largest: float, multiplier: float) -> bool:
    return math.isfinite(round_to(single, round_to(single, largest) * round_to(single, multiplier)))


@helper
def set_scaling(plan: Any, single: bool, multiplier: float, limit: float, norm: float, factor: float) -> None:
    # A huge gradient can overflow float32 before its clip, or need a factor that underflows it. Applying
    # part of the factor early avoids both, and a power of two changes no rounding.
    early = 1.0
    if single and factor > 0 and (norm > _FLOAT32_MAX / 2 or factor < _FLOAT32_MIN):
        early = math.ldexp(1.0, int((math.frexp(factor)[1] - 1) / 2))
    plan.multiplier, plan.limit = round_to(single, multiplier) * early, round_to(single, limit) * early
    plan.factor = factor / early


@helper
def set_coefficients(plan: Any, single: bool, group: Any, rate: float) -> None:
    """`plan.step` counts from 1."""
    lr = round_to(single, rate)
    root_correction = math.sqrt(1 - _power(group.beta2, plan.step))
    eps = group.eps if group.flags & KERAS_EPS else group.eps * root_correction
    plan.decay = 1 - lr * group.weight_decay
    plan.beta1, plan.gain1 = group.beta1, 1 - group.beta1
    plan.beta2, plan.gain2 = group.beta2, 1 - group.beta2
    plan.step_size = lr * root_correction / (1 - _power(group.beta1, plan.step))
    # An eps that underflowed would turn a zero gradient into 0/0.
    plan.eps = max(eps, 2.0**-149 if single else double_from_bits(1)) if group.eps > 0 else 0.0
    plan.moves_weights = lr != 0
