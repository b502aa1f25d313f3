"""The steps that race on a GPU. A run queues several and then waits, as training keeps the device busy."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import fusestep as fs
from fusestep._bench.inputs import Array, StepInputs
from fusestep._bench.runner import Runner, State, StepRunner
from fusestep._bench.runners.torch_arrays import as_read_only_tensor, to_array
from fusestep._bench.workloads import BETAS, EPS, LR, MAX_NORM, WEIGHT_DECAY

DEVICE = "cuda"


class Uploads:
    """Copies windows of the inputs' pools from the device's own copy of each, which is far quicker."""

    def __init__(self) -> None:
        self._pools: dict[int, tuple[Array, torch.Tensor]] = {}

    def __call__(self, window: Array) -> torch.Tensor:
        pool = window if window.base is None else np.asarray(window.base)
        if id(pool) not in self._pools:
            self._pools[id(pool)] = pool, as_read_only_tensor(pool.reshape(-1)).to(DEVICE)
        start = (window.ctypes.data - pool.ctypes.data) // pool.itemsize
        return self._pools[id(pool)][1][start : start + window.size].view(window.shape).clone()


def to_arrays(tensors: list[torch.Tensor]) -> list[Array]:
    return [to_array(tensor.cpu()) for tensor in tensors]


class GpuStep(StepRunner[torch.Tensor]):
    def __init__(self, inputs: StepInputs, steps: int) -> None:
        super().__init__(inputs)
        self._steps_per_run, self._upload = steps, Uploads()
        self.params = list(map(self._upload, inputs.weights()))

    def copy_in(self, array: Array) -> torch.Tensor:
        return self._upload(array)

    def prepare(self) -> None:
        super().prepare()
        torch.cuda.synchronize()

    @abstractmethod
    def step(self, grads: list[torch.Tensor]) -> None: ...

    def run(self) -> None:
        for _ in range(self._steps_per_run):
            self.step(self.micro_batches[0])
        torch.cuda.synchronize()


class Fusestep(GpuStep):
    def __init__(self, inputs: StepInputs, steps: int, **bits: Any) -> None:
        super().__init__(inputs, steps)
        max_norm = MAX_NORM if self.workload.clipped else None
        self._optimizer = fs.AdamW(
            self.params, LR, BETAS, EPS, WEIGHT_DECAY, clip_global_norm=max_norm, **bits
        )

    def step(self, grads: list[torch.Tensor]) -> None:
        self._optimizer.step(grads)

    def state(self) -> State:
        return State(to_arrays(self.params), self._optimizer.master_weights(), *self._optimizer.moments())


class TorchFused(GpuStep):
    """With a float32 master, and copies in and out, where the parameters are bfloat16."""

    def __init__(self, inputs: StepInputs, steps: int) -> None:
        super().__init__(inputs, steps)
        self._widens = self.workload.mixed and self.keeps_no_master()
        self._masters = [param.float() for param in self.params] if self._widens else self.params
        self._wide_grads = [torch.zeros_like(master) for master in self._masters if self._widens]
        self._optimizer = self.make_optimizer(self._masters)
        self._update: Callable[[list[torch.Tensor]], None] = self._whole_step

    def keeps_no_master(self) -> bool:
        return True

    def make_optimizer(self, masters: list[torch.Tensor]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(masters, LR, BETAS, EPS, WEIGHT_DECAY, fused=True)

    def prepare(self) -> None:
        super().prepare()
        for master, grad in zip(self._masters, self._wide_grads or self.micro_batches[0], strict=True):
            master.grad = grad

    def release(self) -> None:
        super().release()
        for master in self._masters:
            master.grad = None

    def _clip_and_step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self._masters, MAX_NORM, foreach=True)
        self._optimizer.step()

    def _whole_step(self, grads: list[torch.Tensor]) -> None:
        if self._widens:
            torch._foreach_copy_(self._wide_grads, grads)
        if self.workload.clipped:
            self._clip_and_step()
        else:
            self._optimizer.step()
        if self._widens:
            torch._foreach_copy_(self.params, self._masters)

    def step(self, grads: list[torch.Tensor]) -> None:
        self._update(grads)

    def state(self) -> State:
        m, v = ([self._optimizer.state[p][key] for p in self._masters] for key in ("exp_avg", "exp_avg_sq"))
        return State(*map(to_arrays, (self.params, self._masters, m, v)))


class TorchGradScale(TorchFused):
    """Hands the clip's factor to the fused kernel through its private `grad_scale`, which saves a pass."""

    def _clip_and_step(self) -> None:
        norm = torch.nn.utils.get_total_norm([master.grad for master in self._masters], foreach=True)  # type: ignore[misc]
        self._optimizer.grad_scale = (norm / MAX_NORM).clamp(min=1)  # type: ignore[attr-defined]
        self._optimizer.step()


class TorchCompiled(TorchFused):
    def __init__(self, inputs: StepInputs, steps: int) -> None:
        super().__init__(inputs, steps)
        # Past a few recompilations it would fall back on eager code.
        torch.compiler.reset()
        self._update = torch.compile(self._whole_step, dynamic=False)

    def make_optimizer(self, masters: list[torch.Tensor]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(masters, LR, BETAS, EPS, WEIGHT_DECAY, foreach=True)


class FlashOptim(TorchFused):
    """Its defaults are a 24-bit master and 8-bit moments."""

    def keeps_no_master(self) -> bool:
        return False

    def make_optimizer(self, masters: list[torch.Tensor]) -> torch.optim.Optimizer:
        from flashoptim import FlashAdamW

        trainable = [master.requires_grad_() for master in masters]
        optimizer: torch.optim.Optimizer = FlashAdamW(trainable, LR, BETAS, EPS, WEIGHT_DECAY)
        return optimizer


class Copy(Runner):
    """Moves about as many bytes as a step must."""

    def __init__(self, inputs: StepInputs, steps: int) -> None:
        self._source = torch.ones(inputs.workload.elements, device=DEVICE)
        self._target = torch.empty_like(self._source)
        self._copies = steps * inputs.workload.bytes_per_element // 8
        assert 8 * self._copies == steps * inputs.workload.bytes_per_element

    def prepare(self) -> None:
        torch.cuda.synchronize()

    def run(self) -> None:
        for _ in range(self._copies):
            self._target.copy_(self._source)
        torch.cuda.synchronize()
