"""Times steps on transposed and channels-last tensors, against the same steps on tensors in C order."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bench.race.avx2 import ISAS, available_isas, on_each_isa
from bench.targets import Target
from fusestep._bench.agreement import DisagreementError
from fusestep._bench.inputs import Array, StepInputs
from fusestep._bench.runners.fusestep_numpy import FusestepStep
from fusestep._bench.timing import time_interleaved
from fusestep._bench.workloads import Shape, StepWorkload

Layout = Callable[[Array], Array]

# 28 M parameters each: a transformer's matrices, one of them with an odd row length, and a ResNet's kernels.
_MATRICES = ((768, 2304), (768, 768), (768, 3072), (3072, 768)) * 3 + ((2048, 2048), (768, 3001))
_KERNELS = tuple((channels, channels, 3, 3) for channels in (64, 128, 256, 512)) * 9
_COMPACT = {"master_bits": 24, "moment_bits": 8}


def _in_c_order(array: Array) -> Array:
    return array.copy()


def _transposed(array: Array) -> Array:
    return array.copy(order="F")


def _channels_last(array: Array) -> Array:
    return array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)


def _step(shapes: tuple[Shape, ...], **settings: Any) -> StepWorkload:
    """Without a clip, whose extra pass is as fast in any layout and would flatter the ratios."""
    return StepWorkload("", shapes, 0, clipped=False, **settings)


@dataclass(frozen=True)
class Case:
    description: str
    goal: float | None
    workload: StepWorkload
    params: Layout
    grads: Layout
    options: dict[str, int] = field(default_factory=dict)


CASES = [
    Case("transposed gradients", 2.5, _step(_MATRICES), _in_c_order, _transposed),
    Case(
        "transposed gradients, accumulated", None, _step(_MATRICES, micro_batches=2), _in_c_order, _transposed
    ),
    Case("compact state, transposed", 3, _step(_MATRICES, mixed=True), _transposed, _transposed, _COMPACT),
    Case(
        "compact state, channels-last",
        2,
        _step(_KERNELS, mixed=True),
        _channels_last,
        _channels_last,
        _COMPACT,
    ),
]
TARGETS = {
    f"{case.description}{isa}": Target(
        f"{case.description}, time over the usual{isa}", "x", at_most=case.goal
    )
    for isa in ISAS
    for case in CASES
}


class LaidOutStep(FusestepStep):
    def __init__(self, case: Case) -> None:
        self._case = case
        inputs = StepInputs(case.workload)
        super().__init__(inputs, **case.options)
        # NumPy changes a layout far more slowly than it copies one.
        self._grads = [case.grads(grad) for grad in inputs.micro_batches(0)[0]]

    def copy_in(self, array: Array) -> Array:
        return self._case.params(array)

    def fresh_gradients(self, sources: list[Array]) -> list[Array]:
        return [grad.copy(order="K") for grad in self._grads]


def measure(rounds: int) -> dict[str, float]:
    ratios = {}
    for case in CASES:
        usual = LaidOutStep(replace(case, params=_in_c_order, grads=_in_c_order))
        crossed = LaidOutStep(case)
        timings = time_interleaved(on_each_isa({"usual": usual, "crossed": crossed}), rounds)
        if not all(map(np.array_equal, usual.state().masters, crossed.state().masters)):
            raise DisagreementError(f"{case.description}: the layout changed the weights")
        for isa in available_isas():
            ratios[f"{case.description}{isa}"] = (
                timings[f"crossed{isa}"].median / timings[f"usual{isa}"].median
            )
    return {name: ratios[name] for name in TARGETS if name in ratios}
