"""Private: the optimizer's step and the accumulator's sums inside `run`, on the XLA primitives."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._engine.results import SKIPS_BEFORE_WARNING, warn_of_skips
from .._variables import rates, replicas, values
from .._variables.adam import AdamWeightDecay
from .._variables.reads import read_if_variable
from .._variables.slices import IndexedSlices, rows_in, with_float_rows
from .._variables.slots import kernel_operands
from .._variables.values import DType, Shape
from .._variables.variable import Variable
from ..kernels.xla import operations
from ..kernels.xla import protocol as xla
from . import _collectives, _indexing
from ._rules import SUM
from ._trace import RunTrace


class TracedStepResult(NamedTuple):
    """Like `fusestep.StepResult`, but traced, and a pytree so that `run` can return it."""

    grad_norm: jax.Array | None
    skipped: jax.Array


class Gradient(NamedTuple):
    """A checked gradient for a tensor of `shape`. With `coordinates`, `stored` holds only those rows."""

    stored: jax.Array
    coordinates: jax.Array | None
    shape: Shape

    def astype(self, dtype: DType) -> "Gradient":
        return self._replace(stored=self.stored.astype(dtype))

    def summed(self) -> "Gradient":
        """The sum over the replicas."""
        if self.coordinates is None:
            return self._replace(stored=_collectives.wide_sum(self.stored))
        coordinates, stored = _collectives.combine_entries(SUM, self.coordinates, self.stored)
        return Gradient(stored, coordinates, self.shape)

    def dense(self) -> jax.Array:
        """The whole gradient, with a leading axis of 1 like a variable's share."""
        if self.coordinates is None:
            return self.stored[None]
        zeros = jnp.zeros((1, *self.shape), self.stored.dtype)
        total: jax.Array = _indexing.written("add", zeros, self.stored, self.coordinates)
        return total


class SkipCounter:
    """The devices count the skips in a row. The host waits for them only when there could be enough."""

    def __init__(self, placement: replicas.Placement) -> None:
        self.count = placement.new_state("skips", (), np.int32)
        self._launches_left, self._warned = SKIPS_BEFORE_WARNING, False

    def after_launch(self) -> None:
        self._launches_left -= 1
        if self._launches_left > 0:
            return
        count, warned = int(self.count), self._warned
        self._warned = count >= SKIPS_BEFORE_WARNING
        self._launches_left = SKIPS_BEFORE_WARNING - (0 if self._warned else count)
        if self._warned and not warned:
            warn_of_skips(stacklevel=4)


def _operand(scalar: Any) -> jax.Array:
    """An array stays out of the lowered text, so that another Python number needs no other executable."""
    return jnp.asarray(scalar if values.is_traced(scalar) else np.full(1, scalar), float).reshape(())


def _clipped_as_stored(request: xla.XlaStep, grads: Sequence[Gradient]) -> xla.XlaStep:
    """Gives `request` its gradients. Sparse ones are clipped before their duplicate rows are summed."""
    if any(grad.coordinates is not None for grad in grads):
        if request.needs_measures:
            measuring = request._replace(grads=tuple(grad.stored for grad in grads)).measuring
            request = request._replace(measures=operations.norm(measuring, replicas=True))
        if (limit := request.clipping.value) is not None:
            scaled = (grad.stored * jnp.asarray(request.grad_multiplier, grad.stored.dtype) for grad in grads)
            grads = [
                x._replace(stored=jnp.clip(y, -limit, limit)) for x, y in zip(grads, scaled, strict=True)
            ]
            request = request._replace(clipping=request.clipping._replace(value=None), grad_multiplier=1.0)
    return request._replace(grads=tuple(grad.dense() for grad in grads))


