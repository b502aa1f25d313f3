"""Private: the path through the C library, as XLA custom calls. csrc/hosts/xla/call.h is the other side.

It works in float64 and int64 whatever `jax_enable_x64` says, so trace and lower it under `jax.enable_x64`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...library import load
from ...native.abi import threshold
from ...rules import ADAMW_SLOTS
from ...tables import AMSGRAD, KERAS_EPS, RESULT
from .. import exact, measures
from ..protocol import NONFINITE, Accumulated, Measuring, Outcome, Scalar, XlaAccumulation, XlaStep, widest
from . import handlers

_MOST_AXES = 64  # of a fusestep_tensor


def _row(
    first: Any, grad: Any = None, slots: Sequence[Any] = (), master: Any = None, scales: Sequence[Any] = ()
) -> list[int | None]:
    """The columns of the attribute "table"."""
    absent = [None] * (len(ADAMW_SLOTS) - len(slots))
    return [first, grad, *slots, *absent, master, *scales, *absent]


class _Pointers(NamedTuple):
    """The entries of the attribute "pointers"."""

    measures: Any = None
    multiplier: Any = None
    counts: Any = None
    rates: Any = None
    settings: Any = None
    skip: Any = None
    result: Any = None


class _Buffers:
    """Numbers the buffers of one custom call."""

    def __init__(self) -> None:
        self._operands: list[jax.Array] = []
        self._results: list[jax.ShapeDtypeStruct] = []
        self._aliases: dict[int, int] = {}

    def read(self, array: jax.Array | None) -> int | None:
        if array is None:
            return None
        if array.ndim > _MOST_AXES:
            raise ValueError(
                f'the custom call takes at most {_MOST_AXES} axes, not {array.ndim}; pass backend="jnp"'
            )
        self._operands.append(array)
        return len(self._operands) - 1

    def write(self, shape: tuple[int, ...], dtype: Any) -> int:
        """Results are numbered downwards until the operands have been counted."""
        self._results.append(jax.ShapeDtypeStruct(shape, dtype))
        return -len(self._results)

    def modify(self, array: jax.Array | None) -> int | None:
        if array is None:
            return None
        self._aliases[len(self._operands)] = len(self._results)
        self.read(array)
        return self.write(array.shape, array.dtype)

    def _numbers(self, entries: Sequence[int | None]) -> np.ndarray[Any, Any]:
        operands = len(self._operands)
        return np.array([-1 if n is None else n if n >= 0 else operands + ~n for n in entries], np.int64)

    def call(self, kernel: str, rows: Sequence[Any], pointers: _Pointers, **attributes: Any) -> Any:
        """Returns a function from a tree of results' numbers to those results."""
        # XLA's fusion pass leaves a call with side effects alone. It would otherwise compare each operand
        # with each alias, over and over, in a time that grows with the cube of the number of leaves.
        results = jax.ffi.ffi_call(
            handlers.target(kernel), self._results, input_output_aliases=self._aliases, has_side_effect=True
        )(
            *self._operands,
            table=self._numbers([entry for row in rows for entry in row]),
            pointers=self._numbers(pointers),
            **attributes,
        )
        return lambda numbers: jax.tree.map(lambda number: results[~number], numbers)


def _float64(scalar: Scalar) -> jax.Array:
    return jnp.asarray(scalar).astype(jnp.float64)


def _settings(step: XlaStep) -> list[Scalar]:
    """The struct step_settings."""
    limits = step.clipping.value, step.clipping.max_norm
    thresholds = [x if isinstance(x, jax.Array) else threshold(x) for x in limits]
    seed_low, seed_high, _, offsets = step.noise or (0, 0, (), None)
    groups = [x for group in step.groups for x in (group.beta1, group.beta2, group.eps, group.weight_decay)]
    return [*thresholds, seed_low, seed_high, *groups, *(offsets or [0] * len(step.leaves))]


def has_traced_settings(step: XlaStep) -> bool:
    """Whether the step has operands that the C ABI takes by value, and so cannot leave on a device."""
    return not all(isinstance(setting, float | int) for setting in _settings(step))


