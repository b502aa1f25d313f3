"""Private: runs a request on one device's shards, with the one all-reduce that its measures need."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import measures, primitives
from .protocol import Accumulated, Step
from .requests import Call, Request, flatten, measures_itself


class Shards(NamedTuple):
    """How the leaves lie on the devices."""

    axes: tuple[Any, ...] = ()  # those along which any leaf is split
    copies: tuple[int, ...] = ()  # of each leaf's every element, along those axes

    def total(self, local: jax.Array, pooled: bool) -> jax.Array:
        """Measures over all shards, in which a replicated element counts once."""
        if not self.axes:
            return local
        shares = measures.whole(local) / np.array(self.copies, local.dtype)[:, None]
        total = jax.lax.psum(shares.sum(0, keepdims=True) if pooled else shares, self.axes)
        total = jnp.pad(total, ((0, len(shares) - len(total)), (0, 0)))
        return total if local.ndim == total.ndim else measures.in_parts(total)


def on_path(path: Any, kernel: str, request: Request) -> Any:
    """A path of `protocol` takes its measures whole."""
    if isinstance(request, Step) and request.noise is not None:
        raise ValueError("master_bits and moment_bits need the C library's custom call, on the CPU or CUDA")
    if isinstance(request, Step) and request.measures is not None:
        request = request._replace(measures=measures.whole(request.measures))
    return getattr(path, kernel)(request)


def _run_here(request: Request, like: Call) -> Any:
    call, operands = flatten(request, like.backend, like.pooled)
    if call.backend == "jnp":
        from . import portable

        return on_path(portable.JNP, call.kernel, request)
    return call.outcome(operands, primitives.bind(*operands, call=call))


def run(call: Call, shards: Shards, operands: Sequence[jax.Array]) -> list[jax.Array]:
    request = call.request(operands)
    if isinstance(request, Step) and shards.axes and measures_itself(request):
        request = request._replace(measures=shards.total(_run_here(request.measuring, call), call.pooled))
    outcome = _run_here(request, call)
    if isinstance(outcome, Accumulated):
        outcome = outcome._replace(measures=shards.total(outcome.measures, call.pooled))
    elif call.kernel == "norm":
        outcome = shards.total(outcome, call.pooled)
    elif request.clipping.max_norm is None:  # a NaN here would trip jax.debug_nans
        outcome = outcome._replace(grad_norm=jnp.zeros_like(outcome.grad_norm))
    return jax.tree.leaves(outcome)
