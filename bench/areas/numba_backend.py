"""Times the Numba back end against the C one, and its first step in a new process."""

import functools
import os
import subprocess
import sys
import tempfile
from typing import Any

from bench.targets import Target
from fusestep._bench.agreement import check_agreement
from fusestep._bench.inputs import StepInputs
from fusestep._bench.runner import Contender
from fusestep._bench.runners.fusestep_numpy import FusestepStep
from fusestep._bench.timing import time_interleaved
from fusestep._bench.workloads import (
    StepWorkload,
    gpt2_shapes,
    small_shapes,
    step_workloads,
)

TARGETS = {
    "numba_plain": Target("Numba, plain, speed vs C", "x", at_least=0.85),
    "numba_clipped": Target("Numba, clipped, speed vs C", "x", at_least=0.85),
    "numba_mixed": Target("Numba, mixed, speed vs C", "x", at_least=0.85),
    "numba_compact": Target("Numba, mixed with 8-bit moments, speed vs C", "x"),
    "numba_small": Target("Numba, small, speed vs C", "x"),
    "numba_cold_start": Target("Numba, first step, empty cache", " s", at_most=10),
    "numba_cached_start": Target("Numba, first step, cached", " s", at_most=1.5),
}

# From before Numba's import to the end of a step that is clipped, and long enough to start the threads.
_FIRST_STEP = """
import time, numpy, fusestep
param, grad = numpy.ones((2, 1 << 20), numpy.float32)
start = time.perf_counter()
fusestep.{optimizer}.step(grad)
print(time.perf_counter() - start)
"""


def _speed(workload: StepWorkload, rounds: int, **options: Any) -> float:
    inputs = StepInputs(workload)
    timings = time_interleaved(
        {name: FusestepStep(inputs, backend=name, **options) for name in ("c", "numba")}, rounds
    )
    return timings["c"].median / timings["numba"].median


def first_step_seconds(optimizer: str) -> tuple[float, float]:
    """With an empty cache and with a full one. `optimizer` is the source of a constructor's call."""
    code = _FIRST_STEP.format(optimizer=optimizer)
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        cold, *cached = (
            float(subprocess.check_output([sys.executable, "-c", code], env=environment)) for _ in range(4)
        )
    return cold, sorted(cached)[1]


def measure(rounds: int) -> dict[str, float]:
    workloads = {workload.name: workload for workload in step_workloads(gpt2_shapes(), small_shapes())}
    contender, ratios = Contender("ours", "", functools.partial(FusestepStep, backend="numba")), {}
    for name in ("plain", "clipped", "mixed", "small"):
        check_agreement("numba", contender, workloads[name])
        ratios[f"numba_{name}"] = _speed(workloads[name], rounds)
    ratios["numba_compact"] = _speed(workloads["mixed"], rounds, moment_bits=8)
    cold, cached = first_step_seconds('AdamW(param, clip_global_norm=1.0, backend="numba")')
    return ratios | {"numba_cold_start": cold, "numba_cached_start": cached}
