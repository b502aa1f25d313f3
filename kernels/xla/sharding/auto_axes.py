"""Private: partitions a custom call over Auto mesh axes, where XLA would otherwise gather its operands."""

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.interpreters import mlir

from ...tables import BLOCK
from .. import primitives
from ..requests import Call
from . import shards

_AXIS = "fusestep_devices"


def _scaled_leaves(call: Call, operands: Sequence[Any]) -> set[int]:
    """Those with 8-bit moments, which can be split only into whole blocks."""
    leaves = call.request(operands).leaves if call.kernel == "update" else ()
    return {index for index, leaf in enumerate(leaves) if leaf.has_scales}


def _sharding_rule(call: Call, operands: Sequence[Any], results: Sequence[Any]) -> SdyShardingRule:
    """The tensors of a leaf share their axes, and nothing else is split."""
    leaders, scaled = call.leaders(operands), _scaled_leaves(call, operands)
    unsplit: list[str] = []
    block_sizes: dict[str, Any] = {}

    def own(name: str) -> str:
        unsplit.append(name)
        return name

    def mapping(name: str, leaf: int | None, shape: tuple[int, ...]) -> ArrayMapping:
        if leaf is None or len(shape) != leaders[leaf].ndim:
            return ArrayMapping(*(own(f"{name}_{axis}") for axis in range(len(shape))))
        factors: list[Any] = [f"leaf{leaf}_{axis}" for axis in range(len(shape))]
        if leaf in scaled and shape:
            length = leaders[leaf].shape[-1]
            has_blocks, is_scales = length > BLOCK and length % BLOCK == 0, shape[-1] != length
            if is_scales and not has_blocks:
                factors[-1] = own(f"{name}_last")
            elif has_blocks and not is_scales:
                block_sizes[f"block{leaf}"] = BLOCK
                factors[-1] = CompoundFactor(factors[-1], f"block{leaf}")
        return ArrayMapping(*factors)

    def mappings(name: str, leaves: Sequence[int | None], types: Sequence[Any]) -> tuple[ArrayMapping, ...]:
        return tuple(mapping(f"{name}{i}", leaves[i], each.shape) for i, each in enumerate(types))

    return SdyShardingRule(
        (*mappings("operand", call.leaf_of, operands), ArrayMapping()),
        mappings("result", call.leaf_of_results, results),
        need_replication_factors=tuple(unsplit),
        **block_sizes,
    )


def _shard_numbers(tensor: Any, mesh: Any) -> list[int]:
    """Which shard each device has, in C order. Nothing if they are uneven, and so padded."""
    try:
        tensor.sharding.shard_shape(tensor.shape)
    except ValueError:
        return []
    indices = tensor.sharding.devices_indices_map(tensor.shape)
    corners = [tuple(part.start or 0 for part in indices[device]) for device in mesh.devices.flat]
    number_of = {corner: number for number, corner in enumerate(sorted(set(corners)))}
    return [number_of[corner] for corner in corners]


def _partition(call: Call, mesh: Any, operands: Sequence[Any]) -> tuple[Any, ...]:
    whole = jax.NamedSharding(mesh, jax.P())
    leaders = call.leaders(operands[:-1])
    # A leaf follows its most finely split tensor, to which the others can be cut without being gathered.
    chosen: list[Any] = [whole] * len(leaders)
    numbers = np.zeros((len(leaders), mesh.size), np.uint32)
    scaled = _scaled_leaves(call, operands[:-1])
    for index, (operand, leaf) in enumerate(zip(operands[:-1], call.leaf_of, strict=True)):
        if leaf is None or operand.shape != leaders[leaf].shape or operand.sharding == chosen[leaf]:
            continue
        if max(own := _shard_numbers(operand, mesh), default=0) <= numbers[leaf].max():
            continue
        if leaf in scaled and (shard := operand.sharding.shard_shape(operand.shape))[-1] % BLOCK:
            if index >= call.written:
                continue  # the compiler's own split of a gradient, which it has to gather again
            shards.require_whole_blocks(f"leaf {leaf}", shard)
        chosen[leaf], numbers[leaf] = operand.sharding, own

    def shardings(leaves: Sequence[int | None]) -> tuple[Any, ...]:
        return tuple(whole if leaf is None else chosen[leaf] for leaf in leaves)

    def number(leaf: int) -> Any:
        return jnp.asarray(numbers[leaf])[jax.lax.axis_index(_AXIS)] if numbers[leaf].any() else 0

    def on_each_device(*local: jax.Array) -> tuple[jax.Array, ...]:
        copies = tuple(mesh.size // (int(last) + 1) for last in numbers.max(axis=1))
        layout = shards.Shards((_AXIS,) if numbers.any() else (), copies, number)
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
