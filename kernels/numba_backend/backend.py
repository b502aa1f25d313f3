"""Private: the `Backend` protocol, on Numba. A call compiles only what it needs."""

import math

import numpy as np

from ..protocol import Clipping, Context, Step
from ..tables import ABSENT, FLOAT32, Measures, Tally, Tensors
from . import calls, loops
from .dtype_sets import FLOATS, MASTERS, OPTIONAL, WIDE_FLOATS
from .job import Column, Job, dtypes_in, require
from .loops import address_of_loop
from .records import NORM_CLIPS, READ, READ_WRITE, WRITE
from .step import check_scalars, plan_step, run_step, set_clipping

_FLOAT32_OVERFLOW = (2 - 2.0**-24) * 2.0**127  # the least that rounds to infinity


def _measuring_sweep(job: Job, tensors: Tensors, measures: Measures | None) -> int:
    job.measure_into(measures)
    dtypes = tensors.rows["dtype"].tolist()
    return job.sweep([address_of_loop(loops.measure, dtype, ABSENT) for dtype in dtypes], measures=True)


def _accumulating_loop(total: int, term: int, overwrites: bool, tallied: bool) -> int:
    if term or (overwrites and not tallied):
        return address_of_loop(loops.accumulate, total, term, overwrites)
    # A tally already has the measures of a sum that stays as it is.
    return 0 if tallied else address_of_loop(loops.measure, total, ABSENT)


class NumbaBackend:
    def __init__(self, *, check_only: bool = False) -> None:
        self.check_only = check_only

    def check(self, context: Context, step: Step) -> None:
        check_scalars(plan_step(step))

    def step(self, context: Context, step: Step) -> None:
        run_step(plan_step(step), step, context.threads)

    def norm(self, context: Context, tensors: Tensors, measures: Measures | None) -> float:
        job = Job(Column("tensors", tensors, READ, FLOATS))
        if not self.check_only:
            job.use_threads(context.threads)
            job.run_sweep(_measuring_sweep(job, tensors, measures))
        return float(job.call.norm)

    def accumulate(
        self,
        context: Context,
        sums: Tensors,
        grads: Tensors,
        scale: float,
        overwrite: bool,
        tally: Tally | None,
    ) -> float:
        require(tally is None or not overwrite, "terms")
        job = Job(
            Column("sums", sums, READ_WRITE, WIDE_FLOATS), Column("grads", grads, READ, FLOATS | OPTIONAL)
        )
        totals, terms = sums.rows["dtype"].tolist(), grads.rows["dtype"]
        require(not totals or abs(scale) < (_FLOAT32_OVERFLOW if FLOAT32 in totals else math.inf), "scale")
        if self.check_only:
            return 0.0
        job.plans["multiplier"], job.plans["updates"] = scale, terms != ABSENT
        overwrites = np.full(job.count, overwrite)
        if tally is not None:
            overwrites = tally.terms == 0
            job.plans["idle"] = (terms == ABSENT) & ~overwrites
            job.call.terms, job.call.batches = job.keep(tally.terms), job.keep(tally.batches)
        variants = zip(totals, terms.tolist(), overwrites.tolist(), strict=True)
        job.call.apply = job.sweep(
            [_accumulating_loop(*v, tally is not None) for v in variants], measures=True
        )
        job.measure_into(tally)
        job.use_threads(context.threads)
        job.run(calls.accumulate)
        return float(job.call.norm)

    def _rewrite(self, context: Context, job: Job, tensors: Tensors) -> None:
        if self.check_only:
            return
        if job.call.flags & NORM_CLIPS:
            job.call.measure = _measuring_sweep(job, tensors, None)
        job.call.apply = job.sweep([address_of_loop(loops.clip, x) for x in tensors.rows["dtype"].tolist()])
        job.use_threads(context.threads)
        job.run(calls.clip)

    def clip(self, context: Context, tensors: Tensors, clipping: Clipping) -> float:
        job = Job(Column("tensors", tensors, READ_WRITE, FLOATS))
        set_clipping(job, clipping)
        require(job.call.flags.bit_count() == 1, "flags")
        require(job.call.limit >= 0 and job.call.max_norm >= 0, "threshold")
        self._rewrite(context, job, tensors)
        return float(job.call.norm)

    def scale(self, context: Context, tensors: Tensors, factor: float) -> None:
        job = Job(Column("tensors", tensors, READ_WRITE, FLOATS))
        job.call.multiplier = factor
        self._rewrite(context, job, tensors)

    def cast(
        self,
        context: Context,
        sources: Tensors,
        targets: Tensors,
        source_masters: Tensors | None,
        target_masters: Tensors | None,
    ) -> None:
        job = Job(
            Column("sources", sources, READ, FLOATS),
            Column("targets", targets, WRITE, FLOATS),
            Column("source_masters", source_masters, READ, MASTERS[sources.rows["dtype"]] | OPTIONAL),
            Column("target_masters", target_masters, WRITE, MASTERS[targets.rows["dtype"]] | OPTIONAL),
        )
        if self.check_only:
            return
        variants = zip(
            *(dtypes_in(column.tensors, job.count).tolist() for column in job.columns), strict=True
        )
        sweep = job.sweep([address_of_loop(loops.cast, *dtypes) for dtypes in variants])
        job.use_threads(context.threads)
        job.run_sweep(sweep)
