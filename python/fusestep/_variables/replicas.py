"""Private: what variables and their optimizer ask of a distribution strategy, without importing JAX."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from .accumulator import Sums
    from .adam import AdamWeightDecay
    from .enums import VariableAggregation, VariableSynchronization
    from .values import DType
    from .variable import Variable
    from .writes import Write


class Strategy(Protocol):
    def _variable_class(
        self, synchronization: "VariableSynchronization", aggregation: "VariableAggregation"
    ) -> "type[Variable]":
        """The subclass that `Variable(...)` makes in this strategy's scope."""

    def _new_counter(self, name: str) -> "Variable":
        """An optimizer's `iterations`: an integer scalar, at zero."""

    def _new_slot(self, variable: "Variable", name: str, dtype: "DType") -> "Variable":
        """Zeros in the shape of one of this strategy's variables."""

    def _new_sums(self, backend: str | None) -> "Sums":
        """The state of a `GradientAccumulator`."""

    def _apply_gradients(self, optimizer: "AdamWeightDecay", pairs: Sequence[tuple[Any, "Variable"]]) -> Any:
        """One step. The pairs have distinct, unwrapped float variables of this strategy, and no None."""

    def _all_reduce_sum(self, grads: Sequence[Any]) -> Sequence[Any]:
        """The sums over replicas of gradients, none of which is None."""

    def _at_rest(self, variables: Sequence["Variable"]) -> AbstractContextManager[Any]:
        """Keeps every `run` out during a checkpoint. It raises if a variable has no single value."""


class View(Protocol):
    """What stands in for a variable's storage while it is traced."""

    def read(self, dtype: "DType") -> Any: ...

    def read_slice(self, key: Any, dtype: "DType") -> Any: ...

    def gather(self, coordinates: Any, dtype: "DType") -> Any: ...

    def write(self, write: "Write") -> None: ...


class Trace(Protocol):
    """A call of `run` or `value_and_grad` that JAX is tracing."""

    is_run: bool
    # If so, the function is traced again at its next call, which must get new ones.
    made_variables: bool

    def flag(self, wrong: Any, error: Exception) -> None:
        """Makes `run` raise `error`, and keep all old values, if any element is true on any replica."""

    def view(self, variable: "Variable") -> View | None: ...

    def watch(self, owner: Any, get: Callable[[Any], Any]) -> None:
        """The program holds only while `get(owner)` stays as it is now. `get` must not refer to `owner`."""

    def on_failure(self, undo: Callable[[], None]) -> None: ...


class _Current(threading.local):
    # Set by a strategy's `scope` and `run`.
    strategy: Strategy | None = None
    trace: Trace | None = None


current = _Current()


def traced(variable: "Variable") -> View | None:
    return None if current.trace is None else current.trace.view(variable)


def watch(owner: Any, get: Callable[[Any], Any]) -> None:
    if current.trace is not None:
        current.trace.watch(owner, get)


def refuse_in_run(reason: str) -> None:
    """For a change on the host, which would happen while `run` traces and never again."""
    if current.trace is not None and current.trace.is_run:
        raise RuntimeError(reason)
