"""Private: runs the specification over tables, rounding only what it stores. Slow, and meant for checking."""

import math
from collections.abc import Callable

import numpy as np

from . import reference, reference_compact
from .native import NativeBackend
from .protocol import Backend, Clipping, Context, Step
from .tables import Array, Measures, Tally, Tensors

_SCATTERS: dict[str, Callable[[Array, Array], Array]] = {
    "update": lambda x, update: update,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": lambda x, update: np.where(update < x, update, x),
    "max": lambda x, update: np.where(update > x, update, x),
}


def _optional(column: Tensors | None, row: int) -> Array | None:
    return None if column is None else column.view(row)


def _required(column: Tensors | None, row: int) -> Array:
    array = _optional(column, row)
    assert array is not None, "the table was checked"
    return array


def _all(column: Tensors) -> list[Array]:
    return [_required(column, row) for row in range(len(column))]


def _store(target: Array, value: Array, master: Array | None = None) -> None:
    if master is None:
        target[...] = reference.round_to(value, target.dtype)
    else:
        target[...], master[...] = reference.split_master(value, target.dtype)


def _load(x: Array, master: Array | None = None, scales: Array | None = None) -> Array:
    if scales is not None:
        return reference_compact.decode(x, scales)
    if master is not None and master.dtype == np.int8:
        return reference_compact.join_short_master(x, master)
    return reference.join_master(x, master)


def _store_state(
    target: Array, value: Array, noise: Array | None, master: Array | None = None, scales: Array | None = None
) -> None:
    """Without `noise`, it rounds to nearest."""
    words = reference_compact.NO_NOISE if noise is None else noise
    if scales is not None:
        target[...], scales[...] = reference_compact.encode(value, words, target.dtype)
    elif master is not None and master.dtype == np.int8:
        target[...], master[...] = reference_compact.split_short_master(value, words, target.dtype)
    elif noise is not None and master is None and target.dtype.name == "bfloat16":
        target[...] = reference_compact.to_bfloat16(value, noise, target.dtype)
    else:
        _store(target, value, master)


def _measure(measures: Measures, row: int, x: Array) -> None:
    measures.sum_squares[row], measures.largest[row] = reference.sum_squares(x), reference.largest(x)


def _multiplier(step: Step, row: int) -> float:
    return reference.round_scalar(step.grad_multiplier, _required(step.params, row).dtype)


def _unscaled(step: Step, row: int) -> Array:
    return reference.clip_by_value(
        reference.widen(_required(step.grads, row)) * _multiplier(step, row), step.clipping.value
    )


def _stays_finite(x: float, multiplier: float, dtype: reference.DType) -> bool:
    return math.isfinite(reference.round_scalar(reference.round_scalar(x, dtype) * multiplier, dtype))


def _norms(step: Step, rows: list[int]) -> tuple[float, dict[int, float], bool]:
    """The global norm, each row's norm, and whether anything but a clip calls for a skip."""
    dtypes = {row: param.dtype for row, param in enumerate(_all(step.params))}
    widest = np.dtype(np.float64 if np.float64 in dtypes.values() else np.float32)
    multiplier = abs(reference.round_scalar(step.grad_multiplier, widest))
    if step.known_norm is not None:
        finite = _stays_finite(step.known_norm, multiplier, widest)
        norm = multiplier * step.known_norm
        return norm, {}, not math.isfinite(norm) or (step.skip_nonfinite and not finite)

    measures, clamps = Measures(len(step.params)), step.clipping.value is not None
    for row in rows:
        _measure(measures, row, _required(step.grads, row))
        if clamps:
            measures.sum_squares[row] = reference.sum_squares(_unscaled(step, row))
    host_skips = step.reduce is not None and bool(step.reduce(measures))

    finite, norms = True, {}
    for row, dtype in dtypes.items():
        finite &= _stays_finite(measures.largest[row], _multiplier(step, row), dtype)
        if not clamps and not _stays_finite(measures.largest[row], 1, dtype):
            measures.sum_squares[row] += math.inf
        norms[row] = (1 if clamps else abs(_multiplier(step, row))) * math.sqrt(measures.sum_squares[row])
    norm = (1 if clamps else multiplier) * math.sqrt(measures.sum_squares.sum())
    return norm, norms, host_skips or (step.skip_nonfinite and not finite)


def _update(step: Step, row: int, norm: float, count: int) -> None:
    groups = step.rows.groups
    group = groups.groups[groups.group_of_row[row]]
    param, master = _required(step.params, row), _optional(step.masters, row)
    lr = reference.round_scalar(groups.rates[groups.group_of_row[row]], param.dtype)

    g = (
        _unscaled(step, row)
        * reference.clip_factor(norm, step.clipping.max_norm)
        * (-1 if group.maximize else 1)
    )
    if step.grad_indices and row in step.grad_indices:
        g, slices = np.zeros(param.shape), g
        np.add.at(g, step.grad_indices[row], slices)
    noise = None
    if step.compact:
        place = step.rows.records[row]
        key = reference_compact.noise_key(group.seed, int(place["position"]), count + 1)
        noise = reference_compact.noise(key, int(place["offset"]), param.shape)

    def advance(
        column: Tensors | None, scale_column: Tensors | None, rule: Callable[[Array], Array]
    ) -> Array:
        """The step goes on with the new moment as it was before rounding."""
        stored, scales = _required(column, row), _optional(scale_column, row)
        new = rule(_load(stored, scales=scales))
        if scales is None:
            new = reference.flush(new, param.dtype)
        _store_state(stored, new, noise, scales=scales)
        return new

    m = advance(step.m, step.m_scales, lambda old: reference.first_moment(old, g, group))
    v = advance(step.v, step.v_scales, lambda old: reference.second_moment(old, g, group))
    if group.amsgrad:
        v = advance(step.v_max, step.v_max_scales, lambda old: np.maximum(old, v))
    if lr != 0:
        _store_state(
            param, reference.new_weight(_load(param, master), m, v, count + 1, lr, group), noise, master
        )


