"""Private: checks hyper-parameters that may be traced. One whose value is known is checked at once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._engine import options as _options
from ..kernels.xla.protocol import Scalar, XlaClipping


def _check_array(name: str, value: Any, kinds: tuple[Any, ...]) -> None:
    if value.ndim:
        raise TypeError(f"{name} must be a scalar, not an array of shape {value.shape}")
    if not any(jnp.issubdtype(value.dtype, kind) for kind in kinds):
        raise TypeError(f"{name} cannot be {value.dtype}")


def real(name: str, value: Any, check: Callable[[str, Any], Any]) -> Scalar:
    """A JAX array stays one, so that a new value needs no new program."""
    dtype = getattr(value, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        raise TypeError(
            f"{name} is {dtype}, which is too coarse (0.999 becomes 1): pass float32, or give "
            "optax.inject_hyperparams hyperparam_dtype=jnp.float32"
        )
    if not isinstance(value, jax.Array):
        return float(check(name, value))
    _check_array(name, value, (jnp.floating, jnp.integer))
    if not isinstance(value, jax.core.Tracer) and (checked := check(name, value.item())) != value.item():
        return float(checked)  # zero, for a rounding error below it
    return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(float)


def scheduled(name: str, value: Any) -> Any:
    return value if callable(value) else real(name, value, _options.scheduled)


def known(scalar: Scalar, otherwise: float) -> float:
    return otherwise if isinstance(scalar, jax.core.Tracer) else float(scalar)


def operand(name: str, value: Any, check: Callable[[str, Any], Any], arithmetic: np.dtype[Any]) -> Any:
    """For the rate and the multiplier, which change from step to step, and which a step rounds anyway.

    A number becomes a NumPy array, which is an operand but no tracer, and so is not checked a second time.
    """
    scalar = real(name, value, check)
    if abs(known(scalar, otherwise=0)) > float(np.finfo(arithmetic).max):
        raise ValueError(f"{name} is too large for {arithmetic}: {scalar}")
    return np.asarray(scalar, jax.dtypes.canonicalize_dtype(float)) if isinstance(scalar, float) else scalar


def integer(name: str, value: Any, low: int, high: int) -> int | jax.Array:
    """optax.inject_hyperparams traces integers too."""
    if not isinstance(value, jax.Array):
        return _options.integer(name, value, low, high)
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key) or (value.dtype, value.shape) == (jnp.uint32, (2,)):
        raise TypeError(
            f"{name} must be an integer, not a JAX random key; pass the integer that the key was made from, "
            "or jax.random.bits(key)"
        )
    _check_array(name, value, (jnp.integer,))
    return value if isinstance(value, jax.core.Tracer) else _options.integer(name, value.item(), low, high)


def static(name: str, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} cannot be traced; list it in optax.inject_hyperparams's static_args")
    return value.item() if isinstance(value, jax.Array) and value.ndim == 0 else value


def clipping(clip_value: Any, clip_tensor_norm: Any, clip_global_norm: Any) -> XlaClipping:
    given = {
        "clip_value": clip_value,
        "clip_tensor_norm": clip_tensor_norm,
        "clip_global_norm": clip_global_norm,
    }
    _options.clipping(*(None if value is None else 1.0 for value in given.values()))  # which may go together
    return XlaClipping(*(x if x is None else real(name, x, _options.threshold) for name, x in given.items()))
