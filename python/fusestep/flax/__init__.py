"""Flax's NNX optimizer and `TrainState`, which take the fused step of a `fusestep.jax` optimizer in place."""

from .. import _extras

with _extras.needed_by(__name__, extra="flax"):
    from ._training import Optimizer, TrainState

__all__ = ["Optimizer", "TrainState"]
