"""Private: describes an AdamW step to the compiled code, and checks what is not a tensor."""

import math
from collections.abc import Iterator

import numpy as np

from ..protocol import SCATTER_OPS, Clipping, Step, Threads
from ..tables import ABSENT, AMSGRAD, BLOCK, FLOAT32, FLOAT64, INT8, Array, full_precision
from . import calls, loops, slices
from .dtype_sets import (
    COMPACT_MASTERS,
    COMPACT_MOMENTS,
    FLOATS,
    MASTERS,
    MOMENTS,
    NARROW_FLOATS,
    OPTIONAL,
    SCALES,
    SECOND_MOMENTS,
)
from .job import Column, Job, dtypes_in, require, require_all
from .loops import address_of_loop
from .records import (
    CLIP_GLOBAL_NORM,
    CLIP_TENSOR_NORM,
    CLIP_VALUE,
    FLOAT_STEPS,
    MAX_COUNT,
    NORM_CLIPS,
    READ,
    READ_WRITE,
    SKIP_NONFINITE,
    SLICES,
    WRITE,
)


def set_clipping(job: Job, clipping: Clipping) -> None:
    flags = CLIP_VALUE, CLIP_TENSOR_NORM, CLIP_GLOBAL_NORM
    job.record.flags = sum(
        flag for flag, threshold in zip(flags, clipping, strict=True) if threshold is not None
    )
    job.record.limit = math.inf if clipping.value is None else clipping.value
    job.record.max_norm = clipping.max_norm or 0


def _check_groups(step: Step) -> None:
    for index, g in enumerate(step.rows.groups.groups):
        require(0 <= g.beta1 < 1, "beta1", index)
        require(0 <= g.beta2 < 1, "beta2", index)
        require(0 <= g.eps < math.inf, "eps", index)
        require(0 <= g.weight_decay < math.inf, "weight_decay", index)
    rows = step.rows.records
    require_all((rows["group"] >= 0) & (rows["group"] < len(step.rows.groups.records)), "group")
    if step.compact:
        require_all(rows["position"] >= 0, "position")
        require_all(rows["offset"] >= 0, "offset")


def _columns(step: Step) -> Iterator[Column]:
    params, count = step.params.rows["dtype"], len(step.params)
    grads = np.full(count, FLOATS | OPTIONAL)
    if step.grad_indices:
        grads[list(step.grad_indices)] = FLOATS | SLICES
    second_moments = SECOND_MOMENTS[step.m.rows["dtype"]]
    amsgrad = step.rows.groups.records["flags"][step.rows.records["group"]] & AMSGRAD
    yield Column("params", step.params, READ_WRITE, FLOATS)
    yield Column("grads", step.grads, READ_WRITE if step.zero_grads else READ, grads)
    yield Column("m", step.m, READ_WRITE, (COMPACT_MOMENTS if step.compact else MOMENTS)[params])
    yield Column("v", step.v, READ_WRITE, second_moments)
    yield Column("v_max", step.v_max, READ_WRITE, np.where(amsgrad, second_moments, OPTIONAL))
    yield Column("masters", step.masters, READ_WRITE, (COMPACT_MASTERS if step.compact else MASTERS)[params])
    yield Column("cast_out", step.cast_out, WRITE, NARROW_FLOATS | OPTIONAL)
    if step.compact or step.m_scales or step.v_scales or step.v_max_scales:
        for name in ("m", "v", "v_max"):
            allowed = SCALES[dtypes_in(getattr(step, name), count)]
            yield Column(f"{name}_scales", getattr(step, f"{name}_scales"), READ_WRITE, allowed, name)


def _place_noise(job: Job, step: Step) -> None:
    rows, plans = step.rows.records, job.plans
    require_all((step.m.rows["dtype"] != INT8) | (rows["offset"] % BLOCK == 0), "offset")
    plans["seed"] = step.rows.groups.records["seed"][rows["group"]].view(np.int64)
    plans["position"], plans["offset"] = rows["position"], rows["offset"]
    formats = (dtypes_in(column, job.count).tolist() for column in (step.params, step.m, step.masters))
    plans["in_c_order"] = list(map(loops.is_compact, *formats))


