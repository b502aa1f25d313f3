"""Private module: the replica context."""

from typing import TYPE_CHECKING, Any

import jax

from .._variables.reads import read_if_variable
from . import _collectives, _devices
from ._trace import running

if TYPE_CHECKING:
    from ._strategy import Strategy


class ReplicaContext:
    """What a replica knows of the others. It is good only inside the `run` that gave it."""

    def __init__(self, _strategy: "Strategy") -> None:
        self._strategy = _strategy

    @property
    def strategy(self) -> "Strategy":
        """The strategy that is running."""
        return self._strategy

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of devices, in all processes."""
        return self._strategy.num_replicas_in_sync

    @property
    def replica_id_in_sync_group(self) -> jax.Array:
        """A traced int32 scalar, from 0."""
        return jax.lax.axis_index(_collectives.AXIS)

    def all_reduce(self, reduce_op: str, value: Any) -> Any:
        """The "sum" or "mean" over the replicas of a pytree of arrays, variables and IndexedSlices.

        A sum of integers keeps their dtype, and wraps around as in JAX.
        """
        aggregation = _collectives.reduction(reduce_op)
        arrays = jax.tree.map(
            lambda x: _devices.as_jax_array("a value to reduce", read_if_variable(x)), value
        )
        return _collectives.all_reduce(aggregation, arrays)


def get_replica_context() -> ReplicaContext | None:
    """Inside `run`, what this replica knows of the others. None outside it."""
    trace = running()
    return None if trace is None else ReplicaContext(trace.strategy)
