"""Private: the `Backend` protocol, on Numba. A call compiles only what it needs."""

import math

import numpy as np

from ..protocol import SCATTER_OPS, Clipping, Context, Step
from ..tables import ABSENT, FLOAT32, FLOAT64, INT8, Array, Measures, Tally, Tensors
from . import calls, loops, slices
from .compiling import compiled
from .dtype_sets import CODES, COMPACT_MASTERS, FLOATS, OPTIONAL, SCALES, WIDE_FLOATS
from .job import Column, Job, dtypes_in, require, require_all
from .loops import address_of_loop
from .records import MAX_COUNT, NORM_CLIPS, READ, READ_WRITE, SLICES, WRITE
from .step import check_scalars, plan_step, run_step, set_clipping

_MAX_OWNERS = 16  # a scatter's tasks, each of which reads all the indices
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


def _side(
    name: str, access: int, tensors: Tensors, masters: Tensors | None, scales: Tensors | None
) -> tuple[Column, Column, Column]:
    """The columns of a cast's source or target."""
    dtypes = tensors.rows["dtype"]
    allowed = FLOATS if scales is None else np.where(scales.rows["dtype"], CODES, FLOATS)
    return (
        Column(f"{name}s", tensors, access, allowed),
        Column(f"{name}_masters", masters, access, COMPACT_MASTERS[dtypes] | OPTIONAL),
        Column(f"{name}_scales", scales, access, SCALES[dtypes], f"{name}s"),
    )


def _dtype(column: Tensors) -> int:
    return int(column.rows["dtype"][0])


def _holds_zero(column: Tensors) -> bool:
    """By its bits, as the caller's floating-point mode may take a subnormal for zero."""
    x = column.view(0)
    assert x is not None, "it was checked"
    signed = x.view(f"i{x.itemsize}")
    return bool(not signed.all() or signed.min() == np.iinfo(signed.dtype).min)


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
        return float(job.record.norm)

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
        if tally is not None:
            require(tally.batches[0] < MAX_COUNT, "batches")
            require_all(tally.terms < MAX_COUNT, "terms")
        if self.check_only:
            return 0.0
        job.plans["multiplier"], job.plans["updates"] = scale, terms != ABSENT
        overwrites = np.full(job.count, overwrite)
        if tally is not None:
            overwrites = tally.terms == 0
            job.plans["idle"] = (terms == ABSENT) & ~overwrites
            job.record.terms, job.record.batches = job.keep(tally.terms), job.keep(tally.batches)
        variants = zip(totals, terms.tolist(), overwrites.tolist(), strict=True)
        job.record.apply = job.sweep(
            [_accumulating_loop(*v, tally is not None) for v in variants], measures=True
        )
        job.measure_into(tally)
        job.use_threads(context.threads)
        job.run(calls.accumulate)
        return float(job.record.norm)

    def _rewrite(self, context: Context, job: Job, tensors: Tensors) -> None:
        if self.check_only:
            return
        if job.record.flags & NORM_CLIPS:
            job.record.measure = _measuring_sweep(job, tensors, None)
        job.record.apply = job.sweep([address_of_loop(loops.clip, x) for x in tensors.rows["dtype"].tolist()])
        job.use_threads(context.threads)
        job.run(calls.clip)

    def clip(self, context: Context, tensors: Tensors, clipping: Clipping) -> float:
        job = Job(Column("tensors", tensors, READ_WRITE, FLOATS))
        set_clipping(job, clipping)
        require(job.record.flags.bit_count() == 1, "flags")
        require(job.record.limit >= 0 and job.record.max_norm >= 0, "threshold")
        self._rewrite(context, job, tensors)
        return float(job.record.norm)

    def scale(self, context: Context, tensors: Tensors, factor: float) -> None:
        job = Job(Column("tensors", tensors, READ_WRITE, FLOATS))
        job.record.multiplier = factor
        self._rewrite(context, job, tensors)

    def cast(
        self,
        context: Context,
        sources: Tensors,
        targets: Tensors,
        source_masters: Tensors | None,
        target_masters: Tensors | None,
        source_scales: Tensors | None = None,
        target_scales: Tensors | None = None,
    ) -> None:
        source, source_master, source_scale = _side("source", READ, sources, source_masters, source_scales)
        target, target_master, target_scale = _side("target", WRITE, targets, target_masters, target_scales)
        if source_masters or source_scales:
            # A compact source is decoded in float32.
            compact = dtypes_in(source_scales, len(sources)) | (
                dtypes_in(source_masters, len(sources)) == INT8
            )
            target = target._replace(dtypes=np.where(compact, target.dtypes & ~(1 << FLOAT64), target.dtypes))
        job = Job(source, source_master, source_scale, target, target_master, target_scale)
        if self.check_only:
            return
        operands = source, target, source_master, target_master, source_scale, target_scale
        formats = [dtypes_in(column.tensors, job.count).tolist() for column in operands[:4]]
        job.plans["in_c_order"] = list(map(loops.is_compact_cast, *formats))
        addresses = [address_of_loop(loops.cast, *dtypes) for dtypes in zip(*formats, strict=True)]
        sweep = job.sweep(addresses, columns=[column.name for column in operands])
        job.use_threads(context.threads)
        job.run_sweep(sweep)

    def gather(self, context: Context, source: Tensors, indices: Array, target: Tensors) -> None:
        job = Job(Column("targets", target, WRITE, FLOATS), Column("sources", source, READ, FLOATS | SLICES))
        job.index(0, indices, target, source, "indices")
        if self.check_only:
            return
        loop = address_of_loop(loops.cast, _dtype(source), _dtype(target), ABSENT, ABSENT)
        sweep = job.sweep([loop], columns=["sources", "targets"], fill=slices.fill_with_chosen_slices)
        job.use_threads(context.threads)
        job.run_sweep(sweep)

    def scatter(self, context: Context, target: Tensors, indices: Array, updates: Tensors, op: str) -> None:
        dtype = _dtype(target)
        job = Job(
            Column(
                "updates", updates, READ, 1 << dtype if FLOATS >> dtype & 1 else FLOATS | 1 << _dtype(updates)
            ),
            Column("targets", target, READ_WRITE, FLOATS | SLICES),
        )
        job.index(0, indices, updates, target, "indices")
        if not job.record.elements:
            return
        require(op != "div" or not _holds_zero(updates), "updates", 0)
        if self.check_only:
            return
        if op != "update":
            job.plans["combine"] = address_of_loop(loops.combine, dtype, dtype, SCATTER_OPS.index(op), False)
        job.use_threads(context.threads, task=slices.scatter_task)
        job.record.apply, job.record.owners = (
            compiled(slices.scatter_share).address,
            min(job.record.threads, _MAX_OWNERS),
        )
        job.run(slices.scatter)
