"""Private: the Pallas kernels for TPUs. Their bodies are the jnp formulas; this only moves the blocks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ..protocol import MEASURE_COLUMNS, XlaLeaf
from . import formula, squares
from .formula import Coefficients, Scaling
from .squares import Gauge
from .tiling import Tiling

# Operations on each element, which XLA's scheduler weighs against the bytes.
_UPDATE_FLOPS = 16
_MEASURE_FLOPS = 8


@functools.partial(jax.jit, static_argnames=("tiling", "interpret"))
def update(
    leaf: XlaLeaf, grad: Array, scaling: Scaling, c: Coefficients, *, tiling: Tiling, interpret: bool
) -> XlaLeaf:
    """`formula.update`, in place."""
    scalars, scalars_tree = jax.tree.flatten((scaling, c))
    state, state_tree = jax.tree.flatten(jax.tree.map(tiling.as_stored, leaf))

    def kernel(scalars_ref: Any, grad_ref: Any, *refs: Any) -> None:
        old = jax.tree.unflatten(state_tree, [ref[...] for ref in refs[: len(state)]])
        new = formula.update(old, grad_ref[...], *_read(scalars_ref, scalars_tree))
        for ref, block in zip(refs[len(state) :], jax.tree.leaves(new), strict=True):
            ref[...] = block

    written = _call(
        kernel,
        scalars,
        [tiling.as_stored(grad), *(state if interpret else map(_unstaged, state))],
        tiling,
        name="fusestep_update",
        out_shape=[_result(x.shape, x.dtype, x) for x in state],
        out_specs=[_blocks(tiling)] * len(state),
        input_output_aliases={2 + i: i for i in range(len(state))},
        flops=_UPDATE_FLOPS * grad.size,
        roots=grad.size,
        interpret=interpret,
    )
    new: XlaLeaf = jax.tree.unflatten(state_tree, map(tiling.as_given, written))
    return new


@functools.partial(jax.jit, static_argnames=("tiling", "interpret"))
def read(tensor: Array, gauge: Gauge, *, tiling: Tiling, interpret: bool) -> Array:
    """`squares.reading`. Each block gives its own, so no sum runs long and a chip's cores share nothing."""
    scalars, scalars_tree = jax.tree.flatten(gauge)

    def kernel(scalars_ref: Any, tensor_ref: Any, reading_ref: Any) -> None:
        block = _without_padding(tensor_ref[...].astype(jnp.float32), tiling)
        for column, value in enumerate(squares.reading(block, _read(scalars_ref, scalars_tree))):
            reading_ref[0, column] = value

    row = (1, MEASURE_COLUMNS)
    (rows,) = _call(
        kernel,
        scalars,
        [tiling.as_stored(tensor)],
        tiling,
        name="fusestep_norm",
        out_shape=[_result((*tiling.grid, *row), jnp.float32, tensor)],
        out_specs=[
            pl.BlockSpec((*[None] * len(tiling.grid), *row), lambda *at: (*at, 0, 0), memory_space=pltpu.SMEM)
        ],
        flops=_MEASURE_FLOPS * tensor.size,
        roots=0,
        interpret=interpret,
    )
    return squares.merged(rows.reshape(-1, MEASURE_COLUMNS))


def _call(
    kernel: Any,
    scalars: list[Array],
    tensors: list[Array],
    tiling: Tiling,
    *,
    out_shape: list[jax.ShapeDtypeStruct],
    flops: int,
    roots: int,
    **options: Any,
) -> list[Array]:
    operands = [jnp.stack(scalars), *tensors]
    traffic = sum(x.nbytes for x in operands) + sum(x.size * x.dtype.itemsize for x in out_shape)
    return list(
        pl.pallas_call(
            kernel,
            out_shape=out_shape,
            grid=tiling.grid,
            in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), *[_blocks(tiling)] * len(tensors)],
            cost_estimate=pl.CostEstimate(flops=flops, transcendentals=roots, bytes_accessed=traffic),
            compiler_params=pltpu.CompilerParams(dimension_semantics=[pltpu.PARALLEL] * len(tiling.grid)),
            **options,
        )(*operands)
    )


def _result(shape: tuple[int, ...], dtype: Any, source: Array) -> jax.ShapeDtypeStruct:
    """Inside shard_map, it varies between devices as its source does."""
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.typeof(source).manual_axis_type)


def _unstaged(x: Array) -> Array:
    """XLA would copy some of the state into fast memory and back, around a kernel that streams it anyway."""
    pinned: Array = pltpu.with_memory_space_constraint(x, pltpu.HBM)
    return pinned


def _blocks(tiling: Tiling) -> pl.BlockSpec:
    return pl.BlockSpec(tiling.block, lambda *at: at)


def _read(scalars_ref: Any, tree: Any) -> Any:
    return tree.unflatten(scalars_ref[i] for i in range(tree.num_leaves))


def _without_padding(block: Array, tiling: Tiling) -> Array:
    """What a ragged block holds past the tensor's edge is arbitrary."""
    for axis, (size, step) in enumerate(zip(tiling.shape, tiling.block, strict=True)):
        if size % step:
            inside = lax.broadcasted_iota(jnp.int32, block.shape, axis) < size - pl.program_id(axis) * step
            block = jnp.where(inside, block, 0)
    return block
