"""Private: the C back end on the CPU, through cffi, which releases the GIL for each call."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ..library import ffi, load
from ..protocol import SCATTER_OPS, Clipping, Context, Step
from ..tables import Array, Measures, Tally, Tensors
from .abi import buffer_of, call, cast_args, clip_args, new_struct, step_args, step_phases, table


def _attach(args: Any, measures: Measures | None) -> None:
    if measures is not None:
        args.sum_squares = buffer_of("double", measures.sum_squares)
        args.largest = buffer_of("double", measures.largest)


def _attach_tally(args: Any, tally: Tally | None) -> None:
    _attach(args, tally)
    if tally is not None:
        args.terms = buffer_of("int64_t", tally.terms)
        args.batches = buffer_of("int64_t", tally.batches)


def _index_pointers(indices: Mapping[int, Array], count: int) -> Any:
    pointers = ffi.new("int64_t *[]", count)
    for row, array in indices.items():
        pointers[row] = buffer_of("int64_t", array)
    return pointers


class NativeBackend:
    def __init__(self, isa: int = 0, *, check_only: bool = False) -> None:
        self.isa = isa
        self.check_only = check_only

    def _call(
        self, context: Context, function: Callable[..., int], first: Tensors, *arguments: object
    ) -> None:
        self._call_in(new_struct("fusestep_context", isa=self.isa), context, function, first, arguments)

    def _call_in(
        self,
        native: Any,
        context: Context,
        function: Callable[..., int],
        first: Tensors,
        arguments: tuple[object, ...],
    ) -> None:
        """`native` is a fusestep_context that has only its size and its `isa`."""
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
        args.result = buffer_of("fusestep_result", step.result)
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
        measures = step.measures_to_reduce()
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
