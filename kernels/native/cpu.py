"""Private: the C back end on the CPU, through cffi, which releases the GIL for each call."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..library import ffi, load
from ..protocol import SCATTER_OPS, Clipping, Context, Step
from ..tables import Array, Measures, Tally, Tensors
from . import abi
from .abi import APPLY, DECIDE, MEASURE, NULL, buffer_of, pointer, table

_NO_TALLY = (NULL,) * 4
_INTEGERS, _INTEGER_POINTERS = ffi.typeof("int64_t[]"), ffi.typeof("int64_t *[]")


def _measure_pointers(measures: Measures | None) -> tuple[Any, Any]:
    if measures is None:
        return NULL, NULL
    return buffer_of("double", measures.sum_squares), buffer_of("double", measures.largest)


def _index_pointers(indices: Mapping[int, Array], count: int) -> Any:
    pointers = ffi.new(_INTEGER_POINTERS, count)
    for row, array in indices.items():
        pointers[row] = ffi.from_buffer(_INTEGERS, array)
    return pointers


class _PreparedStep:
    """A step's struct, filled in once, and the memory that the struct points to."""

    __slots__ = ("args", "function", "indices", "known_norm", "measures", "multiplier", "skip", "struct")

    def __init__(self, step: Step, function: Callable[..., int], struct: Any) -> None:
        self.function, self.struct = function, struct
        self.args = args = ffi.cast("fusestep_adamw_args *", struct)
        self.multiplier, self.known_norm = ffi.new("double *"), ffi.new("double *")
        args.grad_multiplier = self.multiplier
        args.skip = self.skip = ffi.new("int32_t *")
        args.result = buffer_of("fusestep_result", step.result)
        self.measures = Measures(len(step.params))
        args.sum_squares, args.largest = _measure_pointers(self.measures)
        _, _, args.terms, args.batches = _NO_TALLY if step.tally is None else step.tally.pointers
        self.indices = NULL


class _Coalescing:
    """The struct of fusestep_coalesce for one row, and the memory that it points to."""

    __slots__ = ("args", "count", "indices", "room")

    def __init__(self, values: Tensors) -> None:
        self.indices, self.room, self.count = map(ffi.new, ("int64_t **", "int64_t **", "int64_t *"))
        self.args = table("fusestep_coalesce_args", 0, values, NULL, self.indices, self.room, self.count)


