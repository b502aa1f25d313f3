"""A race of a few runners on one workload."""

import gc
from collections.abc import Callable, Mapping

from fusestep._bench.agreement import check_agreement
from fusestep._bench.inputs import StepInputs
from fusestep._bench.runner import Contender, Runner
from fusestep._bench.timing import time_interleaved
from fusestep._bench.workloads import StepWorkload


def checked_medians(
    workload: StepWorkload, makers: Mapping[str, Callable[[StepInputs], Runner]], rounds: int
) -> dict[str, float]:
    """Seconds a step, once each runner has agreed with the formula. Three at a time fit in memory."""
    gc.collect()
    for name, maker in makers.items():
        check_agreement(name, Contender("peer", "", maker), workload)
    timings = time_interleaved({name: maker(StepInputs(workload)) for name, maker in makers.items()}, rounds)
    return {name: timing.median for name, timing in timings.items()}