class ReferenceBackend:
    """Shares the C library's checks, so that both refuse the same input."""

    def __init__(self, checker: Backend | None = None) -> None:
        self._checker = checker or NativeBackend(check_only=True)

    def check(self, context: Context, step: Step) -> None:
        self._checker.check(context, step)

    @np.errstate(all="ignore")
    def step(self, context: Context, step: Step) -> None:
        self.check(context, step)
        every_row = range(len(step.params))
        rows = [
            row
            for row in every_row
            if _optional(step.grads, row) is not None and (step.tally is None or step.tally.terms[row])
        ]
        norm, row_norms, objection = _norms(step, rows)
        has_norm = step.clipping.max_norm is not None
        skipped = step.skip or (has_norm and not math.isfinite(norm)) or objection

        if not skipped:
            counts = [int(step.rows.count(row)) for row in every_row]
            for row in rows:
                _update(step, row, norm if step.clipping.tensor_norm is None else row_norms[row], counts[row])
                step.rows.count(row)[...] = counts[row] + 1
        for row in every_row:
            if (out := _optional(step.cast_out, row)) is not None:
                _store(out, reference.widen(_required(step.params, row)))
            if step.zero_grads and (grad := _optional(step.grads, row)) is not None:
                grad[...] = 0
        if step.tally is not None:
            step.tally.clear()

        result = step.result
        result["skipped"], result["has_norm"], result["grad_norm"] = (
            skipped,
            has_norm,
            norm if has_norm else 0,
        )
        result["skipped_steps" if skipped else "steps"] += 1
        result["skips_in_a_row"] = result["skips_in_a_row"] + 1 if skipped else 0

    @np.errstate(all="ignore")
    def norm(self, context: Context, tensors: Tensors, measures: Measures | None) -> float:
        self._checker.norm(context, tensors, None)
        if measures is not None:
            for row, x in enumerate(_all(tensors)):
                _measure(measures, row, x)
        return reference.global_norm(_all(tensors))

    @np.errstate(all="ignore")
    def accumulate(
        self,
        context: Context,
        sums: Tensors,
        grads: Tensors,
        scale: float,
        overwrite: bool,
        tally: Tally | None,
    ) -> float:
        self._checker.accumulate(context, sums, grads, scale, overwrite, tally)
        for row, total in enumerate(_all(sums)):
            if overwrite or (tally is not None and tally.terms[row] == 0):
                total[...] = 0
            if (grad := grads.view(row)) is not None:
                _store(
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
    def clip(self, context: Context, tensors: Tensors, clipping: Clipping) -> float:
        self._checker.clip(context, tensors, clipping)
        global_norm = reference.global_norm(_all(tensors))
        for x in _all(tensors):
            per_tensor = clipping.tensor_norm is not None
            norm = reference.global_norm([x]) if per_tensor else global_norm
            factor = 1.0 if clipping.max_norm == math.inf else reference.clip_factor(norm, clipping.max_norm)
            # An infinite norm must show: as inf * 0 in the tensor that caused it, or else everywhere.
            if factor == 0 and math.isinf(norm) and not (per_tensor and math.isinf(reference.largest(x))):
                factor = math.nan
            _store(x, reference.clip_by_value(reference.widen(x), clipping.value) * factor)
        return global_norm

    @np.errstate(all="ignore")
    def scale(self, context: Context, tensors: Tensors, factor: float) -> None:
        self._checker.scale(context, tensors, factor)
        for x in _all(tensors):
            _store(x, reference.widen(x) * factor)

    @np.errstate(all="ignore")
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
        self._checker.cast(
            context, sources, targets, source_masters, target_masters, source_scales, target_scales
        )
        for row, (source, target) in enumerate(zip(_all(sources), _all(targets), strict=True)):
            value = _load(source, _optional(source_masters, row), _optional(source_scales, row))
            _store_state(target, value, None, _optional(target_masters, row), _optional(target_scales, row))

    @np.errstate(all="ignore")
    def gather(self, context: Context, source: Tensors, indices: Array, target: Tensors) -> None:
        self._checker.gather(context, source, indices, target)
        _store(_required(target, 0), reference.widen(_required(source, 0)[indices]))

    @np.errstate(all="ignore")
    def scatter(self, context: Context, target: Tensors, indices: Array, updates: Tensors, op: str) -> None:
        self._checker.scatter(context, target, indices, updates, op)
        x = _required(target, 0)
        for index, update in zip(indices, reference.widen(_required(updates, 0)), strict=True):
            _store(x[index, ...], _SCATTERS[op](reference.widen(x[index]), update))
