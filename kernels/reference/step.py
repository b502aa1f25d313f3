"""Private: the reference's step over a table: measure, decide and apply. Callers silence NumPy's warnings."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from .. import reference
from ..protocol import Step
from ..tables import Array, Measures, TracedGroup
from . import compact as reference_compact
from .storage import arrays, load, measure, optional, required, store


def _multiplier(step: Step, row: int) -> float:
    return reference.round_scalar(step.grad_multiplier, required(step.params, row).dtype)


def _unscaled(step: Step, row: int) -> Array:
    return reference.clip_by_value(
        reference.widen(required(step.grads, row)) * _multiplier(step, row), step.options.clipping.value
    )


def _stays_finite(x: float, multiplier: float, dtype: reference.DType) -> bool:
    return math.isfinite(reference.round_scalar(reference.round_scalar(x, dtype) * multiplier, dtype))


def _measures(step: Step, rows: list[int]) -> Measures:
    measures = Measures(len(step.params))
    for row in rows if step.known_norm is None else ():
        measure(measures, row, required(step.grads, row))
        if step.options.clipping.value is not None:
            measures.sum_squares[row] = reference.sum_squares(_unscaled(step, row))
    return measures


def _norms(step: Step, measures: Measures) -> tuple[float, dict[int, float], bool]:
    """The global norm, each row's norm, and whether anything but a clip calls for a skip."""
    dtypes = {row: param.dtype for row, param in enumerate(arrays(step.params))}
    widest = np.dtype(np.float64 if np.float64 in dtypes.values() else np.float32)
    multiplier = abs(reference.round_scalar(step.grad_multiplier, widest))
    if step.known_norm is not None:
        finite = _stays_finite(step.known_norm, multiplier, widest)
        norm = multiplier * step.known_norm
        return norm, {}, not math.isfinite(norm) or (step.options.skip_nonfinite and not finite)

    clamps = step.options.clipping.value is not None
    host_skips = step.reduce is not None and bool(step.reduce(measures))

    finite, norms = True, {}
    for row, dtype in dtypes.items():
        finite &= _stays_finite(measures.largest[row], _multiplier(step, row), dtype)
        if not clamps and not _stays_finite(measures.largest[row], 1, dtype):
            measures.sum_squares[row] += math.inf
        norms[row] = (1 if clamps else abs(_multiplier(step, row))) * math.sqrt(measures.sum_squares[row])
    norm = (1 if clamps else multiplier) * math.sqrt(measures.sum_squares.sum())
    return norm, norms, host_skips or (step.options.skip_nonfinite and not finite)


def _update_by_program(
    step: Step, row: int, group: TracedGroup, g: Array, number: int, noise: Array | None
) -> None:
    param, master, groups = required(step.params, row), optional(step.masters, row), step.rows.groups
    stored = [
        (optional(slot, row), optional(scales, row))
        for slot, scales in zip(step.slots, step.scales, strict=True)
    ]
    old = [None if values is None else load(values, scales=scales) for values, scales in stored]
    lr = groups.rates[groups.group_of_row[row]]
    weight, *new = group.program.in_float64(load(param, master), g, old, number, lr, group.values)
    kinds = [slot.kind for slot in group.slots]
    kept = zip(kinds, (x for x in new if x is not None), strict=True)
    state = [x if kind == "exact" else reference.flush(x, param.dtype) for kind, x in kept]
    if any(scales is not None for _, scales in stored):
        state = reference_compact.without_outliers(*state, kinds=kinds)
    targets = [(values, scales) for values, scales in stored if values is not None]
    for (values, scales), x in zip(targets, state, strict=True):
        store(values, x, noise, scales=scales)
    store(param, weight, noise, master)


