"""Private: lays the state out over the devices as its parameters are."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..kernels.xla.primitives import varying_axes


def sharding_of(array: Any) -> Any:
    """As far as it is known: a tracer tells only of Explicit axes, and a mere shape may have none."""
    return jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else array.sharding


def _named_sharding(array: Any) -> Any:
    sharding = sharding_of(array)
    return sharding if isinstance(sharding, jax.NamedSharding) and not sharding.mesh.empty else None


def shard_shape(array: Any) -> Any:
    sharding = sharding_of(array)
    if sharding is None or (isinstance(sharding, jax.NamedSharding) and not any(sharding.spec)):
        return array.shape
    return sharding.shard_shape(array.shape)


def can_be_cut(spec: Any, to: Any) -> bool:
    """Whether each device can take its shard under the spec `to` from its shard under `spec`."""
    for coarse, fine in itertools.zip_longest(spec, to):
        coarse, fine = jax.tree.leaves(coarse), jax.tree.leaves(fine)
        if coarse != fine[: len(coarse)]:
            return False
    return True


def cut_like(param: jax.Array, moment: Any) -> jax.Array:
    """`param`, cut to the shards of `moment` if Explicit axes split that more finely."""
    if not isinstance(moment, jax.Array) or moment.shape != param.shape:
        return param
    own, finer = jax.typeof(param).sharding.spec, jax.typeof(moment).sharding.spec
    return resharded(param, like=moment) if can_be_cut(own, to=finer) else param


def resharded(array: jax.Array, like: Any) -> jax.Array:
    """`array`, split along Explicit axes as `like` is."""
    wanted = jax.typeof(like).sharding
    if not isinstance(like, jax.Array) or wanted.mesh.empty or jax.typeof(array).sharding.spec == wanted.spec:
        return array
    moved: jax.Array = jax.reshard(array, sharding_of(like))
    return moved


def zeros(param: Any, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Split as `param` is, which may be a `jax.ShapeDtypeStruct`. With another rank they are replicated."""
    sharding, is_array = _named_sharding(param), isinstance(param, jax.Array)
    if is_array and (sharding is None or shape == param.shape):
        return jnp.zeros_like(param, dtype, None if shape == param.shape else shape)
    if sharding is None:
        return jnp.zeros(shape, dtype, device=param.sharding)
    if len(shape) != param.ndim:
        sharding = sharding.update(spec=jax.P())
    if not is_array and isinstance(sharding.mesh, jax.sharding.AbstractMesh):  # as jax.eval_shape gives
        return jnp.zeros(shape, dtype, out_sharding=sharding.spec if any(sharding.spec) else None)
    array: jax.Array = jnp.zeros(shape, dtype, device=sharding)
    axes = tuple(varying_axes(jax.typeof(param)))
    return jax.lax.pcast(array, axes, to="varying") if axes else array


def beside(params: Sequence[Any], value: Any) -> jax.Array:
    """On the parameters' mesh, where a step would put it, so that the second step need not compile again."""
    for sharding in filter(None, map(_named_sharding, params)):
        if isinstance(sharding.mesh, jax.sharding.Mesh):
            return jnp.asarray(value, device=sharding.update(spec=jax.P()))
    return jnp.asarray(value)


def placed(array: jax.Array, like: jax.Array) -> jax.Array:
    """`array`, on the devices of `like` and split as that is."""
    if isinstance(like, jax.core.Tracer):
        return resharded(array, like)
    moved: jax.Array = jax.device_put(array, like.sharding)
    return moved
