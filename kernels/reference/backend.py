"""Private: runs the specification over tables, rounding only what it stores. Slow, and meant for checking."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from .. import reference
from ..native.cpu import NativeBackend
from ..protocol import Clipping, Context, Step
from ..tables import Array, Measures, Tally, Tensors
from . import step as reference_step
from .storage import arrays, load, measure, optional, required, store

_SCATTERS: dict[str, Callable[[Array, Array], Array]] = {
    "update": lambda x, update: update,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": lambda x, update: np.where(update < x, update, x),
    "max": lambda x, update: np.where(update > x, update, x),
}


class ReferenceBackend:
    """Shares the C library's checks, so that both refuse the same input."""

    def __init__(self) -> None:
        self._checker = NativeBackend(check_only=True)

    def check(self, context: Context, step: Step) -> None:
        self._checker.check(context, step)

    @np.errstate(all="ignore")
    def step(self, context: Context, step: Step) -> bytes | None:
        self.check(context, step)
        return reference_step.run(step)

    @np.errstate(all="ignore")
    def norm(self, context: Context, tensors: Tensors, measures: Measures | None) -> float:
        self._checker.norm(context, tensors, None)
        if measures is not None:
            for row, x in enumerate(arrays(tensors)):
                measure(measures, row, x)
        return reference.global_norm(arrays(tensors))

    @np.errstate(all="ignore")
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
        self._checker.accumulate(context, sums, grads, scale, overwrite, tally, grad_indices)
        for row, total in enumerate(arrays(sums)):
            if overwrite or (tally is not None and tally.terms[row] == 0):
                total[...] = 0
            if (grad := grads.view(row)) is not None:
                if grad_indices and row in grad_indices:
                    grad = reference.sum_rows(grad.astype(total.dtype), grad_indices[row], len(total))
                store(
                    total,
                    reference.widen(total)
                    + reference.round_scalar(scale, total.dtype) * reference.widen(grad),
                )
            if tally is not None:
                tally.terms[row] += grad is not None
        if tally is not None:
            tally.batches += 1
        return self.norm(context, sums, tally)

    @np.errstate(all="ignore")
    def coalesce(
        self, context: Context, values: Tensors, indices: Array, sums: Tensors, keeps_repeats: bool
    ) -> Array:
        self._checker.coalesce(context, values, indices, sums, keeps_repeats)
        order, target = np.argsort(indices, kind="stable"), required(sums, 0)
        listed, places = np.unique(indices[order], return_inverse=True)
        if keeps_repeats:
            listed, places = indices[order], np.arange(len(indices))
        rows = required(values, 0)[order].astype(target.dtype)
        target[: len(listed)] = reference.sum_rows(rows, places, len(listed))
        return listed

    @np.errstate(all="ignore")
    def clip(self, context: Context, tensors: Tensors, clipping: Clipping) -> float:
        self._checker.clip(context, tensors, clipping)
        global_norm = reference.global_norm(arrays(tensors))
        for x in arrays(tensors):
            per_tensor = clipping.tensor_norm is not None
            norm = reference.global_norm([x]) if per_tensor else global_norm
            factor = 1.0 if clipping.max_norm == math.inf else reference.clip_factor(norm, clipping.max_norm)
            # An infinite norm must show: as inf * 0 in the tensor that caused it, or else everywhere.
            if factor == 0 and math.isinf(norm) and not (per_tensor and math.isinf(reference.largest(x))):
                factor = math.nan
            store(x, reference.clip_by_value(reference.widen(x), clipping.value) * factor)
        return global_norm

    @np.errstate(all="ignore")
    def scale(self, context: Context, tensors: Tensors, factor: float) -> None:
        self._checker.scale(context, tensors, factor)
        for x in arrays(tensors):
            store(x, reference.widen(x) * factor)

    @np.errstate(all="ignore")
    def cast(self, context: Context, sources: Tensors, targets: Tensors, *companions: Tensors | None) -> None:
        self._checker.cast(context, sources, targets, *companions)
        source_masters, target_masters, source_scales, target_scales = companions or (None,) * 4
        for row, (source, target) in enumerate(zip(arrays(sources), arrays(targets), strict=True)):
            value = load(source, optional(source_masters, row), optional(source_scales, row))
            store(target, value, None, optional(target_masters, row), optional(target_scales, row))

    @np.errstate(all="ignore")
    def gather(self, context: Context, source: Tensors, indices: Array, target: Tensors) -> None:
        self._checker.gather(context, source, indices, target)
        store(required(target, 0), reference.widen(required(source, 0)[indices]))

    @np.errstate(all="ignore")
    def scatter(self, context: Context, target: Tensors, indices: Array, updates: Tensors, op: str) -> None:
        self._checker.scatter(context, target, indices, updates, op)
        x = required(target, 0)
        for index, update in zip(indices, reference.widen(required(updates, 0)), strict=True):
            store(x[index, ...], _SCATTERS[op](reference.widen(x[index]), update))
