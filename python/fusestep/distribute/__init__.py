"""Variables with a copy on each of several JAX devices, and functions that run on all of them at once."""

from .. import _extras

with _extras.needed_by(__name__, extra="jax"):
    from ._context import get_replica_context
    from ._differentiation import value_and_grad
    from ._strategy import MirroredStrategy, TPUStrategy
    from ._variables import (
        DistributedVariable,
        MirroredVariable,
        SyncOnReadVariable,
        TPUDistributedVariable,
        TPULazyDistributedVariable,
        TPUMirroredVariable,
        TPUSyncOnReadVariable,
    )

__all__ = [
    "DistributedVariable",
    "MirroredStrategy",
    "MirroredVariable",
    "SyncOnReadVariable",
    "TPUDistributedVariable",
    "TPULazyDistributedVariable",
    "TPUMirroredVariable",
    "TPUStrategy",
    "TPUSyncOnReadVariable",
    "get_replica_context",
    "value_and_grad",
]
