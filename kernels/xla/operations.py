"""Private: update, norm and accumulate, for the front ends that run on XLA.

`backend` is None, "custom_call" or "jnp". Arrays that are sharded outside `shard_map` are worked on where
they lie. Inside it, a leaf whose gradient varies along the mesh is a shard, unless `replicas` says that
each device holds a whole leaf of its own. Measures cover all shards, and may have a leading axis of parts.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from . import exact, lowering, ranges
from .promotion import standard_promotion
from .protocol import Accumulated, Measuring, Outcome, XlaAccumulation, XlaStep
from .requests import Call, Request, flatten, measures_itself
from .sharding import copies, shards

lowering.register()


def _placed(call: Call, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Over Explicit axes, cuts each leaf's tensors to the shards of its first."""
    types = [jax.typeof(operand) for operand in operands]
    if (mesh := shards.explicit_mesh(types)) is None:
        return operands
    leaders = call.leaders(types)

    def spec(own: Any, leaf: int | None) -> Any:
        # The scales of a leaf that cannot be split are flat.
        return jax.P() if leaf is None or own.ndim != leaders[leaf].ndim else leaders[leaf].sharding.spec

    shardings = [jax.NamedSharding(mesh, spec(*each)) for each in zip(types, call.leaf_of, strict=True)]
    return list(jax.reshard(list(operands), shardings))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _run(call: Call, replicas: bool, of_terms: shards.Variation, *operands: jax.Array) -> Sequence[jax.Array]:
    axes = () if replicas else jax.sharding.get_abstract_mesh().manual_axes
    return shards.run(call, shards.in_shard_map(call, operands, axes, of_terms), _placed(call, operands))


@standard_promotion()
def _submit(
    request: Request, backend: str | None, pooled: bool, replicas: bool, terms: Sequence[jax.Array] = ()
) -> Any:
    call, operands = flatten(request, backend, pooled)
    return call.outcome(operands, _run(call, replicas, shards.variation(terms), *operands))


def _runs_eagerly_off_gpus(step: XlaStep) -> bool:
    """The CUDA library takes its settings from the host, so there they have to stay static."""
    if any(map(ranges.is_traced, jax.tree.leaves(step))):
        return False
    return all(device.platform != "gpu" for device in step.leaves[0].param.devices())


@standard_promotion()
def update(
    step: XlaStep,
    backend: str | None = None,
    *,
    replicas: bool = False,
    terms: Sequence[jax.Array] = (),
) -> Outcome:
    """Every scalar must be in range, or have been through `ranges.guarded`.

    If the gradients are sums, `terms` are the last that were added, which tell shards from copies.

    Under `step.needs_jnp`, `backend` chooses only how the gradients are measured.
    """
    pooled = step.clipping.tensor_norm is None
    if _runs_eagerly_off_gpus(step):
        step = exact.as_operands(step)
    unlabelled = () if replicas else copies.unlabelled_axes()
    if measures_itself(step) and (unlabelled or step.needs_jnp):
        step = step._replace(measures=_submit(step.measuring, backend, pooled, replicas, terms))
    if step.needs_measures and unlabelled:
        step = copies.checked(step, unlabelled)
    outcome: Outcome = _submit(step, "jnp" if step.needs_jnp else backend, pooled, replicas, terms)
    return outcome


def norm(measuring: Measuring, *, replicas: bool = False) -> jax.Array:
    measures: jax.Array = _submit(measuring, backend=None, pooled=False, replicas=replicas)
    return measures


def accumulate(
    accumulation: XlaAccumulation, backend: str | None = None, *, pooled: bool = False, replicas: bool = False
) -> Accumulated:
    """The scale must be finite. `pooled` lets shards add all rows into the first, to all-reduce just that."""
    accumulated: Accumulated = _submit(accumulation, backend, pooled, replicas)
    return accumulated
