"""Private: runs a request on one device's shards, with the one all-reduce that its measures need."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ...tables import BLOCK
from .. import measures, portable, primitives
from ..promotion import standard_promotion
from ..protocol import XlaStep
from ..requests import Call, Request, flatten, measures_itself, tensors_of

# For each leaf, the manual axes along which it may differ.
Variation = tuple[frozenset[Any], ...]


class Shards(NamedTuple):
    """How the leaves lie on the devices."""

    axes: tuple[Any, ...]  # those along which any leaf is split
    copies: tuple[int, ...]  # of each leaf's every element, along those axes
    number: Callable[[int], Any]  # which of a leaf's shards this device has

    def total(self, local: jax.Array, pooled: bool) -> jax.Array:
        """Measures over all shards, in which a replicated element counts once."""
        if not self.axes:
            return local
        shares = measures.whole(local) / np.array(self.copies, local.dtype)[:, None]
        total = jax.lax.psum(shares.sum(0, keepdims=True) if pooled else shares, self.axes)
        total = jnp.pad(total, ((0, len(shares) - len(total)), (0, 0)))
        return total if local.ndim == total.ndim else measures.in_parts(total)


def explicit_mesh(types: Sequence[Any]) -> Any:
    """The mesh of these arrays if it has Explicit axes, or None."""
    return next((each.sharding.mesh for each in types if each.sharding.mesh.explicit_axes), None)


def variation(tensors: Sequence[jax.Array]) -> Variation:
    return tuple(primitives.varying_axes(jax.typeof(tensor)) for tensor in tensors)


def in_shard_map(
    call: Call, operands: Sequence[jax.Array], axes: Sequence[Any], of_terms: Variation = ()
) -> Shards:
    """A leaf is split along those of these manual axes where its gradient varies, or its sum's terms did.

    Its parameter would not do, nor a sum made like it: a replica may have been cast to varying, to take each
    device's own gradient.
    """
    of_grads = variation(tensors_of(call.request(operands))[1])
    used = tuple(axis for axis in axes if any(axis in own for own in of_grads))
    varying = of_terms or of_grads
    copies = tuple(math.prod(jax.lax.axis_size(axis) for axis in used if axis not in own) for own in varying)

    def number(leaf: int) -> Any:
        own = tuple(axis for axis in used if axis in varying[leaf])
        return jax.lax.axis_index(own) if own else 0

    return Shards(used, copies, number)


def require_whole_blocks(label: str, shard_shape: tuple[int, ...]) -> None:
    if shard_shape[-1] % BLOCK:
        raise ValueError(
            f"moment_bits=8 needs each shard's last axis to be a multiple of {BLOCK}, but {label} has shards "
            f"of shape {shard_shape}; replicate it, or use moment_bits=16"
        )


def _with_offsets(step: XlaStep, shards: Shards) -> XlaStep:
    """Gives each shard noise of its own. That is one device's noise if only the first axis is split."""
    if step.noise is None:
        return step
    offsets = []
    for index, leaf in enumerate(step.leaves):
        size = next((scales.size * BLOCK for scales in leaf.scales if scales is not None), leaf.param.size)
        number = shards.number(index)
        offset = 0 if isinstance(number, int) else number.astype(jnp.uint32) * np.uint32(size % 2**32)
        offsets.append(offset)
    return step._replace(noise=step.noise._replace(offsets=tuple(offsets)))


@jax.custom_jvp
def _without_derivative(operands: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return operands


@_without_derivative.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
    """State that is packed or rounded by its bits would drop terms of the derivative without a sign."""
    raise NotImplementedError(
        "fusestep's step cannot be differentiated with 16-bit parameters or with moment_bits below 32"
    )


def partitioned(function: Callable[..., Any], operands: Sequence[jax.Array], specs: Any) -> Any:
    """Calls `function`. Over Explicit axes the compiler partitions it, and its results get these specs."""
    mesh = explicit_mesh([jax.typeof(operand) for operand in operands])
    if mesh is None:
        return function(*operands)
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(*operands)


def _in_jnp(*operands: jax.Array, call: Call) -> Sequence[jax.Array]:
    """With no primitive, so that it can be differentiated. The compiler partitions it."""

    def results(*arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(portable.JNP.run(call.kernel, call.request(arrays)))

    if call.kernel == "update" and any(leaf.is_packed for leaf in call.request(operands).leaves):
        operands = _without_derivative(operands)
    written = [jax.typeof(operand).sharding.spec for operand in operands[: call.written]]
    summaries = [jax.P()] * (len(call.leaf_of_results) - call.written)
    return list(partitioned(results, operands, written + summaries))


def _run_here(request: Request, like: Call) -> Sequence[jax.Array]:
    call, operands = flatten(request, like.backend, like.pooled)
    return (_in_jnp if call.backend == "jnp" else primitives.bind)(*operands, call=call)


@standard_promotion()
def run(call: Call, shards: Shards, operands: Sequence[jax.Array]) -> list[jax.Array]:
    request = call.request(operands)
    if call.kernel != "update":
        *sums, local = _run_here(request, call)
        return [*sums, shards.total(local, call.pooled)]
    if shards.axes:
        if measures_itself(request):
            (local,) = _run_here(request.measuring, call)
            request = request._replace(measures=shards.total(local, call.pooled))
        request = _with_offsets(request, shards)
    return list(_run_here(request, call))
