"""Private: the optimizer's step and the accumulator's sums inside `run`, on the XLA primitives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._variables import replicas, values
from .._variables.reads import read_if_variable
from .._variables.slices import IndexedSlices, rows_in, with_float_rows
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

    def step(self, step: replicas.ReplicaStep) -> TracedStepResult:
        grads = [
            self.gradient(variable, grad).astype(values.full_precision(variable.dtype))
            for (variable, *_), grad in zip(step.states, step.grads, strict=True)
        ]
        if step.sum_gradients:
            grads = [grad.summed() for grad in grads]
        rate, groups = _operand(step.rate), sorted(set(step.groups))
        is_unscaled = not values.is_traced(step.grad_multiplier) and step.grad_multiplier == 1
        request = xla.XlaStep(
            leaves=tuple(xla.adamw_leaf(*state) for state in jax.tree.map(self.share, step.states)),
            grads=(),
            groups=tuple(
                xla.XlaGroup(rate, x.beta1, x.beta2, x.eps, x.weight_decay, keras_eps=True) for x in groups
            ),
            group_of=tuple(map(groups.index, step.groups)),
            steps=self.value(step.iterations),
            clipping=xla.XlaClipping(*step.clipping),
            skip_nonfinite=step.skip_nonfinite,
            grad_multiplier=1.0 if is_unscaled else _operand(step.grad_multiplier),
        )
        outcome = operations.update(_clipped_as_stored(request, grads), replicas=True)
        for variable, new in zip(jax.tree.leaves(step.states), jax.tree.leaves(outcome.leaves), strict=True):
            self.store(variable, new)
        self.store(step.iterations, outcome.steps[None])
        if (skips := step.skips_in_a_row) is not None:
            self.store(skips, jnp.where(outcome.skipped, self.share(skips) + 1, 0))
        return TracedStepResult(
            None if step.clipping.max_norm is None else outcome.grad_norm, outcome.skipped
        )
