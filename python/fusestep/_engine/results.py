"""Private module: what a step reports, at once on the CPU and on demand from a GPU."""

import struct
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ..kernels.native.cuda import Receipt
from ..kernels.protocol import Scalar
from ..kernels.tables import RESULT, Array

# The fields `skipped`, `has_norm` and `grad_norm` of a fusestep_result.
_read_record: Callable[[Any], tuple[Any, ...]] = struct.Struct("4xHHd").unpack_from
# Each row's sum of squares as float64, the factor that its root lacks, and what packs the norms.
Squares = tuple[bytes, float, Callable[[list[float]], Any]]

SKIPS_BEFORE_WARNING = 32
# By fusestep_late_fault.
_LATE_FAULTS = {
    2: "lr was negative or not finite",
    3: "grad_multiplier was not finite",
    4: "known_norm was negative",
    5: "a step count was negative or not whole",
}


class StepResult:
    """What one step did. Steps return it, and it stays valid after later ones; it is not made by hand.

    After a step on a GPU, reading it waits for the device. After a captured one, it tells of the last replay.
    """

    __module__ = "fusestep"  # what pickles name, so that this file may move
    __slots__ = ("_grad_norm", "_skipped", "_squares", "_tensor_norms")

    def __init__(self, _record: Array, _squares: Squares | None = None) -> None:
        skipped, has_norm, grad_norm = _read_record(_record)
        self._grad_norm: float | None = grad_norm if has_norm else None
        self._skipped: bool = skipped != 0
        self._squares = _squares

    @property
    def grad_norm(self) -> float | None:
        """The global norm after the multiplier and `clip_value`, or None without a clip by norm."""
        return self._grad_norm

    @property
    def skipped(self) -> bool:
        """Whether the step left every weight, moment and step count as it was."""
        return self._skipped

    @property
    def tensor_norms(self) -> Any:
        """Each gradient's norm after the multiplier and `clip_value`, as floats structured like `params`.

        A tensor with no gradient has 0.0. It is None if the step measured no norm.
        """
        # A result from an older pickle has neither `_squares` nor `_tensor_norms`.
        if measured := getattr(self, "_squares", None):
            squares, factor, pack = measured
            with np.errstate(all="ignore"):
                self._tensor_norms = pack((np.sqrt(np.frombuffer(squares)) * abs(factor)).tolist())
            self._squares = None
        return getattr(self, "_tensor_norms", None)

    def __reduce__(self) -> tuple[Any, ...]:
        slots = {"_grad_norm": self.grad_norm, "_skipped": self.skipped, "_tensor_norms": self.tensor_norms}
        return object.__new__, (StepResult,), (None, slots)

    def __repr__(self) -> str:
        return f"StepResult(grad_norm={self.grad_norm}, skipped={self.skipped})"


def _raise_late_fault(record: Array, which_step: str) -> None:
    if fault := _LATE_FAULTS.get(int(record["skipped"][0])):
        raise ValueError(f"{which_step} was skipped, because on the device {fault}")


class DeviceStepResult(StepResult):
    __slots__ = ("_captured", "_factor", "_fetched", "_pack", "_receipt")

    def __init__(self, receipt: Receipt, factor: Scalar, pack: Callable[[list[float]], Any]) -> None:
        self._receipt, self._captured = receipt, receipt.device.capturing()
        self._factor, self._pack = factor, pack
        self._fetched: StepResult | None = None

    def _fetch(self) -> StepResult:
        if self._fetched is None or self._captured:
            record = self._receipt.device.read(self._receipt.vector, "uint8").view(RESULT)
            _raise_late_fault(record, "the step")
            self._fetched = StepResult(record)
        return self._fetched

    @property
    def grad_norm(self) -> float | None:
        return self._fetch().grad_norm

    @property
    def skipped(self) -> bool:
        return self._fetch().skipped

    @property
    def tensor_norms(self) -> Any:
        fetched, (device, _, measures) = self._fetch(), self._receipt
        if measures is not None and fetched.tensor_norms is None:
            both = device.read(measures, "uint8")
            fetched._squares = both[: len(both) // 2].tobytes(), float(self._factor), self._pack
        return fetched.tensor_norms


def warn_of_skips(stacklevel: int) -> None:
    warnings.warn(
        f"the optimizer skipped {SKIPS_BEFORE_WARNING} steps in a row: the gradients are not finite, and "
        "nothing is being learned",
        RuntimeWarning,
        stacklevel=stacklevel + 1,
    )


def warn_of_endless_skips(record: Array, stacklevel: int) -> None:
    """Warns once in a long run of skipped steps. Call it after each skipped step on the CPU."""
    if record["skips_in_a_row"][0] == SKIPS_BEFORE_WARNING:
        warn_of_skips(stacklevel + 1)


class SkipWatch:
    """Warns of endless skips on any device, and raises if a GPU refused a scalar in an unread step.

    On a GPU it samples results without waiting, so the warning and the error come some steps late.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._sample: Callable[[], Array | None] | None = None
        self._warned_after: int | None = None

    def see(self, result: StepResult, record: Array, stacklevel: int) -> None:
        if not isinstance(result, DeviceStepResult):
            if result._skipped:
                warn_of_endless_skips(record, stacklevel + 1)
        elif not result._captured:
            self._poll(result._receipt, stacklevel + 1)

    def _poll(self, receipt: Receipt, stacklevel: int) -> None:
        self._steps += 1
        if self._sample is None and self._steps % SKIPS_BEFORE_WARNING == 0:
            self._sample = receipt.device.download_later(receipt.vector)
        if self._sample is None or (values := self._sample()) is None:
            return
        self._sample, record = None, values.view(RESULT)
        _raise_late_fault(record, "a recent step")
        # No step is counted during a run of skips, so the count tells runs apart.
        if record["skips_in_a_row"][0] >= SKIPS_BEFORE_WARNING and record["steps"][0] != self._warned_after:
            self._warned_after = int(record["steps"][0])
            warn_of_skips(stacklevel + 1)
