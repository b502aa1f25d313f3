"""The interface between the harness and whatever it times."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from fusestep._bench.inputs import Array, StepInputs
from fusestep._bench.workloads import CastWorkload, StepWorkload, Workload

Role = Literal["ours", "peer", "ceiling"]
Tensor = TypeVar("Tensor")


class Runner(ABC):
    """One implementation of one workload, with its own memory. Only `run` is timed."""

    variants: tuple[str, ...] = ("",)  # ways to do the same work; the harness keeps the fastest
    variant = ""

    def prepare(self) -> None:  # noqa: B027
        """Make what the next run consumes."""

    @abstractmethod
    def run(self) -> None:
        """Do the work, and return only when it is complete."""

    def release(self) -> None:  # noqa: B027
        """Free what `prepare` made."""

    def state_bytes(self) -> float | None:
        """Return what the optimizer holds for each parameter, without gradients or their sums, if known."""
        return None


class State(NamedTuple):
    """What steps leave behind, tensor by tensor."""

    params: list[Array]
    masters: list[Array]
    m: list[Array]
    v: list[Array]


class StepRunner(Runner, Generic[Tensor]):
    """Runs steps on gradients copied anew each time, as a backward pass would leave them."""

    def __init__(self, inputs: StepInputs) -> None:
        self.workload = inputs.workload
        self.micro_batches: list[list[Tensor]] = []
        self._inputs = inputs
        self._steps = 0

    def prepare(self) -> None:
        sources = self._inputs.micro_batches(self._steps)
        self.micro_batches = [self.fresh_gradients(grads) for grads in sources]
        self._steps += 1

    def fresh_gradients(self, sources: list[Array]) -> list[Tensor]:
        return [self.copy_in(source) for source in sources]

    def release(self) -> None:
        self.micro_batches = []

    @abstractmethod
    def copy_in(self, array: Array) -> Tensor:
        """Copy an array into memory from the framework's own allocator."""

    @abstractmethod
    def state(self) -> State: ...


class CastRunner(Runner):
    @abstractmethod
    def output(self) -> Array: ...


def needs_no_autograd(workload: StepWorkload) -> bool:
    return not workload.after_backward


def is_large_without_autograd(workload: StepWorkload) -> bool:
    return needs_no_autograd(workload) and not workload.many_small


@dataclass(frozen=True)
class Contender:
    """A library that is loaded and ready to race."""

    role: Role
    version: str
    step_runner: Callable[[StepInputs], Runner]
    cast_runner: Callable[[CastWorkload], Runner] | None = None
    runs: Callable[[StepWorkload], bool] = needs_no_autograd

    def runner(self, workload: Workload) -> Runner | None:
        """Return a new runner, or None if the library has no counterpart of this workload."""
        if isinstance(workload, StepWorkload):
            return self.step_runner(StepInputs(workload)) if self.runs(workload) else None
        return self.cast_runner(workload) if self.cast_runner else None
