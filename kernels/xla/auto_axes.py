"""Private: partitions a custom call over Auto mesh axes, where XLA would otherwise gather its operands."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.interpreters import mlir

from . import primitives, shards
from .requests import Call

_AXIS = "fusestep_devices"


def _sharding_rule(call: Call, operands: Sequence[Any], results: Sequence[Any]) -> SdyShardingRule:
    """The tensors of a leaf share their axes, and nothing else is split."""
    unsplit: list[str] = []

    def mapping(name: str, leaf: int | None, rank: int) -> ArrayMapping:
        factors = [f"{name if leaf is None else f'leaf{leaf}'}_{axis}" for axis in range(rank)]
        unsplit.extend(factors if leaf is None else ())
        return ArrayMapping(*factors)

    def mappings(name: str, leaves: Sequence[int | None], types: Sequence[Any]) -> tuple[ArrayMapping, ...]:
        return tuple(mapping(f"{name}{i}", leaves[i], each.ndim) for i, each in enumerate(types))

    return SdyShardingRule(
        (*mappings("operand", call.leaf_of, operands), ArrayMapping()),
        mappings("result", call.leaf_of_results, results),
        need_replication_factors=tuple(unsplit),
    )


def _pieces(tensor: Any) -> int:
    """How many different shards it has."""
    tiling = tensor.sharding._to_xla_hlo_sharding(tensor.ndim)
    return 1 if tiling.is_replicated() else math.prod(tiling.tile_assignment_dimensions()[: tensor.ndim])


def _partition(call: Call, mesh: Any, operands: Sequence[Any]) -> tuple[Any, ...]:
    # A leaf follows its most finely split tensor, to which the others can be cut without being gathered.
    leaders: dict[int | None, Any] = {}
    for operand, leaf in zip(operands[:-1], call.leaf_of, strict=True):
        if leaf is not None and (leaf not in leaders or _pieces(operand) > _pieces(leaders[leaf])):
            leaders[leaf] = operand
    for leader in leaders.values():
        leader.sharding.shard_shape(leader.shape)  # raises if shards are uneven, and so padded
    copies = tuple(mesh.size // _pieces(leaders[leaf]) for leaf in range(len(leaders)))
    layout = shards.Shards((_AXIS,), copies) if min(copies) < mesh.size else shards.Shards()

    def shardings(leaves: Sequence[int | None]) -> tuple[Any, ...]:
        whole = jax.NamedSharding(mesh, jax.P())
        return tuple(whole if leaf is None else leaders[leaf].sharding for leaf in leaves)

    def on_each_device(*local: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(shards.run(call, layout, local[:-1]))

    return mesh, on_each_device, shardings(call.leaf_of_results), shardings((*call.leaf_of, None))


def lower(ctx: Any, operands: Sequence[Any], call: Call, devices: Sequence[jax.Device]) -> Any:
    """`devices` need only be as many as the program's, since shardings count devices by position."""
    partitioned = custom_partitioning(lambda *arrays: tuple(primitives.bind(*arrays[:-1], call=call)))
    partitioned.def_partition(
        lambda mesh, operands, _: _partition(call, mesh, operands),
        infer_sharding_from_operands=lambda mesh, operands, _: _partition(call, mesh, operands)[2],
        decode_shardings=False,
        sharding_rule=_sharding_rule(call, ctx.avals_in, ctx.avals_out),
    )
    # The call's static part is not in the program until it is partitioned. As a last operand, its digest
    # keeps the compilation cache from taking one call for another.
    digest = np.uint32(zlib.crc32(repr(tuple(call)).encode()))
    mesh = jax.sharding.AbstractMesh((len(devices),), (_AXIS,))
    module = ctx.module_context.replace(axis_context=mlir.ShardingContext(len(devices), tuple(devices), mesh))
    rule = mlir.lower_fun(lambda *arrays: partitioned(*arrays, digest))
    return rule(ctx.replace(module_context=module), *operands)
