"""Private module: one AdamW step's float64 values, and how far any correct kernel may be from them.

The values are the specification's. The bounds hold for each usual way to arrange the same mathematics, with u
the unit roundoff and n the smallest normal number, below which anything may be read or written as zero.

A moment is b*old + (1-b)*new, old + (1-b)*(new - old) or new + b*(old - new), and b may be rounded to the
dtype before 1-b is taken. Either weight is then within u of its true value, and at most three roundings
follow, of terms no larger than |old| + |new|. Two reads and three results may underflow. So m is within
4u (|m| + |g|) + 5n, and v, with one more rounding for the square, within 5u (v + g^2) + 5n.

b^t has b's rounding t times, and at most t more from multiplying or 8 from a pow that is good to 4 ulps.

The weight's error comes from walking the arrangement that folds both corrections into scalars. No other
arrangement has smaller operands to underflow, or more roundings than are added here: three for dividing by
reciprocals, and one to the update and two to the decay for summing them before the rate is applied. What
other arrangements compute on the way (g^2, g - m, the corrected moments, their quotient) may overflow, and
then nothing is promised.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._engine import options as _options
from ..kernels import reference
from ..kernels.tables import Array, Group
from ._bounds import LIBRARY_ROUNDINGS, Arithmetic, Bounded, exact, gamma, roundoff, stored_as
from ._floats import F64, checked_arrays, limits, wide


def bounded_update(ops: Arithmetic, m: Bounded, v: Bounded, step_size: Bounded, eps: Bounded) -> Bounded:
    return ops.divide(ops.multiply(step_size, m), ops.add(ops.sqrt(v), eps))


def _unless_overflowed(error: Any, *intermediates: Bounded) -> Any:
    for intermediate in intermediates:
        error = np.where(np.isinf(intermediate.error), np.inf, error)
    return error


def _magnitude(x: Bounded) -> Bounded:
    return Bounded(abs(x.value), x.error)


def _moment(ops: Arithmetic, value: Array, old: Array, new: Bounded, roundings: int) -> Bounded:
    terms = ops.add(exact(abs(old)), _magnitude(new))
    relative = gamma(roundings, ops.dtype) + gamma(roundings, F64)
    error = relative * terms.value + 5 * float(limits(ops.dtype).smallest_normal)
    return Bounded(value, _unless_overflowed(error, terms))


def _correction(ops: Arithmetic, beta: float, step: int) -> Bounded:
    """1 - beta^step."""
    if beta == 0:
        return exact(1)
    # The error is taken in logarithms, since a late power underflows and its relative error overflows.
    drift = (2 * step + LIBRARY_ROUNDINGS) * math.log1p(roundoff(ops.dtype) + roundoff(F64))
    error = np.exp(step * math.log(beta) + drift) * -math.expm1(-drift)
    return ops.subtract(exact(1), Bounded(np.float64(beta**step), error))


class _Scalars(NamedTuple):
    rate: Bounded
    decay: Bounded
    eps: Bounded
    kept: Bounded
    step_size: Bounded
    inverse_of_first: Bounded
    second: Bounded


@functools.lru_cache(maxsize=64)
def _scalars(dtype: reference.DType, step: int, lr: float, group: Group) -> _Scalars:
    """The step's scalars and their bounds. They are cached, being most of the work on a small array."""
    ops = Arithmetic(dtype, flush_subnormals=True)
    rate, eps, decay = (ops.convert(exact(x)) for x in (lr, group.eps, group.weight_decay))
    first, second = _correction(ops, group.beta1, step), _correction(ops, group.beta2, step)
    root = ops.sqrt(second)
    return _Scalars(
        rate,
        decay,
        eps=eps if group.keras_eps else ops.multiply(eps, root),
        kept=ops.subtract(exact(1), ops.loosen(ops.multiply(rate, decay), 2)),
        step_size=ops.divide(ops.multiply(rate, root), first),
        inverse_of_first=ops.divide(exact(1), first),
        second=second,
    )