class TrainingTrace(RunTrace):
    """The trace of a `run`, with what optimizers and accumulators ask of a `replicas.Replica`."""

    def gradient(self, variable: Variable, grad: Any) -> Gradient:
        """`grad`, checked against the variable that it is the gradient of."""
        label, shape = variable._label, variable.shape
        name = f"the gradient of {label}"
        if isinstance(grad, IndexedSlices):
            coordinates, rows = rows_in(label, with_float_rows(grad), shape)
            rows = jnp.asarray(values.as_gradient(name, rows))
            self.check_range(label, coordinates, shape)
            rows = jnp.where(_indexing.is_real(coordinates, rows.ndim), rows, 0)
            return Gradient(rows, jnp.asarray(coordinates), shape)
        array = values.as_gradient(name, read_if_variable(grad))
        if array.shape != shape:
            raise ValueError(f"{name} has shape {array.shape}, but must have shape {shape}")
        return Gradient(jnp.asarray(array), None, shape)

    def sum_gradients(self, grads: Sequence[Any]) -> Sequence[Any]:
        arrays = [
            with_float_rows(grad)
            if _collectives.is_slices(grad)
            else values.as_gradient("a gradient", read_if_variable(grad))
            for grad in grads
        ]
        return list(_collectives.all_reduce(SUM, arrays))

    def accumulate(self, terms: Sequence[tuple[Variable, Any]], count: Variable) -> None:
        self.check_writable(count)
        dense = []
        for total, grad in terms:
            term = self.gradient(total, grad)
            # The kernel widens a dense gradient as it reads it.
            is_read_as_is = term.coordinates is None and term.stored.dtype.itemsize <= total.dtype.itemsize
            dense.append((term if is_read_as_is else term.astype(total.dtype)).dense())
        if terms:
            request = xla.XlaAccumulation(tuple(self.share(total) for total, _ in terms), tuple(dense))
            for (total, _), new in zip(
                terms, operations.accumulate(request, replicas=True).sums, strict=True
            ):
                self.store(total, new)
        self.store(count, self.share(count) + 1)

    def _states(self, optimizer: AdamWeightDecay, variables: Sequence[Variable]) -> list[tuple[Any, ...]]:
        """Each variable with its slots. Any state that the optimizer lacks on the replicas is made."""
        settings, slots = optimizer._settings, optimizer._slots
        replicas.check_backend("the optimizer", optimizer._backend)
        if settings.lazy_rows:
            raise ValueError(
                "lazy_rows=True works only on the host, since a step on replicas moves every row; make the "
                "variables outside the strategy's scope, or leave lazy_rows off"
            )
        for variable in variables:
            self.check_writable(variable)
        if slots.iterations._placement is None:  # the optimizer was made outside the scope
            self.on_failure(functools.partial(setattr, optimizer, "_skips", None))
            self.on_failure(self.placement.adopt(slots.iterations))
        if settings.skip_nonfinite or settings.clipping.max_norm is not None:
            optimizer._skips = optimizer._skips or SkipCounter(self.placement)
            self.launch_checks.append(optimizer._skips.after_launch)
        self.on_failure(functools.partial(slots.drop, slots.unseen(variables)))
        return list(map(kernel_operands, variables, slots.get_or_make(variables)))

    def step(
        self,
        optimizer: AdamWeightDecay,
        variables: Sequence[Variable],
        grads: Sequence[Any],
        multiplier: Any,
        sums: bool,
    ) -> TracedStepResult:
        settings, iterations = optimizer._settings, optimizer.iterations
        states, arithmetic = self._states(optimizer, variables), rates.arithmetic_of(variables)
        count = self.value(iterations)
        rate = _operand(settings.decayed(optimizer._rate.on_replicas(self, count, arithmetic), count))
        multiplier = rates.replica_multiplier(self, multiplier, arithmetic)
        checked = [
            self.gradient(variable, grad).astype(values.full_precision(variable.dtype))
            for variable, grad in zip(variables, grads, strict=True)
        ]
        if sums:
            checked = [grad.summed() for grad in checked]
        own_decays = [settings.weight_decay_for(variable.name) for variable in variables]
        decays = sorted(set(own_decays))
        request = xla.XlaStep(
            leaves=tuple(xla.adamw_leaf(*state) for state in jax.tree.map(self.share, states)),
            grads=(),
            groups=tuple(
                xla.XlaGroup(rate, settings.beta_1, settings.beta_2, settings.epsilon, decay, keras_eps=True)
                for decay in decays
            ),
            group_of=tuple(map(decays.index, own_decays)),
            steps=count,
            clipping=xla.XlaClipping(*settings.clipping),
            skip_nonfinite=settings.skip_nonfinite,
            grad_multiplier=_operand(multiplier) if values.is_traced(multiplier) or multiplier != 1 else 1.0,
        )
        outcome = operations.update(_clipped_as_stored(request, checked), replicas=True)
        for variable, new in zip(jax.tree.leaves(states), jax.tree.leaves(outcome.leaves), strict=True):
            self.store(variable, new)
        self.store(iterations, outcome.steps[None])
        if (skips := optimizer._skips) is not None:
            self.store(skips.count, jnp.where(outcome.skipped, self.share(skips.count) + 1, 0))
        grad_norm = None if settings.clipping.max_norm is None else outcome.grad_norm
        return TracedStepResult(grad_norm, outcome.skipped)
