"""What the runners of a `torch.optim.Optimizer` share: parameters, and gradients in their `.grad`."""

from typing import cast

import torch

from fusestep._bench.inputs import Array, StepInputs
from fusestep._bench.runner import StepRunner
from fusestep._bench.runners.backward import Backward
from fusestep._bench.runners.torch_arrays import to_array, to_tensor


class OptimizerStep(StepRunner[torch.Tensor]):
    optimizer: torch.optim.Optimizer

    def __init__(self, inputs: StepInputs) -> None:
        super().__init__(inputs)
        self.params: list[torch.Tensor] = [torch.nn.Parameter(to_tensor(w)) for w in inputs.weights()]
        self._backward = Backward(self.params) if self.workload.after_backward else None

    def copy_in(self, array: Array) -> torch.Tensor:
        return to_tensor(array)

    def fresh_gradients(self, sources: list[Array]) -> list[torch.Tensor]:
        for param in self.params:
            param.grad = None
        if self._backward:
            self._backward.run(sources)
        else:
            for param, source in zip(self.params, sources, strict=True):
                param.grad = self.copy_in(source)
        return cast(list[torch.Tensor], [param.grad for param in self.params])

    def release(self) -> None:
        super().release()
        for param in self.params:
            param.grad = None

    def state_arrays(self, key: str) -> list[Array]:
        """Return a copy of one entry of every parameter's state."""
        return [to_array(self.optimizer.state[p][key]) for p in self.optimizer.param_groups[0]["params"]]