def _update(step: Step, row: int, norm: float, count: int) -> None:
    groups = step.rows.groups
    group = groups.groups[groups.group_of_row[row]]
    param, master = required(step.params, row), optional(step.masters, row)
    lr = reference.round_scalar(groups.rates[groups.group_of_row[row]], param.dtype)

    sign = -1 if group.maximize else 1
    g = _unscaled(step, row) * reference.clip_factor(norm, step.options.clipping.max_norm) * sign
    if step.grad_indices and row in step.grad_indices:
        g = reference.sum_rows(g, step.grad_indices[row], len(param))
    noise = None
    if step.options.compact:
        place = step.rows.records[row]
        key = reference_compact.noise_key(group.seed, int(place["position"]), count + 1)
        noise = reference_compact.noise(key, int(place["offset"]), param.shape)

    if isinstance(group, TracedGroup):
        _update_by_program(step, row, group, g, count + 1, noise)
        return
    m_scales, v_scales, max_scales = (optional(column, row) for column in step.scales)

    def flushed(moment: Array) -> Array:
        """8-bit moments are flushed only as they are encoded."""
        return reference.flush(moment, param.dtype) if m_scales is None else moment

    def to_store(m: Array, v: Array) -> list[Array]:
        """Restarts the outliers of 8-bit moments. The weight's update uses the moments as they were."""
        return [m, v] if m_scales is None else reference_compact.without_outliers(m, v)

    stored_m, stored_v = required(step.slots[0], row), required(step.slots[1], row)
    m = flushed(reference.first_moment(load(stored_m, scales=m_scales), g, group))
    v = flushed(reference.second_moment(load(stored_v, scales=v_scales), g, group))
    kept_m, kept_v = to_store(m, v)
    store(stored_m, kept_m, noise, scales=m_scales)
    store(stored_v, kept_v, noise, scales=v_scales)
    if group.amsgrad:
        stored_max = required(step.slots[2], row)
        v = flushed(np.maximum(load(stored_max, scales=max_scales), v))
        store(stored_max, to_store(m, v)[1], noise, scales=max_scales)
    if lr != 0:
        store(param, reference.new_weight(load(param, master), m, v, count + 1, lr, group), noise, master)


@contextlib.contextmanager
def _only_listed_rows(step: Step, row: int) -> Iterator[None]:
    """Wraps an update. With lazy rows, it restores the rows that the gradient does not list."""
    groups, param = step.rows.groups, required(step.params, row)
    indices = (step.grad_indices or {}).get(row)
    if indices is None or not groups.groups[groups.group_of_row[row]].lazy_rows or not param.size:
        yield
        return
    others = np.setdiff1d(np.arange(len(param)), indices)
    state = [optional(column, row) for column in (step.params, step.masters, *step.slots)]
    scales = [optional(column, row) for column in step.scales]
    state += [blocks.reshape(len(param), -1) for blocks in scales if blocks is not None]
    before = [(array, array[others]) for array in state if array is not None]
    yield
    for array, rows in before:
        array[others] = rows


def _next_count(step: Step, count: int) -> int:
    """A float32 count stalls at 2^24, and so would the random bits. It goes round its binade instead."""
    if not (step.options.compact and step.rows.float_counts and count >= 2**24):
        return count + 1
    start = 1 << (count.bit_length() - 1)
    return start + (count + (start >> 23)) % start


def _record(result: Array, skipped: bool, norm: float | None) -> None:
    result["skipped"], result["has_norm"] = skipped, norm is not None
    result["grad_norm"] = 0 if norm is None else norm
    result["skipped_steps" if skipped else "steps"] += 1
    result["skips_in_a_row"] = result["skips_in_a_row"] + 1 if skipped else 0


def run(step: Step) -> bytes | None:
    """Does `Backend.step` for a table that has been checked."""
    every_row = range(len(step.params))
    rows = [
        row
        for row in every_row
        if optional(step.grads, row) is not None and (step.tally is None or step.tally.terms[row])
    ]
    measures = _measures(step, rows)
    squares = measures.sum_squares.tobytes() if step.needs_measures else None
    norm, row_norms, objection = _norms(step, measures)
    has_norm = step.options.clipping.max_norm is not None
    skipped = step.skip or (has_norm and not math.isfinite(norm)) or objection

    if not skipped:
        counts = [int(step.rows.count(row)) for row in every_row]
        for row in rows:
            its_norm = norm if step.options.clipping.tensor_norm is None else row_norms[row]
            with _only_listed_rows(step, row):
                _update(step, row, its_norm, counts[row])
            step.rows.count(row)[...] = _next_count(step, counts[row])
    for row in every_row:
        if (out := optional(step.cast_out, row)) is not None:
            store(out, reference.widen(required(step.params, row)))
        if step.options.zero_grads and (grad := optional(step.grads, row)) is not None:
            grad[...] = 0
    if step.tally is not None:
        step.tally.clear()
    _record(step.result, skipped, norm if has_norm else None)
    return squares
