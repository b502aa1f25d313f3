"""What the runners of a `torch.optim.Optimizer` share: parameters, and gradients in their `.grad`."""

from collections.abc import Sequence
from typing import Any, cast

import torch

from fusestep._bench.inputs import Array, StepInputs
from fusestep._bench.runner import StepRunner
from fusestep._bench.runners.backward import Backward
from fusestep._bench.runners.torch_arrays import to_array, to_tensor


def _stored_bytes(tensor: Any) -> int:
    """A quantized subclass keeps its bytes in the tensors that it wraps."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return int(tensor.untyped_storage().nbytes())


def state_bytes_per_parameter(optimizer: torch.optim.Optimizer, params: Sequence[torch.Tensor]) -> float:
    """Count the optimizer's tensors, with any masters that it steps in place of the model's `params`.

    The step counts are left out: they are one number a tensor, whatever its size.
    """
    held = [value for entry in optimizer.state.values() for key, value in entry.items() if key != "step"]
    held += {tensor for group in optimizer.param_groups for tensor in group["params"]} - set(params)
    return sum(map(_stored_bytes, held)) / sum(param.numel() for param in params)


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

    def state_bytes(self) -> float:
        return state_bytes_per_parameter(self.optimizer, self.params)

    def state_arrays(self, key: str) -> list[Array]:
        """Return a copy of one entry of every parameter's state."""
        return [to_array(self.optimizer.state[p][key]) for p in self.optimizer.param_groups[0]["params"]]
