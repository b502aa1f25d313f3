"""Private: describes an AdamW step to the compiled code, and checks what is not a tensor."""

import math

import numpy as np

from ..protocol import Clipping, Step, Threads
from ..tables import ABSENT, AMSGRAD, FLOAT32, FLOAT64, Array, Measures
from . import calls, loops
from .dtype_sets import FLOATS, MASTERS, MOMENTS, NARROW_FLOATS, OPTIONAL
from .job import Column, Job, dtypes_in, require
from .loops import address_of_loop
from .records import (
    CLIP_GLOBAL_NORM,
    CLIP_TENSOR_NORM,
    CLIP_VALUE,
    FLOAT_STEPS,
    NORM_CLIPS,
    READ,
    READ_WRITE,
    SKIP_NONFINITE,
    WRITE,
)

_GRADS = 1  # the column


def set_clipping(job: Job, clipping: Clipping) -> None:
    flags = CLIP_VALUE, CLIP_TENSOR_NORM, CLIP_GLOBAL_NORM
    job.call.flags = sum(
        flag for flag, threshold in zip(flags, clipping, strict=True) if threshold is not None
    )
    job.call.limit = math.inf if clipping.value is None else clipping.value
    job.call.max_norm = clipping.max_norm or 0


def _check_groups(step: Step) -> None:
    for index, g in enumerate(step.rows.groups.groups):
        require(0 <= g.beta1 < 1, "beta1", index)
        require(0 <= g.beta2 < 1, "beta2", index)
        require(0 <= g.eps < math.inf, "eps", index)
        require(0 <= g.weight_decay < math.inf, "weight_decay", index)
    # A negative one wraps round.
    unknown = step.rows.records["group"].view(np.uint32) >= len(step.rows.groups.records)
    if unknown.any():
        require(False, "group", int(unknown.argmax()))


def plan_step(step: Step) -> Job:
    """Checks the table and the options."""
    _check_groups(step)
    params = step.params.rows["dtype"]
    moments = MOMENTS[params]
    amsgrad = step.rows.groups.records["flags"][step.rows.records["group"]] & AMSGRAD
    job = Job(
        Column("params", step.params, READ_WRITE, FLOATS),
        Column("grads", step.grads, READ_WRITE if step.zero_grads else READ, FLOATS | OPTIONAL),
        Column("m", step.m, READ_WRITE, moments),
        Column("v", step.v, READ_WRITE, moments),
        Column("v_max", step.v_max, READ_WRITE, np.where(amsgrad, moments, OPTIONAL)),
        Column("masters", step.masters, READ_WRITE, MASTERS[params]),
        Column("cast_out", step.cast_out, WRITE, NARROW_FLOATS | OPTIONAL),
    )
    set_clipping(job, step.clipping)
    call = job.call
    require(call.flags & NORM_CLIPS != NORM_CLIPS, "flags")
    require(call.limit >= 0, "max_value")
    require(call.max_norm >= 0, "max_norm")
    call.flags |= SKIP_NONFINITE * step.skip_nonfinite | FLOAT_STEPS * step.rows.float_counts
    call.rows, call.groups = job.keep(step.rows.records), job.keep(step.rows.groups.records)
    call.multiplier, call.skip, call.result = step.grad_multiplier, step.skip, job.keep(step.result)
    call.knows_norm, call.known_norm = step.known_norm is not None, step.known_norm or 0
    call.needs_measure = call.flags & (NORM_CLIPS | SKIP_NONFINITE) != 0 and not call.knows_norm
    return job


def check_scalars(job: Job) -> None:
    call = job.call
    if call.knows_norm:
        require(not call.flags & (CLIP_VALUE | CLIP_TENSOR_NORM) and not call.known_norm < 0, "known_norm")
    job.run(calls.check_scalars)
    require(not call.status, calls.SCALARS[call.fault_field], call.fault_row)


def _measuring_sweep(job: Job, step: Step, active_grads: Array) -> int:
    clamped_as = np.zeros(job.count, int)
    if step.clipping.value is not None:
        job.plans["multiplier"], job.plans["limit"] = step.grad_multiplier, step.clipping.value
        clamped_as = np.where(step.params.rows["dtype"] == FLOAT64, FLOAT64, FLOAT32)
    variants = zip(active_grads.tolist(), clamped_as.tolist(), strict=True)
    addresses = [grad and address_of_loop(loops.measure, grad, real) for grad, real in variants]
    return job.sweep(addresses, measures=True, only=_GRADS)


def run_step(job: Job, step: Step, threads: Threads) -> None:
    call, tally = job.call, step.tally
    grads, copies = dtypes_in(step.grads, job.count), dtypes_in(step.cast_out, job.count)
    active_grads = grads if tally is None else np.where(tally.terms, grads, ABSENT)
    job.plans["updates"], job.plans["cast_dtype"] = active_grads != ABSENT, copies
    if step.zero_grads:
        job.plans["zeroes_grad"] = grads != ABSENT
    variants = zip(step.params.rows["dtype"].tolist(), grads.tolist(), copies.tolist(), strict=True)
    call.apply = job.sweep([(g or copy) and address_of_loop(loops.update, p, g) for p, g, copy in variants])
    # Accumulation measures the sums as stored, which is not what a clip by value leaves.
    if call.needs_measure and (tally is None or step.clipping.value is not None):
        call.measure = _measuring_sweep(job, step, active_grads)
    if tally is not None:
        call.terms, call.batches = job.keep(tally.terms), job.keep(tally.batches)
    job.use_threads(threads)

    if step.reduce is None:
        job.measure_into(tally)
    else:
        job.measure_into(measures := Measures(job.count))
        if tally is not None:
            measures.sum_squares[:], measures.largest[:] = tally.sum_squares, tally.largest
        if call.measure:
            job.run_sweep(call.measure)
        call.measure, call.skip = 0, bool(step.reduce(measures)) or step.skip
    check_scalars(job)
    job.run(calls.step)
