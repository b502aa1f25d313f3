"""Private: update, norm and accumulate, for the front ends that run on XLA.

`backend` is None, "custom_call" or "jnp". Arrays that are sharded outside `shard_map` are worked on where
they lie. Inside it, a leaf whose gradient varies along the mesh is a shard, unless `replicas` says that
each device holds a whole leaf of its own. Measures cover all shards, and may have a leading axis of parts.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from . import lowering, ranges
from .primitives import varying_axes
from .protocol import Accumulated, Accumulation, Measuring, Outcome, Step
from .requests import Call, Request, flatten, measures_itself
from .sharding import shards

BACKENDS = (None, "custom_call", "jnp")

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


def _warn_of_unknown_shards(mesh: Any) -> None:
    axes = [axis for axis in mesh.manual_axes if mesh.shape[axis] > 1]
    if axes and not varying_axes(jax.typeof(jax.lax.axis_index(axes[0]))):
        warnings.warn(
            "under pmap, or shard_map with check_vma=False, fusestep cannot tell shards from copies: each "
            "device clips and skips by its own gradients, which is right only if all hold the same",
            stacklevel=2,
        )


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _run(call: Call, replicas: bool, of_terms: shards.Variation, *operands: jax.Array) -> Sequence[jax.Array]:
    mesh = jax.sharding.get_abstract_mesh()
    if not replicas and measures_itself(call.request(operands)):
        _warn_of_unknown_shards(mesh)
    layout = shards.in_shard_map(call, operands, () if replicas else mesh.manual_axes, of_terms)
    return shards.run(call, layout, _placed(call, operands))


def _submit(
    request: Request, backend: str | None, pooled: bool, replicas: bool, terms: Sequence[jax.Array] = ()
) -> Any:
    call, operands = flatten(request, backend, pooled)
    return call.outcome(operands, _run(call, replicas, shards.variation(terms), *operands))


def update(
    step: Step, backend: str | None = None, *, replicas: bool = False, terms: Sequence[jax.Array] = ()
) -> Outcome:
    """Static scalars must be in range. An operand that is not skips the step.

    If the gradients are sums, `terms` are the last that were added, which tell shards from copies.
    """
    pooled = step.clipping.tensor_norm is None
    outcome: Outcome = _submit(ranges.guarded(step), backend, pooled, replicas, terms)
    return outcome


def norm(
    measuring: Measuring, backend: str | None = None, *, pooled: bool = False, replicas: bool = False
) -> jax.Array:
    """`pooled` lets shards move all rows into the first, so as to all-reduce only that."""
    measures: jax.Array = _submit(measuring, backend, pooled, replicas)
    return measures


def accumulate(
    accumulation: Accumulation, backend: str | None = None, *, pooled: bool = False, replicas: bool = False
) -> Accumulated:
    """The scale must be finite. `pooled` is as in `norm`."""
    accumulated: Accumulated = _submit(accumulation, backend, pooled, replicas)
    return accumulated
