"""Private: a traced scalar that is out of range cannot raise on every platform, so it skips the step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .protocol import Clipping, Group, Step


def is_finite(scalar: Any, tensors: tuple[jax.Array, ...]) -> jax.Array:
    """In the arithmetic of each of these tensors."""
    all_float64 = all(tensor.dtype == np.float64 for tensor in tensors)
    return jnp.isfinite(jnp.asarray(scalar, np.float64 if all_float64 else np.float32))


def guarded(step: Step) -> Step:
    """The step with each operand that is out of range set to 0.5, and `skip` set if there was one."""
    params = tuple(leaf.param for leaf in step.leaves)
    skip = step.skip

    def keep(scalar: Any, is_valid: Callable[[jax.Array], jax.Array]) -> Any:
        nonlocal skip
        if not isinstance(scalar, jax.Array):
            return scalar
        valid = is_valid(scalar)
        skip = skip | ~valid
        return jax.lax.select(valid, scalar, jnp.full_like(scalar, 0.5))

    def is_amount(x: jax.Array) -> jax.Array:
        return (x >= 0) & is_finite(x, params)

    def is_beta(x: jax.Array) -> jax.Array:
        return (x >= 0) & (x < 1)

    checked = step._replace(
        groups=tuple(
            Group(
                keep(group.lr, is_amount),
                keep(group.beta1, is_beta),
                keep(group.beta2, is_beta),
                keep(group.eps, is_amount),
                keep(group.weight_decay, is_amount),
                group.keras_eps,
            )
            for group in step.groups
        ),
        clipping=Clipping(*(keep(threshold, lambda x: x >= 0) for threshold in step.clipping)),
        grad_multiplier=keep(step.grad_multiplier, lambda x: is_finite(x, params)),
        known_norm=keep(step.known_norm, lambda x: ~(x < 0)),
    )
    return checked._replace(skip=skip)
