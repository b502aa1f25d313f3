"""What a step must do: values from the float64 reference, and bounds from walking the same formula.

The walk gives, to first order and with u the unit roundoff of the arithmetic:

    g   4u |g| from its conversion, two products and the factor's rounding, plus the factor's own error
    m   3u (|b1 m| + |(1-b1) g|), plus (1-b1) times g's error
    v   4u v, plus twice g's relative error
    p   3u |p| + 7u |update|, plus what m's error and half of v's relative error do to the update
"""

import math

import numpy as np

from fusestep.kernels import reference
from fusestep.kernels.reference import arithmetic_dtype
from fusestep.kernels.tables import Group
from fusestep.testing import Arithmetic, Bounded, assert_same_bits, assert_within, exact
from fusestep.testing._adamw import bounded_update
from fusestep.testing._bounds import gamma, roundoff
from fusestep.testing._floats import BF16, F16, F64, wide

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


def scaled(ops, a, factor):
    """A clip factor keeps its relative precision, however small it is."""
    error = factor.error + (roundoff(ops.dtype) + roundoff(F64)) * (factor.value + factor.error)
    return ops.multiply(a, Bounded(factor.value, error))


def bounded_norm(tensors):
    """The norm of `Bounded` tensors."""
    with np.errstate(all="ignore"):
        norm = reference.global_norm(x.value for x in tensors)
        return Bounded(np.float64(norm), norm_error(norm, tensors))


def bounded_factor(norm, max_norm):
    if max_norm is None:
        return exact(1)
    return Bounded(reference.clip_factor(norm.value, max_norm), clip_factor_error(norm, max_norm))


def _multiplier(problem, row):
    return reference.round_scalar(problem.grad_multiplier, row.param.dtype)


def clamped(ops, g, limit):
    """A conversion or a product by a finite number overflows to the infinity of the right sign, if at all."""
    if limit is None:
        return g
    overflowed = np.isinf(g.error) & (abs(g.value) > limit)
    return ops.clamp(Bounded(g.value, np.where(overflowed, 0, g.error)), limit)


def _unscaled(problem, row):
    ops = Arithmetic(arithmetic_dtype(row.param.dtype))
    g = ops.multiply(ops.convert(exact(row.grad)), exact(_multiplier(problem, row)))
    return clamped(ops, g, problem.clip_value)


def _norm(problem, rows):
    active = [row for row in rows if row.grad is not None]
    if problem.clip_value is not None:
        return bounded_norm([_unscaled(problem, row) for row in active])
    known = problem.known_norm
    stored = bounded_norm([exact(row.grad) for row in active]) if known is None else exact(known)
    # Parameters of both precisions round the multiplier in two ways, and either will do.
    either = [abs(_multiplier(problem, row)) for row in rows]
    return DOUBLE.multiply(stored, Bounded(either[0], max(either) - min(either)))


def _gradients_are_finite(problem, rows):
    if problem.known_norm is not None:
        return math.isfinite(problem.known_norm)
    real = [arithmetic_dtype(row.param.dtype).type for row in rows]
    return all(
        np.isfinite(as_real(wide(row.grad)) * as_real(problem.grad_multiplier)).all()
        for row, as_real in zip(rows, real, strict=True)
    )


def _step_scalars(group, lr, step):
    """The decay, step size and epsilon, which are prepared in float64."""
    one, lr = exact(1), exact(lr)
    root = DOUBLE.sqrt(DOUBLE.subtract(one, power(group.beta2, step)))
    step_size = DOUBLE.divide(DOUBLE.multiply(lr, root), DOUBLE.subtract(one, power(group.beta1, step)))
    eps = exact(group.eps) if group.keras_eps else DOUBLE.multiply(exact(group.eps), root)
    return DOUBLE.subtract(one, DOUBLE.multiply(lr, exact(group.weight_decay))), step_size, eps


