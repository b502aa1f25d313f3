"""Variables with a copy on each of several JAX devices, and functions that run on all of them at once."""

from .. import _extras

with _extras.needed_by(__name__, extra="jax"):
    from ._collectives import ReduceOp
    from ._context import get_replica_context
    from ._differentiation import value_and_grad
    from ._placement import (
        DistributedVariable,
        MirroredVariable,
        SyncOnReadVariable,
        TPUDistributedVariable,
        TPULazyDistributedVariable,
        TPUMirroredVariable,
        TPUSyncOnReadVariable,
    )
    from ._strategy import MirroredStrategy, TPUStrategy, get_strategy

__all__ = [
    "DistributedVariable",
    "MirroredStrategy",
    "MirroredVariable",
    "ReduceOp",
    "SyncOnReadVariable",
    "TPUDistributedVariable",
    "TPULazyDistributedVariable",
    "TPUMirroredVariable",
    "TPUStrategy",
    "TPUSyncOnReadVariable",
    "get_replica_context",
    "get_strategy",
    "value_and_grad",
]
