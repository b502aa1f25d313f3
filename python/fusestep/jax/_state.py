"""Private: the state of `adamw`. Users' checkpoints hold it field by field, so its layout is fixed.

Pickles name this module, so it must not move.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._slots.bits import Bits, count_blocks
from ..kernels.tables import BLOCK, DTYPE_CODES, numpy_dtype
from ..kernels.xla.primitives import varying_axes
from ..kernels.xla.protocol import Leaf, widest
from ..kernels.xla.sharding.shards import require_whole_blocks
from ._trees import FLOATS, Kind, Parameters


class AdamWState(NamedTuple):
    """The state of `fusestep.jax.adamw`. Only the first three fields are public."""

    count: jax.Array  # type: ignore[assignment]  # steps taken, without the skipped ones
    grad_norm: jax.Array | None  # of the last step, before its clip; None without a clip by norm
    skipped: jax.Array  # whether the last call skipped a step
    # Trees like the parameters, with None in place of one that needs no such array.
    m: Any
    v: Any
    master: Any
    m_scales: Any
    v_scales: Any
    sums: Any  # None without accumulation
    micro_batches: jax.Array  # in the sums


def sum_kind(param: jax.Array) -> Kind:
    return Kind(param.shape, (widest((param,)),))


def gradient_kind(param: jax.Array) -> Kind:
    return Kind(param.shape, tuple(dtype for dtype in FLOATS if dtype != np.float64 or param.dtype == dtype))


def _scales_shape(param: jax.Array) -> tuple[int, ...]:
    """Where blocks end with the last axis, scales have the parameter's axes, and so are split alike."""
    if param.ndim and param.shape[-1] % BLOCK == 0:
        return (*param.shape[:-1], param.shape[-1] // BLOCK)
    return (count_blocks(param.size),)


def _columns(bits: Bits) -> dict[str, Callable[[jax.Array], Kind | None]]:
    """By their names in the state and in a `Leaf`."""

    def of_code(code_for: Callable[[int], int | None]) -> Callable[[jax.Array], Kind | None]:
        def kind(param: jax.Array) -> Kind | None:
            code = code_for(DTYPE_CODES[param.dtype.name])
            return None if code is None else Kind(param.shape, (numpy_dtype(code),))

        return kind

    def scales(param: jax.Array) -> Kind | None:
        return Kind(_scales_shape(param), (np.dtype(np.uint8),)) if bits.moment == 8 else None

    return {
        "m": of_code(lambda param: bits.moment_dtype(param, second=False)),
        "v": of_code(lambda param: bits.moment_dtype(param, second=True)),
        "master": of_code(bits.master_dtype),
        "m_scales": scales,
        "v_scales": scales,
    }


def _sharding(array: jax.Array) -> Any:
    """As far as it is known: a tracer tells only of Explicit axes."""
    return jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else array.sharding


def _shard_shape(array: jax.Array) -> Any:
    if isinstance(array, jax.core.Tracer) and not any(_sharding(array).spec):
        return array.shape
    return _sharding(array).shard_shape(array.shape)


def _check_bits(params: Parameters, bits: Bits) -> None:
    for label, param in zip(params.labels, params.arrays, strict=True):
        bits.check(DTYPE_CODES[param.dtype.name], f"params{label}")
        if bits.moment == 8 and (shard := _shard_shape(param)) != param.shape:
            require_whole_blocks(f"params{label}", shard)


def _zeros(param: jax.Array, kind: Kind | None) -> jax.Array | None:
    """Laid out over the devices as the parameter is."""
    if kind is None or kind.shape == param.shape:
        return kind and jnp.zeros_like(param, *kind.dtypes)
    sharding = _sharding(param)
    if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.empty:
        return jnp.zeros_like(param, kind.dtypes[0], kind.shape)
    if len(kind.shape) != param.ndim:
        sharding = sharding.update(spec=jax.P())
    zeros: jax.Array = jnp.zeros(kind.shape, *kind.dtypes, device=sharding)
    axes = tuple(varying_axes(jax.typeof(param)))
    return jax.lax.pcast(zeros, axes, to="varying") if axes else zeros


def _beside(params: Parameters, value: Any) -> jax.Array:
    """On the parameters' mesh, where a step would put it, so that the second step need not compile again."""
    for param in params.arrays:
        if not isinstance(param, jax.core.Tracer) and isinstance(param.sharding, jax.NamedSharding):
            return jnp.asarray(value, device=param.sharding.update(spec=jax.P()))
    return jnp.asarray(value)


def initial(params: Parameters, bits: Bits, *, has_norm: bool, accumulates: bool) -> AdamWState:
    def zeros(kind_of: Callable[[jax.Array], Kind | None]) -> Any:
        return params.pack([_zeros(param, kind_of(param)) for param in params.arrays])

    _check_bits(params, bits)
    return AdamWState(
        count=_beside(params, np.int32(0)),
        grad_norm=_beside(params, np.zeros((), widest(params.arrays))) if has_norm else None,
        skipped=_beside(params, np.False_),
        sums=zeros(sum_kind) if accumulates else None,
        micro_batches=_beside(params, np.int32(0)),
        **{name: zeros(kind_of) for name, kind_of in _columns(bits).items()},
    )


def _counter(name: str, value: Any) -> jax.Array:
    counter = jnp.asarray(value)
    if counter.shape or counter.dtype not in (np.int32, np.int64):
        raise TypeError(f"state.{name} must be an int32 scalar, not {counter.dtype} of shape {counter.shape}")
    return counter


def read(params: Parameters, bits: Bits, state: Any) -> tuple[AdamWState, tuple[Leaf, ...]]:
    """The state, which may have been loaded as NumPy arrays, and each parameter with its share of it."""
    if not isinstance(state, AdamWState):
        raise TypeError(f"state must come from this optimizer's init, not be a {type(state).__name__}")
    _check_bits(params, bits)
    columns = {
        name: params.match(f"state.{name}", getattr(state, name), kind_of)
        for name, kind_of in _columns(bits).items()
    }
    counted = state._replace(
        count=_counter("count", state.count), micro_batches=_counter("micro_batches", state.micro_batches)
    )
    return counted, tuple(
        Leaf(param, **{name: column[index] for name, column in columns.items()})
        for index, param in enumerate(params.arrays)
    )


def holding(params: Parameters, bits: Bits, state: AdamWState, leaves: tuple[Leaf, ...]) -> AdamWState:
    columns = {name: params.pack([getattr(leaf, name) for leaf in leaves]) for name in _columns(bits)}
    return state._replace(**columns)
