"""Private: turns pytrees and a state into a request to the XLA kernels, and the outcome into pytrees."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._engine import options as _options
from .._slots.bits import Bits
from ..kernels.xla import measures, operations, ranges
from ..kernels.xla.promotion import standard_promotion
from ..kernels.xla.protocol import (
    AnyLeaf,
    Noise,
    Outcome,
    Scalar,
    XlaAccumulation,
    XlaClipping,
    XlaStep,
    widest,
)
from ..kernels.xla.ranges import Demand, is_traced
from . import _conversion, _placement, _scalars, _state
from ._settings import Schedule, StepSettings
from ._state import State
from ._trees import Parameters


class _Stepped(NamedTuple):
    params: Parameters
    grads: tuple[jax.Array | None, ...]  # None for a leaf that has only the sum of earlier micro-batches
    results: list[jax.Array]  # each leaf's new parameter, or what to add to the old one if `are_changes`
    are_changes: bool
    state: State


def _difference(new: jax.Array, old: jax.Array, grad: jax.Array | None) -> jax.Array:
    """In the dtype that optax gives: the wider of the parameter's and the gradient's."""
    wide = widest((new,))
    # An infinite weight that stays so has not moved by NaN.
    difference = jnp.where(new == old, 0, new.astype(wide) - old.astype(wide))
    return difference.astype(old.dtype if grad is None or grad.dtype == old.dtype else wide)


@dataclass(frozen=True, eq=False)
class TreeOptimizer:
    """The checked arguments of `adamw` or `optimizer`, and the methods that the transformation offers."""

    learning_rate: Scalar | Schedule
    settings: StepSettings
    mask: Any
    accumulate_steps: int | jax.Array
    backend: str | None
    clipping: XlaClipping
    skip_nonfinite: bool
    bits: Bits
    seed: int | jax.Array
    per_device: bool

    def init(self, params: Any) -> State:
        """The first state, laid out over the devices as `params` are. They may be `jax.ShapeDtypeStruct`s."""
        parameters = Parameters(params, abstract=True)
        if parameters.arrays:  # optax.tree_utils.tree_map_params passes an empty stand-in
            parameters.chosen_by(self.mask)
        return _state.initial(
            self.settings.layout,
            parameters,
            self.bits,
            has_norm=self.clipping.max_norm is not None,
            accumulates=not isinstance(self.accumulate_steps, int) or self.accumulate_steps > 1,
        )

    def _update(self, step: XlaStep, demands: list[Demand], terms: tuple[jax.Array, ...] = ()) -> Outcome:
        if step.needs_jnp and is_traced(step.steps):  # the C library, which would refuse it, does not run
            demands = [*demands, Demand("state.count must not be negative", step.steps, step.steps >= 0)]
        step = ranges.guarded(step, raises=self.backend != "jnp", demands=demands)
        return operations.update(step, self.backend, replicas=self.per_device, terms=terms)

    def _step_at_once(self, step: XlaStep, demands: list[Demand]) -> Outcome:
        rule, count = (
            "the state was made for 1 micro-batch a step, so accumulate_steps must be 1",
            self.accumulate_steps,
        )
        if not isinstance(count, int):
            return self._update(step, [*demands, Demand(rule, count, count == 1, hidden=count != 1)])
        if count > 1:
            raise ValueError(f"{rule}, but is {count}")
        return self._update(step, demands)

    def _accumulate_and_step(
        self, step: XlaStep, state: State, params: Parameters, absent: list[bool], demands: list[Demand]
    ) -> tuple[Outcome, State]:
        """No branch is needed: on all but the last micro-batch, the update is told to skip.

        The leaves that are `absent` have zeros for a gradient, and step only if an earlier one had more.
        """
        sums = params.match("state.sums", state.sums, _state.sum_kind)
        count, micro_batches = self.accumulate_steps, state.micro_batches + 1
        scale, due = step.grad_multiplier, micro_batches >= count
        if isinstance(count, int):
            share: Scalar = 1 / count
        else:
            demands.append(Demand("accumulate_steps must be at least 1", count, count >= 1, hidden=count < 1))
            share = 1 / jnp.maximum(count, 1)
        if is_traced(scale):
            # A multiplier that is not finite goes straight to the update, which skips or raises.
            finite = ranges.is_finite(scale, step)
            scale, share, due = jnp.where(finite, scale, 0), jnp.where(finite, share, scale), due | ~finite

        accumulation = XlaAccumulation(sums, step.grads, scale, overwrite=state.micro_batches == 0)
        pooled = self.clipping.tensor_norm is None and not any(absent)
        sums, measured = operations.accumulate(
            accumulation, self.backend, pooled=pooled, replicas=self.per_device
        )
        # A clip by value has to measure what it has clamped.
        reused = measured if step.needs_measures and self.clipping.value is None else None
        last = step._replace(grads=sums, grad_multiplier=share, skip=~due, measures=reused)
        outcome = self._update(last, demands, terms=step.grads)

        def stepped_if_summed(row: int) -> AnyLeaf:
            old, has_terms = step.leaves[row], (measures.whole(measured)[row] != 0).any()
            old = old._replace(param=jnp.zeros_like(old.param)) if step.gives_changes else old
            leaf: AnyLeaf = jax.tree.map(lambda *both: jnp.where(has_terms, *both), outcome.leaves[row], old)
            return leaf

        last_norm = 0 if state.grad_norm is None else state.grad_norm
        outcome = outcome._replace(
            leaves=tuple(
                stepped_if_summed(i) if absent[i] else leaf for i, leaf in enumerate(outcome.leaves)
            ),
            grad_norm=jnp.where(due, outcome.grad_norm, last_norm),
            skipped=due & outcome.skipped,
        )
        sums = params.replace_in(state.sums, sums)
        return outcome, state._replace(sums=sums, micro_batches=jnp.where(due, 0, micro_batches))

    def _noise(self, params: Parameters) -> Noise | None:
        if not self.bits.compact:
            return None
        if isinstance(seed := self.seed, int):
            return Noise(seed % 2**32, seed >> 32, positions=params.positions)
        # In two shifts, since an int32 cannot be shifted by its whole width.
        halves = seed.astype(jnp.uint32), (seed >> 16 >> 16).astype(jnp.uint32)
        return Noise(*halves, positions=params.positions)

    def _take_step(self, params: Any, grads: Any, state: Any, multiplier: Any, *, changes: bool) -> _Stepped:
        """`changes` asks for what to add to the parameters, where that is the faster result."""
        layout, lr = self.settings.layout, self.learning_rate
        first_slot = layout.first_slot(state)
        parameters = Parameters(params, unless_none_in=[grads] if state.sums is None else [grads, state.sums])
        parameters.cut_like(first_slot)
        gradients = parameters.match("grads", grads, _state.gradient_kind, optional=True)
        state, leaves = _state.read(layout, parameters, self.bits, state)
        arithmetic = ranges.arithmetic(leaves)
        name, rate = ("learning_rate(count)", lr(state.count)) if callable(lr) else ("learning_rate", lr)
        rate = _scalars.operand(name, rate, _options.scheduled, arithmetic)
        groups, demands = self.settings.groups(rate, state.count, arithmetic, self.bits.moment == 8)
        step = XlaStep(
            leaves,
            tuple(
                jnp.zeros_like(leaf.param) if grad is None else grad
                for leaf, grad in zip(leaves, gradients, strict=True)
            ),
            groups,
            tuple(0 if decays else 1 for decays in parameters.chosen_by(self.mask)),
            state.count,
            self.clipping,
            self.skip_nonfinite,
            _scalars.operand("grad_multiplier", multiplier, _options.finite, arithmetic),
            noise=self._noise(parameters),
            gives_changes=changes and layout.rule is None and not any(leaf.is_packed for leaf in leaves),
        )
        if not leaves:
            return _Stepped(parameters, (), [], False, state)
        with standard_promotion():
            if state.sums is None:
                outcome = self._step_at_once(step, demands)
            else:
                absent = [grad is None for grad in gradients]
                outcome, state = self._accumulate_and_step(step, state, parameters, absent, demands)
        # With its float64 leaves frozen, a step gives a float32 norm.
        norm = outcome.grad_norm.astype(getattr(state.grad_norm, "dtype", outcome.grad_norm.dtype))
        state = _state.holding(layout, parameters, state, outcome.leaves)._replace(
            count=outcome.steps,
            grad_norm=None if self.clipping.max_norm is None else norm,
            skipped=outcome.skipped,
        )
        return _Stepped(
            parameters, gradients, [leaf.param for leaf in outcome.leaves], step.gives_changes, state
        )

    def step(self, params: Any, grads: Any, state: State, *, grad_multiplier: Any = 1.0) -> tuple[Any, State]:
        """The new parameters and state. Under `jit`, donate `params` and `state` and it works in place."""
        stepped = self._take_step(params, grads, state, grad_multiplier, changes=False)
        given = jax.tree.leaves(params)
        arrays = map(_placement.resharded, stepped.results, [given[i] for i in stepped.params.positions])
        return stepped.params.replace_in(params, list(arrays)), stepped.state

    def update(
        self, grads: Any, state: State, params: Any = None, *, grad_multiplier: Any = 1.0, **_: Any
    ) -> tuple[Any, State]:
        """optax's protocol: what `step` would add to `params`. As in optax, other keywords are ignored."""
        if params is None:
            raise ValueError("a fusestep optimizer needs the parameters: call update(grads, state, params)")
        # A custom call would have to step a copy of the parameters. XLA fuses jnp with the addition instead.
        stepped = self._take_step(
            params, grads, state, grad_multiplier, changes=self.backend != "custom_call"
        )
        updates = stepped.results
        if not stepped.are_changes:
            updates = list(map(_difference, updates, stepped.params.arrays, stepped.grads))
        if any(grad is None for grad in stepped.grads):
            return stepped.params.pack(updates), stepped.state
        return stepped.params.replace_in(grads, updates), stepped.state

    def master_weights(self, params: Any, state: State) -> Any:
        layout = self.settings.layout
        first_slot = layout.first_slot(state)
        parameters = Parameters(params, unless_none_in=[first_slot] if layout.slots else [])
        parameters.cut_like(first_slot)
        _, leaves = _state.read(layout, parameters, self.bits, state)
        return parameters.replace_in(params, list(map(_conversion.master_weight, leaves)))
