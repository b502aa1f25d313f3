"""Private: the state of `adamw`. Users' checkpoints hold it field by field, so its layout is fixed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..kernels.xla.protocol import Leaf, widest
from ._trees import FLOATS, Parameters

_MASTERS = {np.dtype(jnp.bfloat16): (np.dtype(np.int16),), np.dtype(np.float16): (np.dtype(np.float32),)}


class AdamWState(NamedTuple):
    """The state of `fusestep.jax.adamw`. Only the first three fields are public."""

    count: jax.Array  # type: ignore[assignment]  # steps taken, without the skipped ones
    grad_norm: jax.Array | None  # of the last step, before its clip; None without a clip by norm
    skipped: jax.Array  # whether the last call skipped a step
    m: Any
    v: Any
    masters: Any  # None in place of a parameter that needs none
    sums: Any  # None without accumulation
    micro_batches: jax.Array  # in the sums
    seed: jax.Array  # its low and high 32 bits


def full_precision(param: jax.Array) -> tuple[np.dtype[Any], ...]:
    return (widest((param,)),)


def master_dtypes(param: jax.Array) -> tuple[np.dtype[Any], ...]:
    return _MASTERS.get(param.dtype, ())


def gradient_dtypes(param: jax.Array) -> tuple[np.dtype[Any], ...]:
    return tuple(dtype for dtype in FLOATS if dtype != np.float64 or param.dtype == np.float64)


def _beside(params: Parameters, value: Any) -> jax.Array:
    """On the parameters' mesh, where a step would put it, so that the second step need not compile again."""
    for param in params.arrays:
        if not isinstance(param, jax.core.Tracer) and isinstance(param.sharding, jax.NamedSharding):
            return jnp.asarray(value, device=param.sharding.update(spec=jax.P()))
    return jnp.asarray(value)


def initial(params: Parameters, *, has_norm: bool, accumulates: bool, seed: int | jax.Array) -> AdamWState:
    def zeros(dtypes_for: Callable[[jax.Array], tuple[np.dtype[Any], ...]]) -> Any:
        return params.pack(
            [jnp.zeros_like(p, *dtypes_for(p)) if dtypes_for(p) else None for p in params.arrays]
        )

    if isinstance(seed, int):
        seed_words = _beside(params, np.array([seed % 2**32, seed >> 32], np.uint32))
    else:
        seed_words = jnp.stack([seed, seed >> 16 >> 16]).astype(jnp.uint32)
    return AdamWState(
        count=_beside(params, np.int32(0)),
        grad_norm=_beside(params, np.zeros((), widest(params.arrays))) if has_norm else None,
        skipped=_beside(params, np.False_),
        m=zeros(full_precision),
        v=zeros(full_precision),
        masters=zeros(master_dtypes),
        sums=zeros(full_precision) if accumulates else None,
        micro_batches=_beside(params, np.int32(0)),
        seed=seed_words,
    )


def _counter(name: str, value: Any) -> jax.Array:
    counter = jnp.asarray(value)
    if counter.shape or counter.dtype not in (np.int32, np.int64):
        raise TypeError(f"state.{name} must be an int32 scalar, not {counter.dtype} of shape {counter.shape}")
    return counter


def read(params: Parameters, state: Any) -> tuple[AdamWState, tuple[Leaf, ...]]:
    """The state, which may have been loaded as NumPy arrays, and each parameter with its share of it."""
    if not isinstance(state, AdamWState):
        raise TypeError(f"state must come from this optimizer's init, not be a {type(state).__name__}")
    columns = zip(
        params.arrays,
        params.match("state.m", state.m, full_precision),
        params.match("state.v", state.v, full_precision),
        params.match("state.masters", state.masters, master_dtypes),
        strict=True,
    )
    counted = state._replace(
        count=_counter("count", state.count), micro_batches=_counter("micro_batches", state.micro_batches)
    )
    return counted, tuple(Leaf(param, m, v, master=master) for param, m, v, master in columns)


def holding(params: Parameters, state: AdamWState, leaves: tuple[Leaf, ...]) -> AdamWState:
    return state._replace(
        m=params.pack([leaf.m for leaf in leaves]),
        v=params.pack([leaf.v for leaf in leaves]),
        masters=params.pack([leaf.master for leaf in leaves]),
    )
