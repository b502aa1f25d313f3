"""Measures fusestep against itself (scaling, allocation and import time), and the size of its state."""

import gc
import statistics
import subprocess
import sys
import tracemalloc
from collections.abc import Callable
from dataclasses import replace

from bench.memory import peak_resident_bytes, reset_peak
from fusestep._bench.inputs import StepInputs
from fusestep._bench.runner import Contender, Runner
from fusestep._bench.runners.torch_optimizer import OptimizerStep
from fusestep._bench.timing import time_interleaved
from fusestep._bench.workloads import Shape, StepWorkload, gpt2_shapes, small_shapes, step_workloads

_WORKLOADS = {workload.name: workload for workload in step_workloads((), ())}


def _sized(name: str, shapes: tuple[Shape, ...]) -> StepWorkload:
    return replace(_WORKLOADS[name], shapes=shapes)


def _time_ratio(contender: Contender, small: StepWorkload, large: StepWorkload, rounds: int) -> float:
    sizes = {"small": small, "large": large}
    runners = {size: contender.step_runner(StepInputs(workload)) for size, workload in sizes.items()}
    timings = time_interleaved(runners, rounds)
    return timings["large"].median / timings["small"].median


def _element_scaling(contender: Contender, rounds: int) -> dict[str, float]:
    small = _sized("clipped", gpt2_shapes(width=432))  # 49 M parameters
    large = _sized("clipped", gpt2_shapes(width=1696))  # 501 M
    ratio = _time_ratio(contender, small, large, (rounds + 1) // 2)  # each round copies 2 GB of gradients
    return {"element_time": ratio * small.elements / large.elements}


def _tensor_scaling(contender: Contender, rounds: int) -> dict[str, float]:
    few, many = _sized("small", small_shapes()), _sized("small", small_shapes() * 10)
    return {"tensor_time": _time_ratio(contender, few, many, rounds) * len(few.shapes) / len(many.shapes)}


def step_allocations(runner: Runner) -> tuple[int, int]:
    """Return a warm step's peak bytes as Python traces them, and as the kernel counts them.

    The first is exact but sees only Python and NumPy; the second is coarse but sees C too.
    """
    for _ in range(2):
        runner.prepare()
        runner.run()
    runner.prepare()
    reset_peak()
    resident = peak_resident_bytes()
    tracemalloc.start()
    try:
        runner.run()
        return tracemalloc.get_traced_memory()[1], peak_resident_bytes() - resident
    finally:
        tracemalloc.stop()
        runner.release()


def _allocation(contender: Contender, rounds: int) -> dict[str, float]:
    traced, resident = [], []
    for name in ("clipped", "mixed", "accumulated"):
        # The same number of tensors, with 6 M and 124 M parameters.
        small, large = (
            step_allocations(contender.step_runner(StepInputs(_sized(name, gpt2_shapes(width)))))
            for width in (96, 768)
        )
        traced.append(large[0] - small[0])
        resident.append(large[1] - small[1])
    return {"traced_growth": max(traced) / 2**10, "resident_growth": max(resident) / 2**20}


def _state_size(contender: Contender, rounds: int) -> dict[str, float]:
    runner = contender.step_runner(StepInputs(_sized("mixed", gpt2_shapes(width=96))))
    assert isinstance(runner, OptimizerStep)
    runner.prepare()
    runner.run()
    return {"state_bytes": runner.state_bytes()}


def import_milliseconds(rounds: int) -> float:
    """Return what `import fusestep` takes in a new interpreter that has imported NumPy."""
    program = "import numpy, time; t = time.perf_counter(); import fusestep; print(time.perf_counter() - t)"
    seconds = [float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(rounds + 1)]
    return 1e3 * statistics.median(seconds[1:])  # the first may have to write bytecode


_EACH_INPUT = ("fusestep-numpy", "fusestep-torch")
# Each check, and the runners that it measures.
_CHECKS: dict[str, tuple[Callable[[Contender, int], dict[str, float]], tuple[str, ...]]] = {
    "element-scaling": (_element_scaling, ("fusestep-numpy",)),
    "tensor-scaling": (_tensor_scaling, _EACH_INPUT),
    "allocation": (_allocation, _EACH_INPUT),
    "state-size": (_state_size, ("fusestep-optim", "torch")),
}
NAMES = [*_CHECKS, "import"]


def run_checks(names: list[str], loaded: dict[str, Contender], rounds: int) -> dict[tuple[str, str], float]:
    """Return measurements by the name of their target and by runner."""
    measurements = {}
    for name in names:
        print(f"Checking {name}", file=sys.stderr)
        if name == "import":
            measurements["import_time", "fusestep-numpy"] = import_milliseconds(rounds)
            continue
        check, runners = _CHECKS[name]
        for runner in filter(loaded.__contains__, runners):
            for target, value in check(loaded[runner], rounds).items():
                measurements[target, runner] = value
            gc.collect()
    return measurements
