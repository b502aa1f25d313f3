"""Private: what the primitives become on each platform."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from . import measures, portable, primitives
from .native import custom_calls, handlers
from .promotion import standard_promotion
from .protocol import Outcome, XlaStep
from .requests import Call
from .sharding import auto_axes, shards


def _in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays: jax.lax.map(lambda member: function(*member), arrays)


def _inline(ctx: Any, operands: Sequence[Any], call: Call, kernel: Callable[[Any], Any], mapper: Any) -> Any:
    def function(*arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(kernel(call.request(arrays)))

    for _ in range(call.batch_rank):
        function = mapper(function)
    return mlir.lower_fun(function)(ctx, *operands)


def _portable(ctx: Any, operands: Sequence[Any], call: Call, path: portable.PortablePath) -> Any:
    def kernel(request: Any) -> Any:
        *others, last = jax.tree.leaves(path.run(call.kernel, request))
        return [*others, last if call.kernel == "update" else measures.in_parts(last)]

    return _inline(ctx, operands, call, kernel, jax.vmap if path is portable.JNP else _in_turn)


def _automatic_devices(ctx: Any) -> int:
    """Over how many devices the compiler is still to partition this call."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return math.prod(size for axis, size in context.mesh.shape.items() if axis not in context.manual_axes)
    return int(context.num_devices)


def _over_explicit_axes(ctx: Any, operands: Sequence[Any], call: Call, mesh: Any) -> Any:
    """Here, and not when tracing, since JAX would gather a `shard_map` under a `vmap` of a sharded axis."""
    batch_axes = jax.tree.leaves(tuple(ctx.avals_in[0].sharding.spec[: call.batch_rank]))
    axes = [axis for axis in mesh.explicit_axes if axis not in batch_axes]
    member = call._replace(batch_rank=0)

    def function(*arrays: jax.Array) -> list[jax.Array]:
        return shards.run(member, shards.in_shard_map(member, arrays, axes), arrays)

    for _ in range(call.batch_rank):
        function = jax.vmap(function)
    mapped = jax.shard_map(
        function,
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=tuple(each.sharding.spec for each in ctx.avals_in),
        out_specs=[each.sharding.spec for each in ctx.avals_out],
    )
    return mlir.lower_fun(mapped)(ctx, *operands)


def _update_on_cuda(step: XlaStep) -> Outcome:
    """A negative count is taken for zero, as in jnp. The library would skip, and could not raise."""
    return custom_calls.update(step._replace(steps=jnp.maximum(step.steps, 0)))


def _obstacle(platform: str | None, ctx: Any, call: Call) -> str | None:
    """Where this call is, in an error's words, if neither a handler nor a Pallas kernel can run it there."""
    if platform is None:
        return "on this platform"
    is_cuda_update = platform == "cuda" and call.kernel == "update"
    if is_cuda_update and custom_calls.has_traced_settings(call.request(ctx.avals_in)):
        return "on CUDA with traced betas, eps, decay or thresholds, or compact shards"
    if (count := _automatic_devices(ctx)) == 1:
        return None
    if platform == "tpu":
        return "on TPUs over Auto mesh axes, outside shard_map"
    if isinstance(ctx.module_context.axis_context, mlir.SPMDAxisContext) or call.batch_rank:
        return "over Auto mesh axes under vmap, or beside Explicit or manual axes"
    if len(handlers.devices_of(platform)) < count or ctx.module_context.lowering_parameters.for_export:
        return "over Auto mesh axes in a program for other devices"
    return None


def _to_handler(platform: str, ctx: Any, operands: Sequence[Any], call: Call) -> Any:
    if (count := _automatic_devices(ctx)) > 1:
        handlers.register(platform)
        return auto_axes.lower(ctx, operands, call, handlers.devices_of(platform)[:count])
    if call.kernel == "norm" and call.request(ctx.avals_in).clip_value is not None:
        return _portable(ctx, operands, call, portable.JNP)
    handlers.register(platform)
    is_cuda_update = platform == "cuda" and call.kernel == "update"
    kernel = _update_on_cuda if is_cuda_update else getattr(custom_calls, call.kernel)
    with jax.enable_x64(True):
        return _inline(ctx, operands, call, kernel, _in_turn)


@standard_promotion()
def _lower(platform: str | None, ctx: Any, *operands: Any, call: Call) -> Any:
    if mesh := shards.explicit_mesh(ctx.avals_in):
        return _over_explicit_axes(ctx, operands, call, mesh)
    obstacle = _obstacle(platform, ctx, call)
    if obstacle and call.backend == "custom_call":
        raise ValueError(f'backend="custom_call" cannot run {obstacle}; pass backend=None or "jnp"')
    if obstacle or platform not in handlers.PLATFORMS:
        return _portable(ctx, operands, call, portable.JNP if obstacle else portable.PALLAS)
    return _to_handler(platform, ctx, operands, call)


def register() -> None:
    for primitive in primitives.PRIMITIVES.values():
        for platform in (*handlers.PLATFORMS, "tpu", None):
            mlir.register_lowering(primitive, functools.partial(_lower, platform), platform=platform)
