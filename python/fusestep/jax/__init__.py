"""AdamW for JAX: a fused step inside `jit`, and an optax transformation."""

try:
    from ._adamw import adamw
except ModuleNotFoundError as error:
    if error.name not in ("jax", "jaxlib", "optax"):
        raise
    raise ModuleNotFoundError(
        f"fusestep.jax needs {error.name}: pip install 'fusestep[jax]'", name=error.name
    ) from error

__all__ = ["adamw"]
