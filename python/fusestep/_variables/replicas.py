"""Private: what variables and their optimizer ask of a distribution strategy, without importing JAX."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from .accumulator import Sums
    from .adam import AdamWeightDecay
    from .enums import VariableAggregation, VariableSynchronization
    from .values import DType
    from .variable import Variable


class Strategy(Protocol):
    def _variable_class(
        self, synchronization: "VariableSynchronization", aggregation: "VariableAggregation"
    ) -> "type[Variable]":
        """The subclass that `Variable(...)` makes in this strategy's scope."""

    def _new_counter(self, name: str) -> "Variable":
        """An optimizer's `iterations`: an integer scalar, at zero."""

    def _new_slot(self, variable: "Variable", name: str, dtype: "DType") -> "Variable":
        """Zeros in the shape of one of this strategy's variables."""

    def _new_sums(self) -> "Sums":
        """The state of a `GradientAccumulator`."""

    def _apply_gradients(self, optimizer: "AdamWeightDecay", pairs: Sequence[tuple[Any, "Variable"]]) -> Any:
        """One step. The pairs have distinct, unwrapped float variables of this strategy, and no None."""

    def _all_reduce_sum(self, grads: Sequence[Any]) -> Sequence[Any]:
        """The sums over replicas of gradients, none of which is None."""


class _Current(threading.local):
    # Set by a strategy's `scope` and `run`.
    strategy: Strategy | None = None


current = _Current()