def _weight_error(ops: Arithmetic, p: Array, m: Bounded, v: Bounded, scalars: _Scalars) -> Any:
    lr, normal = abs(scalars.rate.value), float(limits(ops.dtype).smallest_normal)
    if lr == 0:
        error = np.where(abs(p) < normal, abs(p), 0)
    else:
        update = ops.loosen(bounded_update(ops, m, v, scalars.step_size, scalars.eps), 4)
        # Where the rate comes last, it scales the underflows of the quotient, the decay and their sum.
        error = ops.subtract(ops.multiply(exact(p), scalars.kept), update).error + 3 * lr * normal
    direction = bounded_update(ops, m, v, scalars.inverse_of_first, scalars.eps)
    summed = ops.add(_magnitude(direction), ops.multiply(scalars.decay, exact(abs(p))))
    return _unless_overflowed(error, ops.divide(v, scalars.second), ops.multiply(scalars.rate, summed))


@np.errstate(all="ignore")
def _values(arrays: list[Array], step: int, lr: float, group: Group) -> tuple[Array, Array, Array]:
    p, g, m, v = map(wide, arrays)
    m, v = np.asarray(reference.first_moment(m, g, group)), np.asarray(reference.second_moment(v, g, group))
    return reference.new_weight(p, m, v, step, lr, group), m, v


@np.errstate(all="ignore")
def bounded_step(arrays: list[Array], step: int, lr: float, group: Group) -> tuple[Bounded, Bounded, Bounded]:
    """`adamw_bounds` for p, g, m and v, without its checks."""
    ops = Arithmetic(reference.arithmetic_dtype(arrays[0].dtype), flush_subnormals=True)
    p, g, m, v = map(wide, arrays)
    new_p, new_m, new_v = _values(arrays, step, lr, group)
    first = _moment(ops, new_m, m, exact(g), 4)
    second = _moment(ops, new_v, v, ops.multiply(exact(g), exact(g)), 5)
    weight = Bounded(new_p, _weight_error(ops, p, first, second, _scalars(ops.dtype, step, lr, group)))

    finite = np.isfinite(p) & np.isfinite(g) & np.isfinite(m) & np.isfinite(v)

    def settled(x: Bounded, spoiled: Array) -> Bounded:
        error = np.where(finite & np.isfinite(x.value + x.error), x.error, np.inf)
        return Bounded(x.value, np.where(spoiled & np.isnan(x.value), 0, error))

    # An infinite gradient leaves the moments infinite in some arrangements and NaN in others. The weight is
    # NaN in every arrangement.
    stored = stored_as(settled(weight, ~np.isfinite(g)), arrays[0].dtype)
    return stored, settled(first, np.isnan(g)), settled(second, np.isnan(g))


def make_group(betas: Any, eps: Any, weight_decay: Any, eps_style: Any) -> Group:
    group = _options.base_group(betas, eps, eps_style, amsgrad=False)
    return group._replace(weight_decay=_options.non_negative("weight_decay", weight_decay))


def _checked(step: Any, lr: Any, group: Group, **named: ArrayLike) -> tuple[list[Array], int, float, Group]:
    arrays = checked_arrays(named)
    return arrays, _options.integer("step", step, 1, 2**63 - 1), _options.non_negative("lr", lr), group


def adamw_reference(
    p: ArrayLike,
    g: ArrayLike,
    m: ArrayLike,
    v: ArrayLike,
    *,
    step: int,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    eps_style: str = "torch",
) -> tuple[Array, Array, Array]:
    """The `p`, `m` and `v` after step number `step`, from 1, as new float64 arrays. Nothing is written.

    The keywords are those of `fusestep.adamw_update`.
    """
    return _values(*_checked(step, lr, make_group(betas, eps, weight_decay, eps_style), p=p, g=g, m=m, v=v))


def adamw_bounds(
    p: ArrayLike,
    g: ArrayLike,
    m: ArrayLike,
    v: ArrayLike,
    *,
    step: int,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    eps_style: str = "torch",
) -> tuple[Bounded, Bounded, Bounded]:
    """`adamw_reference`, with the error that a correct kernel may have in each element, for `assert_within`.

    The kernel computes in the dtype of `p`, or in float32 if that has 16 bits, and rounds `p` once at the
    end. It may hold its scalars in that dtype, order its operations in any usual way, fuse them, and flush
    subnormals. Where it may overflow or divide by zero, or an input is not finite, the error is infinite,
    except that a NaN gradient must give NaN, and an infinite one a NaN weight.
    """
    group = make_group(betas, eps, weight_decay, eps_style)
    checked = _checked(step, lr, group, p=p, g=g, m=m, v=v)
    if np.any(wide(v) < 0):
        raise ValueError("v must not be negative, since then no weight is right or wrong")
    return bounded_step(*checked)
