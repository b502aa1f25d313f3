"""Private module: the replica context."""

from typing import Any

import jax

from .._variables.reads import read_if_variable
from . import _collectives, _devices
from ._collectives import ReduceOp
from ._strategy import BaseStrategy
from ._trace import running


class ReplicaContext:
    """What a replica knows of the others. It is good only inside the `run` that gave it."""

    def __init__(self, _strategy: BaseStrategy) -> None:
        self._strategy = _strategy

    @property
    def strategy(self) -> BaseStrategy:
        """The strategy that is running."""
        return self._strategy

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of devices, in all processes."""
        return self._strategy.num_replicas_in_sync

    @property
    def replica_id_in_sync_group(self) -> jax.Array:
        """This replica's position, from 0, as a traced int32 scalar."""
        return jax.lax.axis_index(_collectives.AXIS)

    def all_reduce(self, reduce_op: ReduceOp | str, value: Any) -> Any:
        """The sum or the mean over the replicas of a pytree of arrays, variables and IndexedSlices.

        A sum of integers keeps their dtype, and fails the run if that cannot hold it.
        """
        aggregation = _collectives.reduction(reduce_op)
        arrays = jax.tree.map(
            lambda x: _devices.as_jax_array("a value to reduce", read_if_variable(x)), value
        )
        return _collectives.all_reduce(aggregation, arrays)


def get_replica_context() -> ReplicaContext | None:
    """Inside `run`, what this replica knows of the others. None outside it."""
    trace = running()
    return None if trace is None else ReplicaContext(trace.placement.strategy)
