"""Private module: the `adamw` transformation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from .._engine import options as _options
from .._slots.bits import Bits, read_bits
from ..kernels.xla import operations, ranges
from ..kernels.xla.protocol import Accumulation, Clipping, Group, Noise, Outcome, Scalar, Step, widest
from . import _scalars, _state
from ._state import AdamWState
from ._trees import Parameters

Schedule = Callable[[jax.Array], Any]


def _scheduled(name: str, value: Any) -> Scalar | Schedule:
    return value if callable(value) else _scalars.real(name, value, _options.non_negative)


def _noise(seed: int | jax.Array) -> Noise:
    if isinstance(seed, int):
        return Noise(seed % 2**32, seed >> 32)
    # In two shifts, since an int32 cannot be shifted by its whole width.
    return Noise(seed.astype(jnp.uint32), (seed >> 16 >> 16).astype(jnp.uint32))


@dataclass(frozen=True, eq=False)
class _AdamW:
    learning_rate: Scalar | Schedule
    b1: Scalar
    b2: Scalar
    eps: Scalar
    weight_decay: Scalar | Schedule
    mask: Any
    accumulate_steps: int | jax.Array
    backend: str | None
    clipping: Clipping
    skip_nonfinite: bool
    bits: Bits
    seed: int | jax.Array

    def init(self, params: Any) -> AdamWState:
        """The first state, laid out over the devices as `params` are."""
        parameters = Parameters(params)
        if parameters.arrays:  # optax.tree_utils.tree_map_params passes an empty stand-in
            parameters.chosen_by(self.mask)
        return _state.initial(
            parameters,
            self.bits,
            has_norm=self.clipping.max_norm is not None,
            accumulates=not isinstance(self.accumulate_steps, int) or self.accumulate_steps > 1,
        )

    def _groups(self, count: jax.Array) -> tuple[Group, Group]:
        """With decay, and without."""
        lr, decay = self.learning_rate, self.weight_decay
        if callable(decay):
            decay = _scalars.operand("weight_decay(count)", decay(count), _options.non_negative)
        name, rate = ("learning_rate(count)", lr(count)) if callable(lr) else ("learning_rate", lr)
        group = Group(_scalars.operand(name, rate, _options.non_negative), self.b1, self.b2, self.eps, decay)
        return group, group._replace(weight_decay=0.0)

    def _step_at_once(self, step: Step, state: AdamWState) -> tuple[Outcome, AdamWState]:
        if not isinstance(self.accumulate_steps, int):
            step = step._replace(skip=self.accumulate_steps != 1)
        elif self.accumulate_steps > 1:
            raise ValueError(f"accumulate_steps is {self.accumulate_steps}, but the state was made for 1")
        outcome = operations.update(step, self.backend)
        return outcome, state

    def _accumulate_and_step(
        self, step: Step, state: AdamWState, params: Parameters
    ) -> tuple[Outcome, AdamWState]:
        """No branch is needed: on all but the last micro-batch, the update is told to skip."""
        sums = params.match("state.sums", state.sums, _state.sum_kind)
        valid = ranges.is_finite(step.grad_multiplier, sums) & (self.accumulate_steps >= 1)
        scale = jnp.where(valid, step.grad_multiplier, 0)
        accumulation = Accumulation(sums, step.grads, scale, overwrite=state.micro_batches == 0)
        pooled = self.clipping.tensor_norm is None
        sums, measures = operations.accumulate(accumulation, self.backend, pooled=pooled)

        micro_batches = state.micro_batches + 1
        due = (micro_batches >= self.accumulate_steps) | ~valid
        # A clip by value has to measure what it has clamped.
        reuses_measures = step.needs_measures and self.clipping.value is None
        outcome = operations.update(
            step._replace(
                grads=sums,
                grad_multiplier=1 / self.accumulate_steps,
                skip=~due | ~valid,
                measures=measures if reuses_measures else None,
            ),
            self.backend,
            terms=step.grads,
        )
        last_norm = 0 if state.grad_norm is None else state.grad_norm
        return (
            outcome._replace(
                grad_norm=jnp.where(due, outcome.grad_norm, last_norm), skipped=due & outcome.skipped
            ),
            state._replace(sums=params.pack(sums), micro_batches=jnp.where(due, 0, micro_batches)),
        )

    def step(
        self, params: Any, grads: Any, state: AdamWState, *, grad_multiplier: Any = 1.0
    ) -> tuple[Any, AdamWState]:
        """The new parameters and state. Under `jit`, donate `params` and `state` and it works in place."""
        parameters = Parameters(params)
        gradients = parameters.match("grads", grads, _state.gradient_kind)
        state, leaves = _state.read(parameters, self.bits, state)
        step = Step(
            leaves,
            gradients,
            self._groups(state.count),
            tuple(0 if decays else 1 for decays in parameters.chosen_by(self.mask)),
            state.count,
            self.clipping,
            self.skip_nonfinite,
            _scalars.operand("grad_multiplier", grad_multiplier, _options.finite),
            noise=_noise(self.seed) if self.bits.compact else None,
        )
        if not leaves:
            return params, state
        if state.sums is None:
            outcome, state = self._step_at_once(step, state)
        else:
            outcome, state = self._accumulate_and_step(step, state, parameters)
        state = _state.holding(parameters, self.bits, state, outcome.leaves)._replace(
            count=outcome.steps,
            grad_norm=None if self.clipping.max_norm is None else outcome.grad_norm,
            skipped=outcome.skipped,
        )
        return parameters.pack([leaf.param for leaf in outcome.leaves]), state

    def update(
        self, grads: Any, state: AdamWState, params: Any = None, *, grad_multiplier: Any = 1.0, **_: Any
    ) -> tuple[Any, AdamWState]:
        """optax's protocol: what `step` would add to `params`. As in optax, other keywords are ignored."""
        if params is None:
            raise ValueError("fusestep.jax.adamw needs the parameters: call update(grads, state, params)")
        new_params, state = self.step(params, grads, state, grad_multiplier=grad_multiplier)
        return jax.tree.map(_difference, new_params, params), state


