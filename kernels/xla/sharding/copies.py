"""Private: under `pmap` or `check_vma=False` JAX does not say which arrays are shards, so a step takes them
all for copies, and raises if the devices' measures show otherwise."""

from typing import Any

import jax
import jax.numpy as jnp

from .. import assertions, measures
from ..primitives import varying_axes
from ..protocol import NONFINITE, XlaStep

# Copies of a sum of squares may differ by this fraction, as a GPU adds some gradients in no fixed order.
_TOLERANCE = 2.0**-16
_CURES = (
    "If the gradients are shards, use jax.shard_map with check_vma=True. If each device should clip and skip "
    'by its own gradients, as in an ensemble, pass norm_group="self". '
    "If they belong to replicas, average them first."
)


def unlabelled_axes() -> tuple[Any, ...]:
    """The manual axes of several devices, if types do not tell what varies along them."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = tuple(axis for axis in mesh.manual_axes if mesh.shape[axis] > 1)
    return () if not axes or varying_axes(jax.typeof(jax.lax.axis_index(axes[0]))) else axes


def checked(step: XlaStep, axes: tuple[Any, ...]) -> XlaStep:
    """The step, which holds this device's measures, made to raise unless all devices would step alike."""
    assert step.measures is not None
    mesh = jax.sharding.get_abstract_mesh()
    if set(mesh.manual_axes) != set(mesh.axis_names):  # where JAX runs no callback
        raise ValueError(
            "fusestep cannot tell shards from copies in a shard_map over some axes with check_vma=False. "
            + _CURES
        )
    rows = measures.whole(jax.lax.stop_gradient(step.measures))
    compared = rows if step.clipping.tensor_norm is not None else rows.sum(0, keepdims=True)
    if step.clipping.max_norm is None:
        compared = jnp.minimum(compared[:, NONFINITE], 1)
    compared = jnp.where(jnp.isnan(compared), jnp.inf, compared)
    highest, negated_lowest = jax.lax.pmax(jnp.stack([compared, -compared]), axes)
    message = (
        "the devices' gradient norms differ, and under pmap or check_vma=False fusestep cannot tell shards "
        f"from copies. {_CURES}"
    )
    zero = assertions.on_any_platform(jnp.all(highest <= -negated_lowest * (1 + _TOLERANCE)), message)
    return step._replace(steps=step.steps + zero, measures=step.measures + zero)
