"""Private: what becomes of a traced scalar that is out of range. It never skips a step unasked.

On the CPU the program raises. An accelerator could raise only by waiting for the host at every step, and
`backend="jnp"` holds no custom call, so there the value is used as optax uses it: a negative rate climbs, and
a value that has no meaning turns the weights to NaN.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..limits import FLOAT64_SLACK, ROUNDING_SLACK
from . import assertions
from .promotion import standard_promotion
from .protocol import Flag, XlaClipping, XlaLeaf, XlaStep


class Demand(NamedTuple):
    """A condition on one traced scalar."""

    rule: str  # in words, for the error
    value: jax.Array
    holds: jax.Array
    # Whether the step would hide that the value has no meaning, so that the rate must be made NaN to show it.
    hidden: Flag = False


def is_traced(scalar: Any) -> bool:
    """Any other scalar has been checked by the front end."""
    return isinstance(scalar, jax.core.Tracer)


def arithmetic(leaves: Sequence[XlaLeaf]) -> np.dtype[Any]:
    """The narrowest precision that any leaf is stepped in."""
    return np.dtype(np.float64 if all(leaf.param.dtype == np.float64 for leaf in leaves) else np.float32)


def is_finite(scalar: Any, step: XlaStep) -> jax.Array:
    return jnp.isfinite(jnp.asarray(scalar, arithmetic(step.leaves)))


def _guarded_group(group: Any, step: XlaStep, demands: list[Demand]) -> Any:
    """Adds the group's demands, and takes a schedule's rounding error below zero for zero."""
    for field, name in ("lr", "the learning rate"), ("weight_decay", "weight_decay"):
        x: Any = getattr(group, field, None)
        if is_traced(x):
            slack = jnp.where(x.astype(jnp.float32) == x, ROUNDING_SLACK, FLOAT64_SLACK)
            holds = (x >= -slack) & is_finite(x, step)
            demands.append(Demand(f"{name} must be finite and not negative", x, holds))
            # A subtraction keeps the derivative, which selecting zero would drop.
            group = group._replace(**{field: x - jax.lax.stop_gradient(jnp.where(holds & (x < 0), x, 0))})
    return group


def _guarded_multiplier(step: XlaStep, demands: list[Demand]) -> XlaStep:
    """A multiplier that is not finite makes every gradient so, which is what `skip_nonfinite` is for."""
    multiplier = jnp.asarray(step.grad_multiplier)
    finite = is_finite(multiplier, step)
    if step.skip_nonfinite:
        step = step._replace(skip=step.skip | ~finite)
    else:
        rule = "without skip_nonfinite, grad_multiplier must be finite"
        demands.append(Demand(rule, multiplier, finite, hidden=~finite))
    return step._replace(grad_multiplier=jnp.where(finite, multiplier, 0))


@standard_promotion()
def guarded(step: XlaStep, *, raises: bool, demands: Sequence[Demand] = ()) -> XlaStep:
    """The step with its traced scalars checked. `raises` asks for the CPU's error.

    The rule's own hyper-parameters are left to `demands`, since the front end knows their ranges.
    """
    demands = list(demands)
    step = step._replace(groups=tuple(_guarded_group(group, step, demands) for group in step.groups))
    if is_traced(step.grad_multiplier):
        step = _guarded_multiplier(step, demands)
    thresholds: Sequence[Any] = step.clipping
    for name, x in zip(XlaClipping._fields, thresholds, strict=True):
        if is_traced(x):
            demands.append(Demand(f"clip_{name} must be positive", x, x > 0, hidden=jnp.isnan(x)))

    if raises:
        # Groups share most scalars. The step needs its count, and so cannot start before the checks are done.
        for demand in {(each.rule, id(each.value)): each for each in demands}.values():
            step = step._replace(
                steps=step.steps + assertions.on_cpu(demand.holds, demand.rule, demand.value)
            )
    if flags := [demand.hidden for demand in demands if demand.hidden is not False]:
        hidden = functools.reduce(operator.or_, flags)
        groups = (group._replace(lr=jnp.where(hidden, jnp.nan, group.lr)) for group in step.groups)
        step = step._replace(groups=tuple(groups))
    return step