class NativeBackend:
    def __init__(self, isa: int = 0, *, check_only: bool = False) -> None:
        self.isa = isa
        self._flags = abi.CHECK_ONLY * check_only

    @functools.cached_property
    def _lib(self) -> Any:
        return load()

    def _call(
        self, context: Context, function: Callable[..., int], first: Tensors, *arguments: object
    ) -> None:
        native = context.native
        native.isa, native.flags = self.isa, self._flags
        abi.call(self._lib, context, function, first, arguments)

    def _step_call(self, step: Step) -> tuple[Callable[..., int], Any]:
        """The C function of the step's rule, and its struct, which starts with a fusestep_adamw_args."""
        if step.rows.groups.are_traced:
            return self._lib.fs_traced_step, abi.traced_args(step)
        return self._lib.fusestep_adamw, abi.adamw_args(step)

    def _prepare(self, step: Step) -> _PreparedStep:
        """Gives the step's struct, with the fields that change from run to run brought up to date."""
        prepared: _PreparedStep | None = step.prepared
        if prepared is None:
            prepared = step.prepared = _PreparedStep(step, *self._step_call(step))
        prepared.multiplier[0], prepared.skip[0] = step.grad_multiplier, step.skip
        if step.known_norm is None:
            prepared.args.known_norm = NULL
        else:
            prepared.args.known_norm, prepared.known_norm[0] = prepared.known_norm, step.known_norm
        if step.grad_indices or prepared.indices:
            indices = _index_pointers(step.grad_indices, len(step.params)) if step.grad_indices else NULL
            prepared.args.grad_indices = prepared.indices = indices
        return prepared

    def check(self, context: Context, step: Step) -> None:
        prepared, phases = self._prepare(step), abi.PLAN | MEASURE | DECIDE | APPLY
        checker = NativeBackend(check_only=True)
        checker._call(context, prepared.function, step.params, prepared.struct, phases)

    def step(self, context: Context, step: Step) -> bytes | None:
        prepared, phases = self._prepare(step), abi.plan_phase(context, step)
        function, measures, tally = prepared.function, prepared.measures, step.tally
        if tally is None and step.reduce is None:
            self._call(context, function, step.params, prepared.struct, phases | MEASURE | DECIDE | APPLY)
            squares = measures.sum_squares.tobytes() if step.needs_measures else None
        else:
            if tally is not None and step.is_measured:
                measures.both[...] = np.where(tally.terms, tally.both, 0)
            else:
                phases |= MEASURE
            if phases:
                self._call(context, function, step.params, prepared.struct, phases)
            # The measures are copied now, since `reduce` changes them and deciding empties those of sums.
            squares = measures.sum_squares.tobytes() if step.needs_measures else None
            if step.reduce is not None and step.reduce(measures):
                prepared.skip[0] = True
            self._call(context, function, step.params, prepared.struct, DECIDE | APPLY)
        # A sparse gradient's plan does not hold for the dense one that may follow.
        context.planned = None if step.grad_indices else step
        return squares

    def norm(self, context: Context, tensors: Tensors, measures: Measures | None) -> float:
        args = table("fusestep_norm_args", 0, tensors, *_measure_pointers(measures), context.scalar)
        self._call(context, self._lib.fusestep_norm, tensors, args)
        norm: float = context.scalar[0]
        return norm

    def accumulate(
        self,
        context: Context,
        sums: Tensors,
        grads: Tensors,
        scale: float,
        overwrite: bool,
        tally: Tally | None,
        grad_indices: Mapping[int, Array] | None = None,
    ) -> float:
        # The call has read the scale by the time that it writes the norm in the same place.
        scalar = context.scalar
        scalar[0] = scale
        squares, largest, terms, batches = _NO_TALLY if tally is None else tally.pointers
        fields = grads.pointer, scalar, squares, largest, scalar, terms, batches
        pointers = _index_pointers(grad_indices, len(sums)) if grad_indices else NULL
        args = table("fusestep_accumulate_args", abi.OVERWRITE * overwrite, sums, *fields, pointers)
        self._call(context, self._lib.fusestep_accumulate, sums, args)
        norm: float = scalar[0]
        return norm

    def coalesce(
        self, context: Context, values: Tensors, indices: Array, sums: Tensors, keeps_repeats: bool
    ) -> Array:
        room, call = np.empty(3 * len(indices), np.int64), context.coalescing
        if call is None:
            call = context.coalescing = _Coalescing(values)
        args = call.args
        args.flags, args.values, args.sums = abi.KEEP_REPEATS * keeps_repeats, values.pointer, sums.pointer
        call.indices[0], call.room[0] = ffi.from_buffer(_INTEGERS, indices), ffi.from_buffer(_INTEGERS, room)
        self._call(context, self._lib.fusestep_coalesce, values, args)
        return room[: call.count[0]]

    def clip(self, context: Context, tensors: Tensors, clipping: Clipping) -> float:
        context.scalar[0] = 0
        self._call(
            context, self._lib.fusestep_clip, tensors, abi.clip_args(tensors, clipping, context.scalar)
        )
        norm: float = context.scalar[0]
        return norm

    def scale(self, context: Context, tensors: Tensors, factor: float) -> None:
        context.scalar[0] = factor
        args = table("fusestep_scale_args", 0, tensors, context.scalar)
        self._call(context, self._lib.fusestep_scale, tensors, args)

    def cast(self, context: Context, sources: Tensors, targets: Tensors, *companions: Tensors | None) -> None:
        args = table("fusestep_cast_args", 0, sources, targets.pointer, *map(pointer, companions))
        self._call(context, self._lib.fusestep_cast, sources, args)

    def gather(self, context: Context, source: Tensors, indices: Array, target: Tensors) -> None:
        pointers = _index_pointers({0: indices}, 1)
        args = table("fusestep_gather_args", 0, target, source.pointer, pointers)
        self._call(context, self._lib.fusestep_gather, target, args)

    def scatter(self, context: Context, target: Tensors, indices: Array, updates: Tensors, op: str) -> None:
        pointers = _index_pointers({0: indices}, 1)
        args = table("fusestep_scatter_args", 0, updates, target.pointer, pointers, SCATTER_OPS.index(op))
        self._call(context, self._lib.fusestep_scatter, updates, args)
