"""Private: turns pytrees and a state into a request to the XLA kernels, and the outcome into pytrees."""

from typing import Any

import jax
import jax.numpy as jnp

from .._engine import options as _options
from .._slots.bits import read_bits
from ..kernels.xla import measures, operations, ranges
from ..kernels.xla.promotion import standard_promotion
from ..kernels.xla.protocol import Noise, Outcome, Scalar, XlaAccumulation, XlaLeaf, XlaStep, widest
from ..kernels.xla.ranges import Demand, is_traced
from . import _conversion, _placement, _scalars, _state
from ._settings import AdamWSettings, RuleSettings
from ._state import State
from ._trees import Parameters


def _difference(new: jax.Array, old: jax.Array, grad: jax.Array | None) -> jax.Array:
    """In the dtype that optax gives: the wider of the parameter's and the gradient's."""
    wide = widest((new,))
    # An infinite weight that stays so has not moved by NaN.
    difference = jnp.where(new == old, 0, new.astype(wide) - old.astype(wide))
    return difference.astype(old.dtype if grad is None or grad.dtype == old.dtype else wide)


class TreeOptimizer:
    """The checked arguments of `adamw` or `optimizer`, and the methods that the transformation offers."""

    def __init__(
        self,
        settings: AdamWSettings | RuleSettings,
        learning_rate: Any,
        *,
        mask: Any,
        accumulate_steps: int,
        backend: str | None,
        clip_value: Any,
        clip_tensor_norm: Any,
        clip_global_norm: Any,
        skip_nonfinite: bool,
        master_bits: int | None,
        moment_bits: int | None,
        seed: int,
        norm_group: str | None,
    ) -> None:
        if backend not in (None, "custom_call", "jnp"):
            raise ValueError(f'backend must be None, "custom_call" or "jnp", not {backend!r}')
        if norm_group not in (None, "self"):
            raise ValueError(f'norm_group must be None or "self", not {norm_group!r}')
        static = _scalars.static
        self.settings, self.mask, self.backend = settings, mask, backend
        self.learning_rate = _scalars.scheduled("learning_rate", learning_rate)
        self.accumulate_steps = _scalars.integer("accumulate_steps", accumulate_steps, 1, 2**31 - 1)
        self.clipping = _scalars.clipping(clip_value, clip_tensor_norm, clip_global_norm)
        self.skip_nonfinite = _options.flag("skip_nonfinite", static("skip_nonfinite", skip_nonfinite))
        self.bits = read_bits(static("master_bits", master_bits), static("moment_bits", moment_bits))
        self.seed = _scalars.integer("seed", seed, 0, 2**64 - 1)
        self.per_device = norm_group == "self"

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

        def stepped_if_summed(row: int) -> XlaLeaf:
            old, has_terms = step.leaves[row], (measures.whole(measured)[row] != 0).any()
            old = old._replace(param=jnp.zeros_like(old.param)) if step.gives_changes else old
            leaf: XlaLeaf = jax.tree.map(lambda *both: jnp.where(has_terms, *both), outcome.leaves[row], old)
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

    def _take_step(
        self, params: Any, grads: Any, state: Any, multiplier: Any, *, as_updates: bool
    ) -> tuple[Parameters, list[jax.Array], State]:
        """The leaves that train, their new values or `as_updates` what to add to them, and the new state."""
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
        # A custom call would have to step a copy of the parameters. XLA fuses jnp with the addition instead.
        prefers_jnp = as_updates and self.backend != "custom_call"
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
            noise=Noise.of(self.seed, parameters.positions) if self.bits.compact else None,
            gives_changes=prefers_jnp and layout.rule is None and not any(leaf.is_packed for leaf in leaves),
        )
        if not leaves:
            return parameters, [], state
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
        results = [leaf.param for leaf in outcome.leaves]
        if as_updates and not step.gives_changes:
            results = list(map(_difference, results, parameters.arrays, gradients))
        return parameters, results, state

    def step(self, params: Any, grads: Any, state: State, *, grad_multiplier: Any = 1.0) -> tuple[Any, State]:
        """The new parameters and state. Under `jit`, donate `params` and `state` and it works in place."""
        parameters, stepped, state = self._take_step(params, grads, state, grad_multiplier, as_updates=False)
        given = jax.tree.leaves(params)
        arrays = map(_placement.resharded, stepped, [given[i] for i in parameters.positions])
        return parameters.replace_in(params, list(arrays)), state

    def update(
        self, grads: Any, state: State, params: Any = None, *, grad_multiplier: Any = 1.0, **_: Any
    ) -> tuple[Any, State]:
        """optax's protocol: what `step` would add to `params`. As in optax, other keywords are ignored."""
        if params is None:
            raise ValueError("a fusestep optimizer needs the parameters: call update(grads, state, params)")
        parameters, updates, state = self._take_step(params, grads, state, grad_multiplier, as_updates=True)
        if parameters.none_in(grads).intersection(parameters.labels):
            return parameters.pack(updates), state  # some have only the sum of earlier micro-batches
        return parameters.replace_in(grads, updates), state

    def master_weights(self, params: Any, state: State) -> Any:
        layout = self.settings.layout
        first_slot = layout.first_slot(state)
        parameters = Parameters(params, unless_none_in=[first_slot] if layout.slots else [])
        parameters.cut_like(first_slot)
        _, leaves = _state.read(layout, parameters, self.bits, state)
        return parameters.replace_in(params, list(map(_conversion.master_weight, leaves)))
