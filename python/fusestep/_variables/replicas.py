"""Private: what variables and their optimizer ask of a distribution strategy, without importing JAX.

Calls go one way. This package fills in the requests below, and `fusestep.distribute` carries them out.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from ..kernels.protocol import Clipping
from ..kernels.tables import Group
from .enums import VariableSynchronization

# A `fusestep.Variable`. That class is built on this module, which therefore cannot name it.
AnyVariable = Any


class Write(NamedTuple):
    """A write with the right shapes, in the storage dtype. Whatever is not traced is in range, too."""

    op: str  # "update", "add", "sub", "mul", "div", "min" or "max"
    updates: Any
    # For a scatter: a row of leading coordinates for each update.
    coordinates: Any = None


class ReplicaStep(NamedTuple):
    """One step of `AdamWeightDecay` inside `run`. The sequences have an entry for each variable."""

    grads: Sequence[Any]  # as the user gave them, but none is None
    # The variable, its two moments, AMSGrad's maximum and its master. The last two may be None.
    states: Sequence[tuple[AnyVariable, ...]]
    groups: Sequence[Group]
    clipping: Clipping
    skip_nonfinite: bool
    sum_gradients: bool
    # The rate and the multiplier are scalars, traced or not, and have been checked.
    rate: Any
    grad_multiplier: Any
    iterations: AnyVariable
    skips_in_a_row: AnyVariable | None  # None if no step can be skipped


class Placement(Protocol):
    """A strategy as its variables see it."""

    def variable_class(self, synchronization: VariableSynchronization) -> type:
        """The subclass that `Variable(...)` makes in the strategy's scope."""

    def new_state(self, name: str, shape: tuple[int, ...], dtype: Any, on_read: bool = False) -> AnyVariable:
        """Zeros on every replica, for an optimizer or an accumulator."""

    def adopt(self, count: AnyVariable) -> Callable[[], None]:
        """Moves an optimizer's count from the host to the replicas, in place. Returns what moves it back."""

    def all_or_nothing(self) -> AbstractContextManager[None]:
        """For several accesses outside `run`, with no other thread's run and no signal between them."""


class ReplicaTrace(Protocol):
    """A call of `run` or `value_and_grad` that JAX is tracing."""

    is_run: bool

    def stands_in_for(self, variable: AnyVariable) -> bool:
        """Whether its reads and writes go to the next two methods, and not to its storage."""

    def read(self, variable: AnyVariable, dtype: np.dtype[Any], key: Any, coordinates: Any) -> Any: ...

    def write(self, variable: AnyVariable, write: Write) -> None: ...


class Replica(ReplicaTrace, Protocol):
    """The trace of `run`, in which Python plays one replica."""

    # Whether `strategy.function` keeps the program, and so calls it again without running any Python.
    is_kept: bool
    # Set when the function makes a variable, an optimizer or an accumulator. The next call must trace again.
    made_state: bool
    # These are called after each launch of the program.
    launch_checks: list[Callable[[], None]]

    def flag(self, wrong: Any, error: Exception) -> None:
        """Makes `run` raise `error`, and keep all old values, if any element is true on any replica."""

    def watch(self, owner: Any, get: Callable[[Any], Any]) -> None:
        """The program holds only while `get(owner)` equals what it is now."""

    def operand(self, owner: Any, get: Callable[[Any], float]) -> Any:
        """A traced float, for which each launch evaluates `get(owner)`."""

    def on_failure(self, undo: Callable[[], None]) -> None:
        """Calls `undo` if the program that is being traced never runs."""

    def check_writable(self, variable: AnyVariable) -> None: ...

    def sum_gradients(self, grads: Sequence[Any]) -> Sequence[Any]:
        """The sums over replicas of gradients, none of which is None."""

    def accumulate(self, terms: Sequence[tuple[AnyVariable, Any]], count: AnyVariable) -> None:
        """Adds each gradient to this replica's copy of its sum, and 1 to `count`."""

    def step(self, step: ReplicaStep) -> Any:
        """Returns the traced `grad_norm` and `skipped`."""


class _Current(threading.local):
    # A strategy's `scope` and `run` set these.
    placement: Placement | None = None
    lazy = False
    trace: ReplicaTrace | None = None


current = _Current()


def replica() -> Replica | None:
    """The trace of `run`, or None outside `run`."""
    trace = current.trace
    return cast(Replica, trace) if trace is not None and trace.is_run else None


def require_replica(what: str) -> Replica:
    if (found := replica()) is None:
        raise RuntimeError(f"{what} works on replicas' gradients: call it inside strategy.run()")
    return found


def watch(owner: Any, get: Callable[[Any], Any]) -> None:
    if (found := replica()) is not None:
        found.watch(owner, get)


def note_new_state() -> None:
    if (found := replica()) is not None:
        found.made_state = True


def check_backend(label: str, backend: str | None) -> None:
    if backend not in (None, "c"):
        raise ValueError(f"{label} has backend={backend!r}, but replicas run on XLA; leave the backend out")


def refuse_in_run(reason: str) -> None:
    """For a change on the host, which a compiled program could neither repeat nor take back."""
    if replica() is not None:
        raise RuntimeError(reason)
