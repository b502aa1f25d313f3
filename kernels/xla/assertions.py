"""Private: raises from inside a compiled program.

Each function returns an int32 zero. Add it to something that the program needs, or the check is dropped.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

from .native import handlers

_REQUIRE = Primitive(handlers.REQUIRE)


def on_cpu(holds: jax.Array, rule: str, value: jax.Array) -> jax.Array:
    """Costs a microsecond on the CPU. Other platforms and exported programs go without the check."""
    zero: jax.Array = _REQUIRE.bind(holds, jax.lax.stop_gradient(jnp.asarray(value, jnp.float32)), rule=rule)
    return zero


def on_any_platform(holds: jax.Array, message: str) -> jax.Array:
    """By a Python callback, which keeps the program out of JAX's persistent cache and makes a GPU wait."""

    def check(holds: Any) -> Any:
        # Under vmap both branches of a cond run.
        if not np.all(holds):
            raise ValueError(message)
        return np.zeros(np.shape(holds), np.int32)

    def on_host() -> Any:
        return jax.pure_callback(check, jax.ShapeDtypeStruct((), np.int32), holds, vmap_method="expand_dims")

    zero: jax.Array = jax.lax.cond(holds, lambda: np.int32(0), on_host)
    return zero


def _batch(operands: Sequence[jax.Array], _: Any, *, rule: str) -> tuple[jax.Array, None]:
    """One check for the whole batch, which reports the least of the values that fail."""
    holds, value = operands
    return _REQUIRE.bind(holds.all(), jnp.where(holds, jnp.inf, value).min(initial=jnp.inf), rule=rule), None


def _lower_to_zero(ctx: Any, *operands: Any, rule: str) -> Any:
    return [mlir.ir_constant(np.int32(0))]


def _lower_to_handler(ctx: Any, *operands: Any, rule: str) -> Any:
    if ctx.module_context.lowering_parameters.for_export:
        return _lower_to_zero(ctx, rule=rule)
    handlers.register("cpu")
    return jax.ffi.ffi_lowering(handlers.REQUIRE)(ctx, *operands, rule=rule)


_REQUIRE.def_impl(functools.partial(xla.apply_primitive, _REQUIRE))
_REQUIRE.def_abstract_eval(lambda holds, value, rule: holds.update(dtype=np.dtype(np.int32)))
batching.primitive_batchers[_REQUIRE] = _batch
mlir.register_lowering(_REQUIRE, _lower_to_zero)
mlir.register_lowering(_REQUIRE, _lower_to_handler, platform="cpu")
