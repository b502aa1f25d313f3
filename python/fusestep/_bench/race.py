"""Races the contenders on each workload in turn, and gives one row for each runner."""

import gc
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fusestep._bench.agreement import check_agreement
from fusestep._bench.runner import Contender, Role
from fusestep._bench.timing import PAUSE_SECONDS, time_interleaved
from fusestep._bench.workloads import StepWorkload, Workload


@dataclass(frozen=True)
class Row:
    workload: str
    elements: int
    runner: str
    role: Role
    variant: str
    median_ms: float
    p20_ms: float
    p80_ms: float
    gb_per_s: float  # counts only the bytes that the workload needs
    speedup: float | None  # the fastest peer's median over this one; None if no peer ran
    state_bytes: float | None = None  # a parameter


def _race_one(
    workload: Workload, contenders: Mapping[str, Contender], rounds: int, pause: float
) -> list[Row]:
    for name, contender in contenders.items():
        check_agreement(name, contender, workload)
    runners = {name: runner for name, each in contenders.items() if (runner := each.runner(workload))}
    after_backward = isinstance(workload, StepWorkload) and workload.after_backward
    timings = time_interleaved(runners, rounds, 0.0 if after_backward else pause)
    peer_medians = [timing.median for name, timing in timings.items() if contenders[name].role == "peer"]
    return [
        Row(
            workload=workload.name,
            elements=workload.elements,
            runner=name,
            role=contenders[name].role,
            variant=runners[name].variant,
            median_ms=timing.median * 1e3,
            p20_ms=timing.p20 * 1e3,
            p80_ms=timing.p80 * 1e3,
            gb_per_s=workload.elements * workload.bytes_per_element / timing.median / 1e9,
            speedup=min(peer_medians) / timing.median if peer_medians else None,
            state_bytes=runners[name].state_bytes(),
        )
        for name, timing in timings.items()
    ]


def race(
    workloads: Iterable[Workload],
    contenders: Mapping[str, Contender],
    rounds: int,
    pause: float = PAUSE_SECONDS,
) -> list[Row]:
    rows = []
    for workload in workloads:
        print(f"Timing {workload.name} ({workload.elements / 1e6:.1f} M elements)", file=sys.stderr)
        rows += _race_one(workload, contenders, rounds, pause)
        gc.collect()  # some runners hold cycles, and two workloads do not fit in memory together
    return rows
