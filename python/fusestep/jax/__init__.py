"""Optimizers for JAX: a fused step inside `jit`, and an optax transformation."""

from .. import _extras

with _extras.needed_by(__name__, extra="jax"):
    from ._transformations import adamw, optimizer

__all__ = ["adamw", "optimizer"]