def _errors(row, weight, g, group, lr):
    ops = Arithmetic(arithmetic_dtype(row.param.dtype))
    beta1, gain1, beta2, gain2 = (
        ops.convert(exact(x)) for x in (group.beta1, 1 - group.beta1, group.beta2, 1 - group.beta2)
    )
    m = ops.flush(ops.add(ops.multiply(beta1, exact(row.m)), ops.multiply(gain1, g)))
    v = ops.flush(ops.add(ops.multiply(beta2, exact(row.v)), ops.multiply(ops.multiply(gain2, g), g)))
    v_max = v if row.v_max is None else ops.flush(ops.maximum(exact(row.v_max), v))
    decay, step_size, eps = map(ops.convert, _step_scalars(group, lr, row.step))
    update = bounded_update(ops, m, v_max, step_size, eps)
    p = ops.subtract(ops.multiply(exact(weight), decay), update)
    if row.param.dtype == BF16:
        # A master whose weight rounds to zero or to infinity loses its low half.
        stored = Arithmetic(BF16).convert(p)
        p = Bounded(p.value, np.where(np.isinf(stored.error), np.inf, p.error + 2.0**-134))
    return {"m": m.error, "v": v.error, "v_max": v_max.error, "weight": p.error}


def expected_row(problem, row, factor):
    """The row's moments and full-precision weight after a step that is not skipped."""
    dtype = row.param.dtype
    group = Group(*problem.betas, problem.eps, row.weight_decay, keras_eps=problem.eps_style == "keras")
    lr, weight = reference.round_scalar(row.lr, dtype), reference.join_master(row.param, row.master)
    g = scaled(Arithmetic(arithmetic_dtype(dtype)), _unscaled(problem, row), factor)
    m = reference.flush(reference.first_moment(wide(row.m), g.value, group), dtype)
    v = reference.flush(reference.second_moment(wide(row.v), g.value, group), dtype)
    v_max = v if row.v_max is None else reference.flush(np.maximum(wide(row.v_max), v), dtype)
    values = {"m": m, "v": v, "v_max": v_max}
    values["weight"] = reference.new_weight(weight, m, v_max, row.step, lr, group)
    return {name: Bounded(values[name], error) for name, error in _errors(row, weight, g, group, lr).items()}


def _assert_unchanged(before, after, names, index):
    for name in before.arrays().keys() & names:
        assert_same_bits(getattr(after, name), getattr(before, name), f"untouched {name}[{index}]")


def _check_update(before, after, expected, index):
    for name in before.arrays().keys() & expected.keys():
        assert_within(getattr(after, name), expected[name], f"{name}[{index}]")
    if reference.round_scalar(before.lr, before.param.dtype) == 0:
        _assert_unchanged(before, after, {"param", "master"}, index)
        return
    assert_within(reference.join_master(after.param, after.master), expected["weight"], f"param[{index}]")
    if after.param.dtype == F16:
        assert_same_bits(after.param, after.master.astype(F16), f"param[{index}], against its master")


@np.errstate(all="ignore")
def check_step(before, after, result):
    """Raises AssertionError unless `after` and `result` are what one step makes of the problem `before`."""
    active = [row for row in before.rows if row.grad is not None]
    max_norm = before.clip_global_norm or before.clip_tensor_norm
    norm = _norm(before, before.rows)
    norm_decides = max_norm is not None or before.known_norm is not None
    skips = (norm_decides and not math.isfinite(norm.value)) or (
        before.skip_nonfinite and not _gradients_are_finite(before, active)
    )
    if result.skipped is not skips or (result.grad_norm is None) != (max_norm is None):
        raise AssertionError(f"got {result}, but skipped must be {skips} and the norm limit is {max_norm}")
    if max_norm is not None:
        assert_within(result.grad_norm, norm, "grad_norm")

    for index, (old, new) in enumerate(zip(before.rows, after.rows, strict=True)):
        if skips or old.grad is None:
            _assert_unchanged(old, new, {"param", "master", "m", "v", "v_max"}, index)
        else:
            row_norm = _norm(before, [old]) if before.clip_tensor_norm else norm
            _check_update(old, new, expected_row(before, old, bounded_factor(row_norm, max_norm)), index)
        if old.cast_out is not None:
            visible = reference.round_to(wide(new.param), old.cast_out.dtype)
            assert_same_bits(new.cast_out, visible, f"cast_out[{index}]")
        if old.grad is not None:
            assert_same_bits(
                new.grad, np.zeros_like(old.grad) if before.zero_grads else old.grad, f"grad[{index}]"
            )
