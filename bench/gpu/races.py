"""The races on a GPU. Each sets fusestep against one rival, since all of them at once would not fit."""

import importlib.util
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from bench.gpu import runners
from fusestep._bench.agreement import check_agreement
from fusestep._bench.inputs import StepInputs
from fusestep._bench.runner import Contender, Runner
from fusestep._bench.timing import time_interleaved
from fusestep._bench.workloads import StepWorkload, gpt2_shapes, small_shapes, step_workloads

MODELS = {"small": gpt2_shapes(), "xl": gpt2_shapes(1600, 48)}
MANY_SMALL = small_shapes()
PEERS = ("fused", "grad_scale", "compile", "optax")
# Bytes a parameter. The largest runner is PyTorch's in mixed precision, which has float32 gradients too.
_OUR_MEMORY, _FLOAT32_MEMORY, _MIXED_MEMORY = 16, 16, 20

_EAGER: dict[str, Callable[[StepInputs, int], Runner]] = {
    "fusestep": runners.Fusestep,
    "compact": partial(runners.Fusestep, master_bits=24, moment_bits=8),
    "fused": runners.TorchFused,
    "grad_scale": runners.TorchGradScale,
    "flashoptim": runners.FlashOptim,
    "copy": runners.Copy,
}


def _prepared(name: str, workload: StepWorkload, steps: int) -> Callable[[], Runner]:
    """Does any compiling, and returns what makes the runner."""
    if name == "optax":
        from bench.gpu import optax_runner

        return optax_runner.compiled(workload, steps)
    if name == "compile":
        runner = runners.TorchCompiled(StepInputs(workload), steps)
        runner.prepare()
        runner.run()
        runner.release()
        return lambda: runner
    return partial(_EAGER[name], StepInputs(workload), steps)


@dataclass(frozen=True)
class Race:
    model: str
    workload: StepWorkload
    ours: str
    rival: str

    def __str__(self) -> str:
        return f"{self.workload.name} on {self.model}, {self.ours} against {self.rival}"

    @property
    def steps(self) -> int:
        """Steps that a run queues before it waits: enough to hide the first launch and the wait."""
        return 4 if self.model == "xl" else 20

    @property
    def _rival_memory(self) -> int:
        return self.workload.elements * (_MIXED_MEMORY if self.workload.mixed else _FLOAT32_MEMORY)

    @property
    def memory_while_waiting(self) -> int:
        """Only torch.compile needs its tensors in order to compile."""
        return self._rival_memory if self.rival == "compile" else 0

    @property
    def memory_while_racing(self) -> int:
        return self._rival_memory + self.workload.elements * _OUR_MEMORY

    def prepare(self) -> Callable[[int], tuple[float, float]]:
        """Checks and compiles both sides. The result runs some rounds, and gives each side's ms a step."""
        for name in {self.ours, self.rival} & {"fusestep", *PEERS}:
            self._check(name)
        makers = {name: _prepared(name, self.workload, self.steps) for name in (self.ours, self.rival)}

        def run(rounds: int) -> tuple[float, float]:
            # Without pauses, in which the GPU would lower its clock.
            timings = time_interleaved({name: make() for name, make in makers.items()}, rounds, pause=0)
            return 1e3 * timings[self.ours].median / self.steps, 1e3 * timings[self.rival].median / self.steps

        return run

    def _check(self, name: str) -> None:
        def make(inputs: StepInputs) -> Runner:
            if name == "compile":  # preparing it would take a step
                return runners.TorchCompiled(inputs, 1)
            return _prepared(name, inputs.workload, 1)()

        check_agreement(name, Contender("peer", "", make), self.workload)


def races_for(models: Collection[str], peers: Collection[str]) -> list[Race]:
    races = []
    for model in models:
        workloads = {workload.name: workload for workload in step_workloads(MODELS[model], MANY_SMALL)}
        for name in ("plain", "clipped", "mixed", *["small"] * (model == "small")):
            rivals = [peer for peer in peers if peer != "grad_scale" or workloads[name].clipped]
            races += [Race(model, workloads[name], "fusestep", rival) for rival in rivals]
        races.append(Race(model, workloads["plain"], "fusestep", "copy"))
        races.append(Race(model, workloads["mixed"], "compact", "fusestep"))
        if importlib.util.find_spec("flashoptim"):
            races.append(Race(model, workloads["mixed"], "compact", "flashoptim"))
    return races
