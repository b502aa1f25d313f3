"""Private: the C back end, through cffi, which releases the GIL for each call."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .library import ffi, load
from .protocol import SCATTER_OPS, Clipping, Context, Refusal, Status, Step
from .tables import GROUP, ROW, TENSOR, Array, Measures, Tally, Tensors


def new_struct(name: str, **fields: object) -> Any:
    return ffi.new(f"{name} *", {"size": ffi.sizeof(name), **fields})


def refusal(status: int, fault: Any) -> Refusal:
    field, other_field = (
        ffi.string(name).decode() if name else "" for name in (fault.field, fault.other_field)
    )
    return Refusal(Status(status), field, fault.index, other_field, fault.other_index, fault.dtypes)


def _typed(ctype: str, array: Array | None) -> Any:
    return ffi.NULL if array is None else ffi.from_buffer(f"{ctype}[]", array)


def table(name: str, **columns: Tensors | None) -> Any:
    """The arguments of a call, with its columns set. They must outlive it."""
    args = new_struct(name, stride=TENSOR.itemsize, count=len(next(iter(columns.values())) or ()))
    for field, column in columns.items():
        if column is not None:
            setattr(args, field, _typed("fusestep_tensor", column.rows))
    return args


def _attach(args: Any, measures: Measures | None) -> None:
    if measures is not None:
        args.sum_squares = _typed("double", measures.sum_squares)
        args.largest = _typed("double", measures.largest)


def _attach_tally(args: Any, tally: Tally | None) -> None:
    _attach(args, tally)
    if tally is not None:
        args.terms = _typed("int64_t", tally.terms)
        args.batches = _typed("int64_t", tally.batches)


def _index_pointers(indices: Mapping[int, Array], count: int) -> Any:
    pointers = ffi.new("int64_t *[]", count)
    for row, array in indices.items():
        pointers[row] = _typed("int64_t", array)
    return pointers


def _clip_flags(clipping: Clipping) -> int:
    lib = load()
    flags = lib.FUSESTEP_CLIP_VALUE, lib.FUSESTEP_CLIP_TENSOR_NORM, lib.FUSESTEP_CLIP_GLOBAL_NORM
    return sum(flag for flag, threshold in zip(flags, clipping, strict=True) if threshold is not None)


def step_args(step: Step) -> Any:
    """All but the scalars, the result and the measures, which lie wherever the tensors do."""
    lib, groups = load(), step.rows.groups
    args = table(
        "fusestep_adamw_args",
        params=step.params,
        grads=step.grads,
        m=step.m,
        v=step.v,
        v_max=step.v_max,
        masters=step.masters,
        cast_out=step.cast_out,
        m_scales=step.m_scales,
        v_scales=step.v_scales,
        v_max_scales=step.v_max_scales,
    )
    args.flags = (
        _clip_flags(step.clipping)
        | lib.FUSESTEP_SKIP_NONFINITE * step.skip_nonfinite
        | lib.FUSESTEP_ZERO_GRADS * step.zero_grads
        | lib.FUSESTEP_FLOAT_STEPS * step.rows.float_counts
        | lib.FUSESTEP_COMPACT * step.compact
    )
    args.rows, args.row_stride = _typed("fusestep_row", step.rows.records), ROW.itemsize
    args.groups, args.group_stride = _typed("fusestep_group", groups.records), GROUP.itemsize
    args.group_count = len(groups.records)
    args.max_value, args.max_norm = step.clipping.value or 0, step.clipping.max_norm or 0
    return args


def step_phases(step: Step) -> tuple[int, int]:
    """Those before `step.reduce`, and those after."""
    lib = load()
    # Accumulation measures the sums as stored, which is not what a clip by value leaves.
    measured = step.tally is not None and step.clipping.value is None
    before = lib.FUSESTEP_PLAN | (0 if measured else lib.FUSESTEP_MEASURE)
    after = lib.FUSESTEP_DECIDE | lib.FUSESTEP_APPLY
    return before, after


def clip_args(tensors: Tensors, clipping: Clipping) -> Any:
    args = table("fusestep_clip_args", tensors=tensors)
    args.flags = _clip_flags(clipping)
    args.threshold = clipping.max_norm if clipping.value is None else clipping.value
    return args


def cast_args(*columns: Tensors | None) -> Any:
    fields = "sources", "targets", "source_masters", "target_masters", "source_scales", "target_scales"
    return table("fusestep_cast_args", **dict(zip(fields, columns, strict=True)))


def call(
    lib: Any,
    context: Context,
    native: Any,
    function: Callable[..., int],
    first: Tensors,
    arguments: tuple[object, ...],
) -> None:
    """Gives the fusestep_context `native` its fault and a workspace that is large enough."""
    native.fault = fault = new_struct("fusestep_fault")

    def attempt() -> int:
        native.workspace, native.workspace_bytes = ffi.from_buffer(context.workspace), len(context.workspace)
        return function(*arguments, native)

    status = attempt() if len(context.workspace) else Status.SMALL_WORKSPACE
    if status == Status.SMALL_WORKSPACE:
        size = lib.fusestep_workspace_bytes(
            _typed("fusestep_tensor", first.rows), len(first), TENSOR.itemsize
        )
        # A malformed table has no size; any that holds its rows lets the call say what is wrong.
        context.workspace = np.empty(size or 1024 * (len(first) + 1), np.uint8)
        status = attempt()
    if status:
        raise refusal(status, fault)


class NativeBackend:
    def __init__(self, isa: int = 0, *, check_only: bool = False) -> None:
        self.isa = isa
        self.check_only = check_only

    def _call(
        self, context: Context, function: Callable[..., int], first: Tensors, *arguments: object
    ) -> None:
        native = new_struct("fusestep_context", isa=self.isa)
        native.flags = load().FUSESTEP_CHECK_ONLY * self.check_only
        native.num_threads, parallel_for, pool = context.threads
        if parallel_for:
            native.parallel_for, native.pool = (
                ffi.cast("fusestep_parallel_for", parallel_for),
                ffi.cast("void *", pool),
            )

        call(load(), context, native, function, first, arguments)

    def _run_phases(
        self, context: Context, step: Step, phases: int, measures: Measures | None = None
    ) -> None:
        args = step_args(step)
        # A struct does not keep alive what it points to, so these have names.
        scalars = ffi.new("double[]", [step.grad_multiplier, step.known_norm or 0])
        skip = ffi.new("int32_t *", step.skip)
        args.grad_multiplier, args.skip = scalars, skip
        args.known_norm = ffi.NULL if step.known_norm is None else scalars + 1
        args.result = _typed("fusestep_result", step.result)
        if step.grad_indices:
            args.grad_indices = _kept_alive = _index_pointers(step.grad_indices, len(step.params))
        _attach_tally(args, step.tally)
        _attach(args, measures)
        self._call(context, load().fusestep_adamw, step.params, args, phases)

    def check(self, context: Context, step: Step) -> None:
        NativeBackend(self.isa, check_only=True)._run_phases(context, step, load().FUSESTEP_STEP)

    def step(self, context: Context, step: Step) -> None:
        before, after = step_phases(step)
        if step.reduce is None:
            self._run_phases(context, step, before | after)
            return
        measures = Measures(len(step.params))
        if step.tally is not None:
            measures.sum_squares[:], measures.largest[:] = step.tally.sum_squares, step.tally.largest
        self._run_phases(context, step, before, measures)
        skip = bool(step.reduce(measures)) or step.skip
        self._run_phases(context, dataclasses.replace(step, skip=skip), after, measures)

    def norm(self, context: Context, tensors: Tensors, measures: Measures | None) -> float:
        args = table("fusestep_norm_args", tensors=tensors)
        args.norm = norm = ffi.new("double *")
        _attach(args, measures)
        self._call(context, load().fusestep_norm, tensors, args)
        return float(norm[0])

    def accumulate(
        self,
        context: Context,
        sums: Tensors,
        grads: Tensors,
        scale: float,
        overwrite: bool,
        tally: Tally | None,
    ) -> float:
        args = table("fusestep_accumulate_args", sums=sums, grads=grads)
        args.flags = load().FUSESTEP_OVERWRITE * overwrite
        scalars = ffi.new("double[]", [scale, 0])
        args.scale, args.norm = scalars, scalars + 1
        _attach_tally(args, tally)
        self._call(context, load().fusestep_accumulate, sums, args)
        return float(scalars[1])

    def clip(self, context: Context, tensors: Tensors, clipping: Clipping) -> float:
        args = clip_args(tensors, clipping)
        args.norm = norm = ffi.new("double *")
        self._call(context, load().fusestep_clip, tensors, args)
        return float(norm[0])

    def scale(self, context: Context, tensors: Tensors, factor: float) -> None:
        args = table("fusestep_scale_args", tensors=tensors)
        args.factor = _kept_alive = ffi.new("double *", factor)
        self._call(context, load().fusestep_scale, tensors, args)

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
        args = cast_args(sources, targets, source_masters, target_masters, source_scales, target_scales)
        self._call(context, load().fusestep_cast, sources, args)

    def gather(self, context: Context, source: Tensors, indices: Array, target: Tensors) -> None:
        args = table("fusestep_gather_args", targets=target, sources=source)
        args.indices = _kept_alive = _index_pointers({0: indices}, 1)
        self._call(context, load().fusestep_gather, target, args)

    def scatter(self, context: Context, target: Tensors, indices: Array, updates: Tensors, op: str) -> None:
        args = table("fusestep_scatter_args", updates=updates, targets=target)
        args.indices = _kept_alive = _index_pointers({0: indices}, 1)
        args.op = SCATTER_OPS.index(op)
        self._call(context, load().fusestep_scatter, updates, args)
