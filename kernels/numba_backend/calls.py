"""Private, compiled: the bodies of the calls.

Whatever a call writes, counts included, it writes without returning to Python, and so no interrupt can
come between two parts.
"""

import math
from typing import Any

from ..tables import FLOAT64, MAXIMIZE
from .compiling import helper
from .layout import dtype_in
from .memory import (
    call,
    call_in_default_mode,
    doubles,
    floats,
    group_at,
    job_at,
    operand_at,
    plan_at,
    result_at,
    row_at,
    words,
)
from .records import CLIP_TENSOR_NORM, CLIP_VALUE, FLOAT_STEPS, MAX_COUNT, NORM_CLIPS, SKIP_NONFINITE
from .scalars import clip_factor, round_to, set_coefficients, set_scaling, stays_finite

# What `check_scalars` may find fault with.
SCALARS = ("grad_multiplier", "lr", "steps")
_MULTIPLIER, _LR, _STEPS = range(len(SCALARS))


def enter(body: int, address: int) -> None:
    call_in_default_mode(body, address)


@helper
def _is_single(job: Any, row: int) -> bool:
    return dtype_in(operand_at(job.operands, 0).rows, row) != FLOAT64


def check_scalars(address: int) -> None:
    """Checks what a step reaches by pointer, and notes each row's step number."""
    job = job_at(address, 0)
    for i in range(job.count):
        row, single = row_at(job.rows, i), _is_single(job, i)
        if job.flags & FLOAT_STEPS:
            count = floats(row.steps)[0]
            taken = int(count) if 0 <= count < 2.0**63 and count == int(count) else -1
        else:
            taken = words(row.steps)[0]
        plan_at(job.plans, i).step = taken + 1
        if not math.isfinite(round_to(single, job.multiplier)):
            job.fault_field, job.fault_row = _MULTIPLIER, -1
        elif not 0 <= round_to(single, doubles(group_at(job.groups, row.group).lr)[0]) < math.inf:
            job.fault_field, job.fault_row = _LR, row.group
        elif not 0 <= taken < MAX_COUNT:
            job.fault_field, job.fault_row = _STEPS, i
        else:
            continue
        job.status = 1
        return


@helper
def _scaled_norm(job: Any, single: bool, norm: float) -> float:
    """A clip by value has to be measured with the multiplier already in."""
    return norm if job.flags & CLIP_VALUE else abs(round_to(single, job.multiplier)) * norm


@helper
def _judge(job: Any) -> bool:
    """Sets the global norm, and returns whether to skip. These are the rules of csrc/math/verdict.h."""
    sum_squares, all_single, finite = 0.0, True, True
    for row in range(job.count):
        single = _is_single(job, row)
        all_single &= single
        if job.needs_measure:
            largest = doubles(job.largest)[row]
            finite &= stays_finite(single, largest, job.multiplier)
            sum_squares += doubles(job.sum_squares)[row]
            # A float64 gradient may be infinite in its row's float32, where no factor can bring it back.
            if not job.flags & CLIP_VALUE and not stays_finite(single, largest, 1.0):
                sum_squares += math.inf
    if job.knows_norm:
        finite = stays_finite(all_single, job.known_norm, job.multiplier)
    job.norm = _scaled_norm(job, all_single, job.known_norm if job.knows_norm else math.sqrt(sum_squares))
    if (job.knows_norm or job.flags & NORM_CLIPS) and not math.isfinite(job.norm):
        return True
    return bool(job.skip or (job.flags & SKIP_NONFINITE and not finite))


@helper
def _decide_row(job: Any, i: int) -> None:
    plan, row, single = plan_at(job.plans, i), row_at(job.rows, i), _is_single(job, i)
    group, norm = group_at(job.groups, row.group), job.norm
    if job.flags & CLIP_TENSOR_NORM:
        norm = _scaled_norm(job, single, math.sqrt(doubles(job.sum_squares)[i]))
    factor = clip_factor(norm, job.max_norm) if job.flags & NORM_CLIPS else 1.0
    multiplier = -job.multiplier if group.flags & MAXIMIZE else job.multiplier
    set_scaling(plan, single, multiplier, job.limit, norm, factor)
    set_coefficients(plan, single, group, doubles(group.lr)[0])
    if job.flags & FLOAT_STEPS:
        floats(row.steps)[0] = plan.step
    else:
        words(row.steps)[0] = plan.step


def step(address: int) -> None:
    """A row's plan comes with `updates` set if it has a gradient, and with its step number."""
    job = job_at(address, 0)
    if job.measure:
        call(job.run_sweep, job.measure)
    skips = _judge(job)
    for row in range(job.count):
        plan = plan_at(job.plans, row)
        plan.updates = plan.updates != 0 and not skips
        plan.idle = not (plan.updates | plan.zeroes_grad | plan.cast_dtype)
        if plan.updates:
            _decide_row(job, row)
        if job.terms:
            words(job.terms)[row] = 0
            doubles(job.sum_squares)[row] = doubles(job.largest)[row] = 0.0
    if job.batches:
        words(job.batches)[0] = 0
    result = result_at(job.result, 0)
    result.skipped, result.has_norm = skips, job.flags & NORM_CLIPS != 0
    result.grad_norm = job.norm if result.has_norm else 0.0
    result.steps += not skips
    result.skipped_steps += skips
    result.skips_in_a_row = result.skips_in_a_row + 1 if skips else 0
    call(job.run_sweep, job.apply)


def accumulate(address: int) -> None:
    job = job_at(address, 0)
    call(job.run_sweep, job.apply)
    if job.terms:
        for row in range(job.count):
            words(job.terms)[row] += plan_at(job.plans, row).updates
        words(job.batches)[0] += 1


def clip(address: int) -> None:
    """Without a sweep to measure, `multiplier` is the factor."""
    job = job_at(address, 0)
    if job.measure:
        call(job.run_sweep, job.measure)
    for row in range(job.count):
        plan, norm, factor, holds_the_infinity = plan_at(job.plans, row), job.norm, job.multiplier, False
        if job.flags & CLIP_TENSOR_NORM:
            norm = math.sqrt(doubles(job.sum_squares)[row])
            holds_the_infinity = math.isinf(doubles(job.largest)[row])
        if job.measure and job.max_norm < math.inf:
            # There is no step to skip, so an infinite norm must show: as inf * 0, or else as NaN throughout.
            factor = (
                math.nan if math.isinf(norm) and not holds_the_infinity else clip_factor(norm, job.max_norm)
            )
        set_scaling(plan, _is_single(job, row), 1.0, job.limit, norm, factor)
        plan.idle = plan.factor == 1 and plan.multiplier == 1 and math.isinf(plan.limit)
    call(job.run_sweep, job.apply)
