"""Private: update, norm and accumulate, for the front ends that run on XLA.

`backend` is None, "custom_call" or "jnp". Arrays that are sharded outside `shard_map` are worked on where
they lie. Inside it, an array that varies along the mesh is one shard of a leaf, unless `replicas` says that
each device holds a whole leaf of its own. Measures cover all shards, and may have a leading axis of parts.
"""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from . import lowering, ranges, shards
from .primitives import varying_axes
from .protocol import Accumulated, Accumulation, Measuring, Outcome, Step
from .requests import Call, Request, flatten, measures_itself

BACKENDS = (None, "custom_call", "jnp")

lowering.register()


def _leaders(call: Call, operands: Sequence[Any]) -> list[Any]:
    """The type of each leaf's first tensor."""
    first: dict[int | None, Any] = {}
    for operand, leaf in zip(operands, call.leaf_of, strict=True):
        first.setdefault(leaf, operand)
    return [jax.typeof(operand) for leaf, operand in first.items() if leaf is not None]


def _on_shards(call: Call, whole_along: frozenset[Any], *operands: jax.Array) -> list[jax.Array]:
    split = [varying_axes(leader) - whole_along for leader in _leaders(call, operands)]
    mesh = jax.sharding.get_abstract_mesh()
    axes = tuple(axis for axis in mesh.manual_axes if any(axis in own for own in split))
    copies = tuple(math.prod(mesh.shape[axis] for axis in axes if axis not in own) for own in split)
    return shards.run(call, shards.Shards(axes, copies), operands)


def _warn_of_unknown_shards(mesh: Any) -> None:
    axes = [axis for axis in mesh.manual_axes if mesh.shape[axis] > 1]
    if axes and not varying_axes(jax.typeof(jax.lax.axis_index(axes[0]))):
        warnings.warn(
            "under pmap, or shard_map with check_vma=False, fusestep cannot tell shards from copies: each "
            "device clips and skips by its own gradients, which is right only if all hold the same",
            stacklevel=2,
        )


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _run(call: Call, replicas: bool, *operands: jax.Array) -> Sequence[jax.Array]:
    mesh = jax.sharding.get_abstract_mesh()
    if not replicas and measures_itself(call.request(operands)):
        _warn_of_unknown_shards(mesh)
    local = functools.partial(_on_shards, call, frozenset(mesh.manual_axes if replicas else ()))
    if mesh.empty:
        meshes = (jax.typeof(operand).sharding.mesh for operand in operands)
        mesh = next((each for each in meshes if not each.empty), mesh)
    if not mesh.explicit_axes:
        return local(*operands)

    leaders = _leaders(call, operands)

    def specs(leaves: Sequence[int | None]) -> list[jax.P]:
        return [jax.P() if leaf is None else leaders[leaf].sharding.spec for leaf in leaves]

    placed = [
        jax.reshard(operand, jax.NamedSharding(mesh, spec))
        for operand, spec in zip(operands, specs(call.leaf_of), strict=True)
    ]
    results: list[jax.Array] = jax.shard_map(
        local,
        mesh=mesh,
        # The default leaves out an axis that an enclosing vmap has taken.
        axis_names=set() if mesh.are_all_axes_explicit else set(mesh.explicit_axes),
        in_specs=tuple(specs(call.leaf_of)),
        out_specs=specs(call.leaf_of_results),
    )(*placed)
    return results


def _submit(request: Request, backend: str | None, pooled: bool, replicas: bool) -> Any:
    call, operands = flatten(request, backend, pooled)
    return call.outcome(operands, _run(call, replicas, *operands))


def update(step: Step, backend: str | None = None, *, replicas: bool = False) -> Outcome:
    """Static scalars must be in range. An operand that is not skips the step."""
    outcome: Outcome = _submit(ranges.guarded(step), backend, step.clipping.tensor_norm is None, replicas)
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
