"""The speed and memory targets of the main race, and whether a run meets them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusestep._bench.race import Row
from fusestep._bench.report import format_table
from fusestep._bench.workloads import AFTER_BACKWARD


@dataclass(frozen=True)
class Target:
    description: str
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    def is_met_by(self, value: float) -> bool:
        high_enough = self.at_least is None or value >= self.at_least
        return high_enough and (self.at_most is None or value <= self.at_most)


_ON_TENSORS = ("fusestep-optim", "fusestep-torch")
_CHECKED_PEER = "torch"
_OUTCOMES = {True: " met", False: " MISSED", None: ""}

# As multiples of the fastest peer's speed.
STEP_SPEEDUPS = {"plain": 1.0, "clipped": 1.12, "mixed": 2.0, "accumulated": 2.2, "small": 8.0}
# Where PyTorch's tensors, which cost more to read, have a target of their own.
TENSOR_SPEEDUPS = {"small": 6.0}
CAST_SPEEDUP = 1.0
SHARE_OF_CEILING = 0.95

# By the names under which `checks.py` reports.
CHECK_TARGETS = {
    "element_time": Target("time per element, 500 M over 50 M parameters", "x", 0.85, 1.15),
    "tensor_time": Target("time per tensor, 10,000 over 1,000 tensors", "x", at_most=1.15),
    # The allowances are the noise of each measure: a few Python objects, and two huge pages.
    "traced_growth": Target("a step's traced allocations, growth with model size", " KiB", at_most=4),
    "resident_growth": Target("a step's resident memory, growth with model size", " MiB", at_most=4),
    "state_bytes": Target("bfloat16 training, state a parameter", " bytes", at_most=10),
    "import_time": Target("import fusestep, after NumPy", " ms", at_most=100),
}


@dataclass(frozen=True)
class Verdict:
    target: Target
    runner: str
    measured: float
    met: bool | None  # None for a peer, whose figure is there to compare with


def speedup_target(workload: str, runner: str) -> float:
    step = workload.removesuffix(f"-{AFTER_BACKWARD}")
    goals = STEP_SPEEDUPS | TENSOR_SPEEDUPS if runner in _ON_TENSORS else STEP_SPEEDUPS
    return goals.get(step, CAST_SPEEDUP)


def judge(rows: Sequence[Row], measurements: Mapping[tuple[str, str], float]) -> list[Verdict]:
    """Judge what was measured: the race's rows, and the checks' values by name and runner."""
    ceilings = {row.workload: row.median_ms for row in rows if row.role == "ceiling"}
    found: list[tuple[Target, str, float]] = []
    for row in rows:
        if row.role != "ours":
            continue
        if row.speedup is not None:
            goal = speedup_target(row.workload, row.runner)
            target = Target(f"{row.workload}, speed vs fastest peer", "x", goal)
            found.append((target, row.runner, row.speedup))
        if row.workload in ceilings:
            target = Target(f"{row.workload}, speed vs streaming loop", "x", SHARE_OF_CEILING)
            found.append((target, row.runner, ceilings[row.workload] / row.median_ms))
    found += [(CHECK_TARGETS[name], runner, value) for (name, runner), value in measurements.items()]
    return [
        Verdict(target, runner, value, None if runner == _CHECKED_PEER else target.is_met_by(value))
        for target, runner, value in found
    ]


def format_bounds(target: Target) -> str:
    bounds = {"at least": target.at_least, "at most": target.at_most}
    return ", ".join(
        f"{words} {bound:g}{target.unit}" for words, bound in bounds.items() if bound is not None
    )


def format_measured(target: Target, value: float) -> str:
    """A miss gets a third decimal if two would show the target as met."""
    hides_a_miss = target.is_met_by(round(value, 2)) and not target.is_met_by(value)
    return f"{value:.{2 + hides_a_miss}f}{target.unit}"


def format_verdicts(verdicts: Sequence[Verdict]) -> str:
    """Return a table with a line for each target and a column for each runner."""
    runners = list(dict.fromkeys(verdict.runner for verdict in verdicts))
    cells: dict[Target, dict[str, str]] = {}
    for verdict in verdicts:
        cell = format_measured(verdict.target, verdict.measured) + _OUTCOMES[verdict.met]
        cells.setdefault(verdict.target, {})[verdict.runner] = cell
    body = [
        [target.description, format_bounds(target), *(by_runner.get(runner, "") for runner in runners)]
        for target, by_runner in cells.items()
    ]
    return format_table(["Measure", "Target", *runners], body, "<<" + ">" * len(runners))
