"""`fusestep.torch.AdamW`, as a training script uses it."""

from typing import Any

import torch

import fusestep as fs
from fusestep._bench.inputs import StepInputs
from fusestep._bench.runner import Contender, State
from fusestep._bench.runners.torch_arrays import to_array
from fusestep._bench.runners.torch_optimizer import OptimizerStep
from fusestep._bench.workloads import BETAS, EPS, LR, MAX_NORM, WEIGHT_DECAY
from fusestep.kernels.reference import join_master
from fusestep.torch import AdamW


class FusestepOptimStep(OptimizerStep):
    def __init__(self, inputs: StepInputs, **options: Any) -> None:
        super().__init__(inputs)
        max_norm = MAX_NORM if self.workload.clipped else None
        self.optimizer = AdamW(
            self.params, LR, BETAS, EPS, WEIGHT_DECAY, clip_global_norm=max_norm, **options
        )

    def run(self) -> None:
        self.optimizer.step()

    def state(self) -> State:
        masters = params = [to_array(param) for param in self.params]
        if self.workload.mixed:
            masters = list(map(join_master, params, self.state_arrays("residual")))
        return State(params, masters, self.state_arrays("exp_avg"), self.state_arrays("exp_avg_sq"))


def load(threads: int) -> Contender:
    torch.set_num_threads(threads)
    version = str(fs.info()["version"])
    # In PyTorch it is autograd that accumulates, not the optimizer.
    return Contender("ours", version, FusestepOptimStep, runs=lambda workload: workload.micro_batches == 1)
