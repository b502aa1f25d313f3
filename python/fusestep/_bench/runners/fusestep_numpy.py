"""fusestep on NumPy arrays, through its public API alone."""

from functools import partial
from typing import Any

import numpy as np

import fusestep as fs
from fusestep._bench.inputs import Array, StepInputs, cast_source
from fusestep._bench.runner import CastRunner, Contender, State, StepRunner
from fusestep._bench.workloads import BETAS, DTYPES, EPS, LR, MAX_NORM, WEIGHT_DECAY, CastWorkload


class FusestepStep(StepRunner[Any]):
    def __init__(self, inputs: StepInputs, **options: Any) -> None:
        """With a `rule` among the options, they also hold its hyper-parameters, apart from the decay."""
        super().__init__(inputs)
        self._params = [self.copy_in(weight) for weight in inputs.weights()]
        max_norm = MAX_NORM if self.workload.clipped else None
        make: Any = fs.Optimizer if "rule" in options else partial(fs.AdamW, betas=BETAS, eps=EPS)
        self._optimizer = make(
            self._params, lr=LR, weight_decay=WEIGHT_DECAY, clip_global_norm=max_norm, **options
        )
        self._state_nbytes: int = self._optimizer.state_nbytes  # before there are sums

    def copy_in(self, array: Array) -> Any:
        return array.copy()

    def copy_out(self, tensor: Any) -> Array:
        return np.array(tensor)

    def run(self) -> None:
        if len(self.micro_batches) == 1:
            self._optimizer.step(self.micro_batches[0])
            return
        for grads in self.micro_batches:
            self._optimizer.accumulate(grads)
        self._optimizer.step(grad_multiplier=1 / len(self.micro_batches))

    def state_bytes(self) -> float:
        return self._state_nbytes / self.workload.elements

    def state(self) -> State:
        columns = (self._params, self._optimizer.master_weights(), *self._optimizer.moments())
        return State(*([self.copy_out(tensor) for tensor in column] for column in columns))


class FusestepCast(CastRunner):
    def __init__(self, workload: CastWorkload) -> None:
        self._source = cast_source(workload)
        self._out = np.zeros(workload.elements, DTYPES[workload.target])

    def run(self) -> None:
        fs.cast(self._source, self._out.dtype, out=self._out)

    def output(self) -> Array:
        return self._out


def load(threads: int) -> Contender:
    fs.set_num_threads(threads)
    return Contender("ours", str(fs.info()["version"]), FusestepStep, FusestepCast)
