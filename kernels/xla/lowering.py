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
from .protocol import Accumulated, Outcome, Path, XlaStep
from .requests import Call
from .sharding import auto_axes, shards


def _in_parts(outcome: Any) -> Any:
    if isinstance(outcome, Accumulated):
        return outcome._replace(measures=measures.in_parts(outcome.measures))
    return measures.in_parts(outcome) if isinstance(outcome, jax.Array) else outcome


def _in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays: jax.lax.map(lambda member: function(*member), arrays)


def _inline(ctx: Any, operands: Sequence[Any], call: Call, kernel: Callable[[Any], Any], mapper: Any) -> Any:
    def function(*arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(kernel(call.request(arrays)))

    for _ in range(call.batch_rank):
        function = mapper(function)
    return mlir.lower_fun(function)(ctx, *operands)


def _portable(ctx: Any, operands: Sequence[Any], call: Call, path: Path) -> Any:
    def kernel(request: Any) -> Any:
        return _in_parts(shards.on_path(path, call.kernel, request))

    return _inline(ctx, operands, call, kernel, jax.vmap if path is portable.JNP else _in_turn)


def _jnp_instead(ctx: Any, operands: Sequence[Any], call: Call, obstacle: str) -> Any:
    if call.backend == "custom_call":
        raise ValueError(f'backend="custom_call" cannot run {obstacle}; pass backend=None or "jnp"')
    return _portable(ctx, operands, call, portable.JNP)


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


def _lower_to_handler(platform: str, ctx: Any, *operands: Any, call: Call) -> Any:
    request = call.request(ctx.avals_in)
    if platform == "cuda" and call.kernel == "update" and custom_calls.has_traced_settings(request):
        return _jnp_instead(
            ctx, operands, call, "on CUDA with traced betas, eps, decay or thresholds, or compact shards"
        )
    if (count := _automatic_devices(ctx)) > 1:
        devices = handlers.devices_of(platform)[:count]
        if isinstance(ctx.module_context.axis_context, mlir.SPMDAxisContext) or call.batch_rank:
            return _jnp_instead(
                ctx, operands, call, "over Auto mesh axes under vmap, or beside Explicit or manual axes"
            )
        if len(devices) < count or ctx.module_context.lowering_parameters.for_export:
            return _jnp_instead(ctx, operands, call, "over Auto mesh axes in a program for other devices")
        handlers.register(platform)
        return auto_axes.lower(ctx, operands, call, devices)
    if call.kernel == "norm" and request.clip_value is not None:
        return _portable(ctx, operands, call, portable.JNP)
    handlers.register(platform)
    kernel = getattr(custom_calls, call.kernel)
    if platform == "cuda" and call.kernel == "update":
        kernel = _update_on_cuda
    with jax.enable_x64(True):
        return _inline(ctx, operands, call, kernel, _in_turn)


def _lower_for_tpu(ctx: Any, *operands: Any, call: Call) -> Any:
    if _automatic_devices(ctx) > 1:
        return _jnp_instead(ctx, operands, call, "on TPUs over Auto mesh axes, outside shard_map")
    return _portable(ctx, operands, call, portable.PALLAS)


def _lower_elsewhere(ctx: Any, *operands: Any, call: Call) -> Any:
    return _jnp_instead(ctx, operands, call, "on this platform")


@standard_promotion()
def _lower(rule: Callable[..., Any], ctx: Any, *operands: Any, call: Call) -> Any:
    if mesh := shards.explicit_mesh(ctx.avals_in):
        return _over_explicit_axes(ctx, operands, call, mesh)
    return rule(ctx, *operands, call=call)


def register() -> None:
    rules: dict[str | None, Callable[..., Any]] = {None: _lower_elsewhere, "tpu": _lower_for_tpu}
    rules |= {platform: functools.partial(_lower_to_handler, platform) for platform in handlers.PLATFORMS}
    for primitive in primitives.PRIMITIVES.values():
        for platform, rule in rules.items():
            mlir.register_lowering(primitive, functools.partial(_lower, rule), platform=platform)