def _options(step: XlaStep) -> np.ndarray[Any, Any]:
    """The struct step_options."""
    abi = load()
    flags = (
        abi.FUSESTEP_CLIP_VALUE * (step.clipping.value is not None)
        | abi.FUSESTEP_CLIP_TENSOR_NORM * (step.clipping.tensor_norm is not None)
        | abi.FUSESTEP_CLIP_GLOBAL_NORM * (step.clipping.global_norm is not None)
        | abi.FUSESTEP_SKIP_NONFINITE * step.skip_nonfinite
        | abi.FUSESTEP_COMPACT * (step.noise is not None)
    )
    phases = abi.FUSESTEP_STEP if step.measures is None else abi.FUSESTEP_STEP & ~abi.FUSESTEP_MEASURE
    amsgrad = len(step.leaves[0].slots) == len(ADAMW_SLOTS)
    group_flags = [KERAS_EPS * group.keras_eps | AMSGRAD * amsgrad for group in step.groups]
    positions = step.noise.positions if step.noise else range(len(step.leaves))
    return np.array([flags, phases, len(step.groups), *group_flags, *step.group_of, *positions], np.int64)


def _result_field(words: jax.Array, name: str) -> jax.Array:
    assert RESULT.fields is not None
    dtype, offset = RESULT.fields[name][:2]
    return jax.lax.bitcast_convert_type(words[offset // words.itemsize], dtype)


def update(step: XlaStep) -> Outcome:
    step, buffers = exact.joined(step), _Buffers()
    # Each group's rate is an operand, so the groups after the last one in use are left out.
    step = step._replace(groups=step.groups[: max(step.group_of) + 1])
    flat = tuple(leaf._replace(scales=jax.tree.map(jnp.ravel, leaf.scales)) for leaf in step.leaves)
    leaves = jax.tree.map(buffers.modify, flat)
    rows = [
        _row(leaf.param, buffers.read(grad), *leaf[1:]) for leaf, grad in zip(leaves, step.grads, strict=True)
    ]
    skip, known_measures = jnp.asarray(step.skip), None
    if step.measures is not None:
        # Only a flag survives a sum over shards, so it goes in as our own verdict, not as a magnitude.
        sum_squares = measures.sum_squares(step.measures)
        known_measures = jnp.stack([sum_squares, jnp.zeros_like(sum_squares)])
        skip |= step.skip_nonfinite & jnp.any(step.measures[..., NONFINITE] > 0)
    settings = _settings(step)
    traced = has_traced_settings(step)
    pointers = _Pointers(
        measures=buffers.modify(known_measures),
        multiplier=buffers.read(_float64(step.grad_multiplier)),
        counts=buffers.modify(step.steps.astype(jnp.int64)),
        rates=buffers.read(jnp.stack([_float64(group.lr) for group in step.groups])),
        settings=buffers.read(jnp.stack(list(map(_float64, settings))) if traced else None),
        skip=buffers.read(skip.astype(jnp.int32)),
        result=buffers.modify(jnp.zeros(RESULT.itemsize // 8, jnp.int64)),
    )
    attributes = {} if traced else {"settings": np.array(settings, np.float64)}
    results = buffers.call("update", rows, pointers, options=_options(step), **attributes)
    result = results(pointers.result)
    # Without a norm the library reports NaN, which would trip jax.debug_nans.
    grad_norm = 0 if step.clipping.max_norm is None else _result_field(result, "grad_norm")
    return Outcome(
        jax.tree.map(lambda new, old: new.reshape(old.shape), results(leaves), step.leaves),
        jnp.minimum(results(pointers.counts), np.iinfo(step.steps.dtype).max).astype(step.steps.dtype),
        jnp.asarray(grad_norm, widest(tuple(leaf.param for leaf in step.leaves))),
        _result_field(result, "steps") == 0,
    )


def norm(measuring: Measuring) -> jax.Array:
    """Without `clip_value`, which fusestep_norm lacks."""
    assert measuring.clip_value is None
    buffers = _Buffers()
    rows = [_row(buffers.read(tensor)) for tensor in measuring.tensors]
    pointers = _Pointers(measures=buffers.write((2, len(rows)), jnp.float64))
    return measures.encode(measuring, *buffers.call("norm", rows, pointers)(pointers.measures))


def accumulate(accumulation: XlaAccumulation) -> Accumulated:
    buffers = _Buffers()
    sums = tuple(map(buffers.modify, accumulation.sums))
    rows = [_row(total, buffers.read(grad)) for total, grad in zip(sums, accumulation.grads, strict=True)]
    pointers = _Pointers(
        measures=buffers.write((2, len(rows)), jnp.float64),
        multiplier=buffers.read(_float64(accumulation.scale)),
        counts=buffers.modify(jnp.full(len(rows), jnp.logical_not(accumulation.overwrite), jnp.int64)),
    )
    results = buffers.call("accumulate", rows, pointers)
    measuring = Measuring(accumulation.sums)
    return Accumulated(results(sums), measures.encode(measuring, *results(pointers.measures)))
