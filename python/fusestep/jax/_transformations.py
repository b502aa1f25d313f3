"""Private module: `adamw` and `optimizer`, and the transformation that they make."""

from collections.abc import Callable
from typing import Any

import optax

from .._engine import options as _options
from ..rules import _built_in
from ..rules._rule import Rule, checked_rule
from . import _conversion, _scalars
from ._optimizer import TreeOptimizer
from ._settings import AdamWSettings, RuleSettings
from ._state import State
from ._trees import Parameters


class FusedTransformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """An optax transformation that also has `step`, and readers and converters for its state."""

    @property
    def _optimizer(self) -> TreeOptimizer:
        optimizer: TreeOptimizer = self.update.__self__
        return optimizer

    @property
    def step(self) -> Callable[..., tuple[Any, State]]:
        """`step(params, grads, state, *, grad_multiplier=1.0)` gives the new parameters and state."""
        return self._optimizer.step

    def master_weights(self, params: Any, state: State) -> Any:
        """The weights that the optimizer trains, as float32 copies. float64 parameters stay float64."""
        return self._optimizer.master_weights(params, state)

    def moments(self, state: State) -> tuple[Any, ...]:
        """Copies of the rule's states, such as `m` and `v`, decoded to float32. float64 ones stay float64."""
        return _conversion.moments(self._optimizer.settings.layout, state)

    def convert(self, state: Any, params: Any) -> State:
        """`state`, whatever its `master_bits` and `moment_bits`, in this optimizer's formats.

        `state` may also be the dict that Orbax or Flax restores without a template. `params` may be mere
        shapes, as in `init`.
        """
        return _conversion.converted(
            self._optimizer.settings.layout, state, Parameters(params, abstract=True), self.init(params)
        )

    def from_optax(self, optax_state: Any, params: Any) -> State:
        """A state that goes on from optax's, which must hold one Adam, however it is chained or wrapped."""
        return _conversion.from_optax(
            self._optimizer.settings.layout, optax_state, Parameters(params, abstract=True), self.init(params)
        )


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
    norm_group: str | None = None,
) -> FusedTransformation:
    """AdamW over a pytree, with `init`, the fast `step`, and optax's `update`.

    bfloat16 and float16 parameters train with a float32 master. Float arguments may be traced. One that is
    then out of range raises on the CPU; on other platforms, and with `backend="jnp"`, it is used as it is.

    Args:
        learning_rate: A number, or a function of `state.count`. So is `weight_decay`.
        mask: Which leaves decay: a tree of booleans, a prefix of one, or a function of the parameters.
        accumulate_steps: Averages this many calls' gradients into each step.
        backend: "custom_call" or "jnp", to run that way or raise. None chooses by the platform.
        norm_group: "self" makes each device of a `pmap` or `shard_map` clip and skip by its own gradients.

    The clips, the skip, the bits and the seed are as in `fusestep.AdamW`.
    """
    settings = AdamWSettings(
        _scalars.real("b1", b1, _options.beta),
        _scalars.real("b2", b2, _options.beta),
        _scalars.real("eps", eps, _options.non_negative),
        _scalars.scheduled("weight_decay", weight_decay),
    )
    tree = TreeOptimizer(
        settings,
        learning_rate,
        mask=mask,
        accumulate_steps=accumulate_steps,
        backend=backend,
        clip_value=clip_value,
        clip_tensor_norm=clip_tensor_norm,
        clip_global_norm=clip_global_norm,
        skip_nonfinite=skip_nonfinite,
        master_bits=master_bits,
        moment_bits=moment_bits,
        seed=seed,
        norm_group=norm_group,
    )
    return FusedTransformation(tree.init, tree.update)


def optimizer(rule: Rule, learning_rate: Any, **keywords: Any) -> FusedTransformation:
    """Any rule of `fusestep.rules` over a pytree, with all that `adamw` has. It runs in jnp, on any device.

    `keywords` are the rule's hyper-parameters, and those of `adamw` from `mask` on. A number among the
    hyper-parameters may be traced, or be a function of `state.count`, unless the rule branches on it.
    """
    options = {name: keywords.pop(name, default) for name, default in _OPTIONS.items()}
    checked_rule(rule)._check_names(keywords)
    hyper = rule._defaults | keywords
    if rule is _built_in.adamw and hyper["amsgrad"] is False and hyper["eps_style"] == "torch":
        b1, b2 = hyper["betas"]
        return adamw(learning_rate, b1, b2, hyper["eps"], weight_decay=hyper["weight_decay"], **options)
    if options["backend"] == "custom_call":
        raise ValueError(
            f'backend="custom_call" has no kernel for {rule.__name__}; pass backend=None or "jnp"'
        )
    settings = RuleSettings(rule, keywords, masked=options["mask"] is not None)
    tree = TreeOptimizer(settings, learning_rate, **options)
    return FusedTransformation(tree.init, tree.update)


_OPTIONS = {name: default for name, default in (adamw.__kwdefaults__ or {}).items() if name != "weight_decay"}