def _difference(new: jax.Array, old: Any) -> jax.Array:
    dtype = widest((new,))
    # An infinite weight that stays so has not moved by NaN.
    return jnp.where(new == old, 0, new.astype(dtype) - jnp.asarray(old, dtype))


class FusedTransformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """An optax transformation that also has `step`."""

    @property
    def step(self) -> Callable[..., tuple[Any, AdamWState]]:
        """`step(params, grads, state, *, grad_multiplier=1.0)` gives the new parameters and state."""
        optimizer: _AdamW = self.update.__self__
        return optimizer.step


def adamw(
    learning_rate: Any,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-8,
    *,
    weight_decay: Any = 1e-4,
    mask: Any = None,
    accumulate_steps: int = 1,
    backend: str | None = None,
    clip_value: Any = None,
    clip_tensor_norm: Any = None,
    clip_global_norm: Any = None,
    skip_nonfinite: bool = False,
    master_bits: int | None = None,
    moment_bits: int | None = None,
    seed: int = 0,
) -> FusedTransformation:
    """AdamW over a pytree, with `init`, the fast `step`, and optax's `update`.

    bfloat16 and float16 parameters train with a float32 master. Float arguments may be traced; one that is
    then out of range skips the step.

    Args:
        learning_rate: A number, or a function of `state.count`. So is `weight_decay`.
        mask: Which leaves decay: a tree of booleans, a prefix of one, or a function of the parameters.
        accumulate_steps: Averages this many calls' gradients into each step.
        backend: "custom_call" or "jnp", to run that way or raise. None chooses by the platform.

    The clips, the skip, the bits and the seed are as in `fusestep.AdamW`.
    """
    if backend not in operations.BACKENDS:
        raise ValueError(f'backend must be None, "custom_call" or "jnp", not {backend!r}')
    optimizer = _AdamW(
        learning_rate=_scheduled("learning_rate", learning_rate),
        b1=_scalars.real("b1", b1, _options.beta),
        b2=_scalars.real("b2", b2, _options.beta),
        eps=_scalars.real("eps", eps, _options.non_negative),
        weight_decay=_scheduled("weight_decay", weight_decay),
        mask=mask,
        accumulate_steps=_scalars.integer("accumulate_steps", accumulate_steps, 1, 2**31 - 1),
        backend=backend,
        clipping=_scalars.clipping(clip_value, clip_tensor_norm, clip_global_norm),
        skip_nonfinite=_options.flag("skip_nonfinite", _scalars.static("skip_nonfinite", skip_nonfinite)),
        bits=read_bits(
            _scalars.static("master_bits", master_bits), _scalars.static("moment_bits", moment_bits)
        ),
        seed=_scalars.integer("seed", seed, 0, 2**64 - 1),
    )
    return FusedTransformation(optimizer.init, optimizer.update)
