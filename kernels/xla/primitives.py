"""Private: the JAX primitives for update, norm and accumulate, with their types and transformations.

They work on the arrays that they are given. Inside `shard_map` that is one device's, and nothing is reduced.
"""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from . import measures
from .native import handlers
from .protocol import MEASURE_COLUMNS, widest
from .requests import Call, measures_itself, tensors_of


def varying_axes(*types: Any) -> frozenset[Any]:
    """The axes of the enclosing `shard_map` along which any of these may differ."""
    return frozenset().union(*(each.manual_axis_type.varying for each in types))


def _varying(original: Any, axes: frozenset[Any]) -> Any:
    return original.update(weak_type=False, manual_axis_type=original.manual_axis_type.update(varying=axes))


def _result_types(*operands: Any, call: Call) -> list[Any]:
    request = call.request(operands)
    _, read = tensors_of(request)
    # Offsets come last, and each varies only as its own leaf does.
    offsets = request.noise.offsets if call.kernel == "update" and request.noise else None
    others = operands[: len(operands) - sum(not isinstance(offset, int) for offset in offsets or ())]
    shared = varying_axes(*others[call.written + len(read) :])
    measured = others if call.kernel == "accumulate" else others[call.written :]
    overall = varying_axes(*measured) if measures_itself(request) else shared
    axes = [(overall if call.kernel == "update" else shared) for _ in read]
    for operand, leaf in zip(operands, call.leaf_of, strict=True):
        if leaf is not None:
            axes[leaf] |= varying_axes(operand)

    def summary(shape: tuple[int, ...], dtype: Any) -> Any:
        like, batch = operands[0], slice(call.batch_rank)
        sharding = like.sharding.update(spec=jax.P(*like.sharding.spec[batch], *[None] * len(shape)))
        return _varying(like.update(shape=like.shape[batch] + shape, dtype=dtype, sharding=sharding), overall)

    written = [
        _varying(operands[i], axes[leaf]) for i, leaf in enumerate(call.leaf_of_results) if leaf is not None
    ]
    real = widest(tuple(written) or read)
    if call.kernel == "update":
        return written + [summary((), dtype) for dtype in (request.steps.dtype, real, np.dtype(bool))]
    return [*written, summary((measures.PARTS, len(read), MEASURE_COLUMNS), real)]


def bind(*operands: jax.Array, call: Call) -> Sequence[jax.Array]:
    results: Sequence[jax.Array] = PRIMITIVES[call.kernel].bind(*operands, call=call)
    return results


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    """Each member of the batch has a norm and a verdict of its own. The lowering maps over them."""
    if all(dim is None for dim in dims):
        return bind(*operands, call=call), [None] * len(call.leaf_of_results)
    batched = [
        batching.bdim_at_front(operand, dim, axis.size, axis.explicit_mesh_axis)
        for operand, dim in zip(operands, dims, strict=True)
    ]
    results = bind(*batched, call=call._replace(batch_rank=call.batch_rank + 1))
    return results, [0] * len(results)


def _refuse_derivative(*_: Any, call: Call) -> NoReturn:
    raise NotImplementedError(
        f'fusestep\'s {call.kernel} is a custom call, which cannot be differentiated; pass backend="jnp"'
    )


def _primitive(kernel: str) -> Primitive:
    primitive = Primitive(handlers.target(kernel))
    primitive.multiple_results = True
    primitive.def_abstract_eval(_result_types)
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    batching.fancy_primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _refuse_derivative
    return primitive


PRIMITIVES = {kernel: _primitive(kernel) for kernel in handlers.KERNELS}
