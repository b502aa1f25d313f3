"""PyTorch as training scripts use it: `clip_grad_norm_` and the fused AdamW, with no tuning by hand."""

from dataclasses import replace

import torch

from fusestep._bench.inputs import StepInputs
from fusestep._bench.runner import Contender
from fusestep._bench.runners import torch_peer
from fusestep._bench.workloads import MAX_NORM


class StockTorchStep(torch_peer.TorchStep):
    def __init__(self, inputs: StepInputs) -> None:
        super().__init__(inputs)
        self.variants = ("",)

    def _average_and_clip(self, grads: list[torch.Tensor]) -> None:
        if len(self.micro_batches) > 1:
            torch._foreach_div_(grads, len(self.micro_batches))
        torch.nn.utils.clip_grad_norm_(self._masters, MAX_NORM, foreach=True)


def load(threads: int) -> Contender:
    return replace(torch_peer.load(threads), step_runner=StockTorchStep, cast_runner=None)
