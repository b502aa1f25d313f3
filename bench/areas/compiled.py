"""Races stock PyTorch under `torch.compile`: the widening, `clip_grad_norm_`, the step and the narrowing.

Compiling takes seconds for each tensor, so the model is a few large ones, which overflow the caches.
"""

from dataclasses import replace

import torch

import fusestep as fs
from bench.targets import Target
from fusestep._bench.contenders import load_contenders
from fusestep._bench.inputs import StepInputs
from fusestep._bench.race import race
from fusestep._bench.runners import torch_stock_peer
from fusestep._bench.workloads import BETAS, EPS, LR, WEIGHT_DECAY, step_workloads

WORKLOADS = [step for step in step_workloads(((2048, 4096),) * 3, ()) if step.name in ("clipped", "mixed")]
_AGAINST = {"fusestep-optim": ("fusestep.torch.AdamW", 1.0), "torch": ("PyTorch tuned by hand", None)}
TARGETS = {
    f"{workload.name} {runner}": Target(
        f"{workload.name}, {words}, speed vs torch.compile", "x", at_least=goal
    )
    for workload in WORKLOADS
    for runner, (words, goal) in _AGAINST.items()
}


class CompiledStep(torch_stock_peer.StockTorchStep):
    def __init__(self, inputs: StepInputs) -> None:
        super().__init__(inputs)
        self._compiled = torch.compile(super().run, dynamic=False)

    def make_optimizer(self, masters: list[torch.Tensor]) -> torch.optim.Optimizer:
        """Not the fused one, which the compiler could not merge with the passes around it."""
        return torch.optim.AdamW(masters, torch.tensor(LR), BETAS, EPS, WEIGHT_DECAY)

    def run(self) -> None:
        self._compiled()


def measure(rounds: int) -> dict[str, float]:
    contenders, missing = load_contenders(_AGAINST, fs.get_num_threads())
    if missing:
        raise RuntimeError(f"every runner must race: {missing}")
    contenders["compiled"] = replace(contenders["torch"], step_runner=CompiledStep)
    times = {f"{row.workload} {row.runner}": row.median_ms for row in race(WORKLOADS, contenders, rounds)}
    return {key: times[f"{key.split()[0]} compiled"] / times[key] for key in TARGETS}
