"""Private: AdamWeightDecay's step inside `run`, on the XLA custom call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._engine import options as _options
from .._engine.results import SKIPS_BEFORE_WARNING, warn_of_skips
from .._variables import values
from .._variables.adam import AdamWeightDecay
from .._variables.reads import read_if_variable
from .._variables.slices import IndexedSlices, rows_in, with_float_rows
from .._variables.slots import Slots
from .._variables.values import DType, Shape
from .._variables.variable import Variable
from ..kernels.xla import operations
from ..kernels.xla.protocol import Clipping, Group, Leaf, Measuring, Step
from . import _collectives, _indexing, _variables
from ._rules import SUM
from ._trace import RunTrace


class StepResult(NamedTuple):
    """Like `fusestep.StepResult`, but traced, and a pytree so that `run` can return it."""

    grad_norm: jax.Array | None
    skipped: jax.Array


class Gradient(NamedTuple):
    """A checked gradient for a tensor of `shape`. With `coordinates`, `stored` holds only those rows."""

    stored: jax.Array
    coordinates: jax.Array | None
    shape: Shape

    def summed(self, dtype: DType) -> "Gradient":
        """Over the replicas."""
        stored = self.stored.astype(dtype)
        if self.coordinates is None:
            return self._replace(stored=_collectives.wide_sum(stored))
        coordinates, stored = _collectives.combine_entries(SUM, self.coordinates, stored)
        return Gradient(stored, coordinates, self.shape)

    def dense(self) -> jax.Array:
        """With a leading axis of 1, like a variable's share."""
        if self.coordinates is None:
            return self.stored[None]
        zeros = jnp.zeros((1, *self.shape), self.stored.dtype)
        total: jax.Array = _indexing.written("add", zeros, self.stored, self.coordinates)
        return total


def checked_gradient(trace: RunTrace, label: str, grad: Any, shape: Shape) -> Gradient:
    """`label` names the tensor that it is the gradient of."""
    name = f"the gradient of {label}"
    if isinstance(grad, IndexedSlices):
        coordinates, rows = rows_in(label, with_float_rows(grad), shape)
        rows = jnp.asarray(values.as_gradient(name, rows))
        trace.check_range(label, coordinates, shape)
        rows = jnp.where(_indexing.is_real(coordinates, rows.ndim), rows, 0)
        return Gradient(rows, jnp.asarray(coordinates), shape)
    array = values.as_gradient(name, read_if_variable(grad))
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but must have shape {shape}")
    return Gradient(jnp.asarray(array), None, shape)


class Skips:
    """Counts skipped steps in a row on the devices, and looks only when there could be enough to warn of."""

    def __init__(self, count: Variable) -> None:
        self.count = count
        self._runs_left, self._warned = SKIPS_BEFORE_WARNING, False

    def after_run(self) -> None:
        self._runs_left -= 1
        if self._runs_left > 0:
            return
        count, warned = int(self.count), self._warned
        self._warned = count >= SKIPS_BEFORE_WARNING
        self._runs_left = SKIPS_BEFORE_WARNING - (0 if self._warned else count)
        if self._warned and not warned:
            warn_of_skips(stacklevel=4)


def _count_skips(trace: RunTrace, optimizer: AdamWeightDecay, skipped: jax.Array) -> None:
    strategy = trace.strategy
    if (skips := strategy._skips.get(optimizer)) is None:
        skips = strategy._skips[optimizer] = Skips(_variables.zeros(strategy, "skips", (), np.int32))
    trace.store(skips.count, jnp.where(skipped, trace.share(skips.count) + 1, 0))
    trace.afterwards.append(skips.after_run)


def _slots(trace: RunTrace, optimizer: AdamWeightDecay, variables: Sequence[Variable]) -> list[Slots]:
    before = dict(optimizer._slots)
    trace.on_failure(lambda: setattr(optimizer, "_slots", before))
    if optimizer._iterations._strategy is None:  # the optimizer was made outside the scope
        trace.on_failure(_variables.adopt(optimizer._iterations, trace.strategy))
    return optimizer._slots_for(variables)


def _schedule(optimizer: AdamWeightDecay) -> Any:
    return optimizer._learning_rate if callable(optimizer._learning_rate) else None


def constant_rate(optimizer: Any) -> Any:
    """The operand for an optimizer whose rate is a number."""
    return np.asarray(optimizer._learning_rate, jax.dtypes.canonicalize_dtype(float))


def _rate(trace: RunTrace, optimizer: AdamWeightDecay, step: jax.Array) -> jax.Array:
    """A number is an operand, so that setting another compiles nothing."""
    schedule = _schedule(optimizer)
    rate = trace.scalar(optimizer, constant_rate) if schedule is None else read_if_variable(schedule(step))
    if not values.is_traced(rate):
        rate = _options.non_negative("learning_rate(step)", rate)
    elif rate.shape:
        raise TypeError(f"learning_rate(step) must be a number, but has shape {rate.shape}")
    trace.watch(optimizer, _schedule)
    return jnp.asarray(optimizer._settings.decayed(rate, step), float)


def _clipped_as_stored(grads: list[Gradient], clipping: Clipping) -> tuple[list[Gradient], Clipping, Any]:
    """Sparse gradients are clamped and measured before their duplicate rows are summed."""
    if all(grad.coordinates is None for grad in grads):
        return grads, clipping, None
    if (limit := clipping.value) is not None:
        grads = [grad._replace(stored=jnp.clip(grad.stored, -limit, limit)) for grad in grads]
    measuring = Measuring(tuple(grad.stored for grad in grads))
    measures = None if clipping.max_norm is None else operations.norm(measuring, replicas=True)
    return grads, clipping._replace(value=None), measures


def apply_gradients(
    trace: RunTrace, optimizer: AdamWeightDecay, pairs: Sequence[tuple[Any, Variable]]
) -> StepResult:
    _variables.check_backend("the optimizer", optimizer._backend)
    variables, settings = [variable for _, variable in pairs], optimizer._settings
    for variable in variables:
        trace.check_writable(variable)
    own = [checked_gradient(trace, variable._label, grad, variable.shape) for grad, variable in pairs]
    steps = trace.value(optimizer._iterations)
    rate = _rate(trace, optimizer, steps)

    summed = [grad.summed(values.full_precision(v.dtype)) for grad, v in zip(own, variables, strict=True)]
    summed, clipping, measures = _clipped_as_stored(summed, Clipping(*settings.clipping))
    state = tuple((slots.variable, *slots.state()) for slots in _slots(trace, optimizer, variables))
    decays = [settings.selection.rate_for(variable.name) for variable in variables]
    distinct, base = sorted(set(decays)), settings.group
    outcome = operations.update(
        Step(
            leaves=tuple(Leaf(*leaf) for leaf in jax.tree.map(trace.share, state)),
            grads=tuple(grad.dense() for grad in summed),
            groups=tuple(Group(rate, base.beta1, base.beta2, base.eps, x, keras_eps=True) for x in distinct),
            group_of=tuple(map(distinct.index, decays)),
            steps=steps,
            clipping=clipping,
            measures=measures,
        ),
        replicas=True,
    )
    for variable, value in zip(jax.tree.leaves(state), jax.tree.leaves(outcome.leaves), strict=True):
        trace.store(variable, value)
    trace.store(optimizer._iterations, outcome.steps[None])
    _count_skips(trace, optimizer, outcome.skipped)
    return StepResult(None if clipping.max_norm is None else outcome.grad_norm, outcome.skipped)