def plan_step(step: Step) -> Job:
    """Checks the table and the options."""
    _check_groups(step)
    require(not (step.grad_indices and step.zero_grads), "grad_indices")
    job = Job(*_columns(step))
    if step.compact:
        _place_noise(job, step)
    for row, indices in (step.grad_indices or {}).items():
        assert step.grads is not None, "it was checked"
        job.index(row, indices, step.grads, step.params, "grad_indices")
    set_clipping(job, step.clipping)
    record = job.record
    require(record.flags & NORM_CLIPS != NORM_CLIPS, "flags")
    require(record.limit >= 0, "max_value")
    require(record.max_norm >= 0, "max_norm")
    *_, steps, skipped_steps, skips_in_a_row = step.result.item()
    require(MAX_COUNT not in (steps, skipped_steps, skips_in_a_row), "result")
    record.flags |= SKIP_NONFINITE * step.skip_nonfinite | FLOAT_STEPS * step.rows.float_counts
    record.rows, record.groups = job.keep(step.rows.records), job.keep(step.rows.groups.records)
    record.multiplier, record.skip, record.result = step.grad_multiplier, step.skip, job.keep(step.result)
    record.knows_norm, record.known_norm = step.known_norm is not None, step.known_norm or 0
    record.needs_measure = record.flags & (NORM_CLIPS | SKIP_NONFINITE) != 0 and not record.knows_norm
    return job


def check_scalars(job: Job) -> None:
    record = job.record
    if record.knows_norm:
        require(
            not record.flags & (CLIP_VALUE | CLIP_TENSOR_NORM) and not record.known_norm < 0, "known_norm"
        )
    job.run(calls.check_scalars)
    require(not record.status, calls.SCALARS[record.fault_field], record.fault_row)


def _measuring_sweep(job: Job, step: Step, active_grads: Array) -> int:
    clamped_as = np.zeros(job.count, int)
    if step.clipping.value is not None:
        job.plans["multiplier"], job.plans["limit"] = step.grad_multiplier, step.clipping.value
        clamped_as = np.where(step.params.rows["dtype"] == FLOAT64, FLOAT64, FLOAT32)
    variants = zip(active_grads.tolist(), clamped_as.tolist(), strict=True)
    addresses = [grad and address_of_loop(loops.measure, grad, real) for grad, real in variants]
    return job.sweep(addresses, measures=True, columns=["grads"])


def _applying_sweep(job: Job, step: Step) -> int:
    columns = step.params, step.grads, step.m, step.masters, step.cast_out
    formats = list(zip(*(dtypes_in(column, job.count).tolist() for column in columns), strict=True))
    sparse = step.grad_indices or {}
    addresses = [
        address_of_loop(loops.update, param, grad, m, master, True)
        if (grad or copy) and row not in sparse
        else 0
        for row, (param, grad, m, master, copy) in enumerate(formats)
    ]
    for row in sparse:
        # The slices are clipped as they are summed, into a block of the arithmetic's precision.
        param, grad, m, master, _ = formats[row]
        real = full_precision(param)
        job.plans["combine"][row] = address_of_loop(loops.combine, real, grad, SCATTER_OPS.index("add"), True)
        addresses[row] = address_of_loop(loops.update, param, real, m, master, False)
    return job.sweep(addresses, fill=slices.fill_with_summed_slices if sparse else None)


def run_step(job: Job, step: Step, threads: Threads) -> None:
    record, tally = job.record, step.tally
    grads, copies = dtypes_in(step.grads, job.count), dtypes_in(step.cast_out, job.count)
    active_grads = grads if tally is None else np.where(tally.terms, grads, ABSENT)
    job.plans["updates"], job.plans["cast_dtype"] = active_grads != ABSENT, copies
    if step.zero_grads:
        job.plans["zeroes_grad"] = grads != ABSENT
    record.apply = _applying_sweep(job, step)
    if record.needs_measure and not step.is_measured:
        record.measure = _measuring_sweep(job, step, active_grads)
    if tally is not None:
        record.terms, record.batches = job.keep(tally.terms), job.keep(tally.batches)
    job.use_threads(threads)

    if step.reduce is None:
        job.measure_into(tally)
    else:
        job.measure_into(measures := step.measures_to_reduce())
        if record.measure:
            job.run_sweep(record.measure)
        record.measure, record.skip = 0, bool(step.reduce(measures)) or step.skip
    check_scalars(job)
    job.run(calls.step)
