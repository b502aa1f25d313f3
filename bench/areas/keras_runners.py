"""Keras optimizers, called as `fit` calls them on the back end of this process."""

from functools import partial
from typing import Any

import jax
import keras
import numpy as np

import fusestep.keras
from bench.areas.racing import checked_medians
from fusestep._bench.inputs import Array, StepInputs
from fusestep._bench.runner import State, StepRunner
from fusestep._bench.workloads import (
    BETAS,
    EPS,
    LR,
    MAX_NORM,
    WEIGHT_DECAY,
    Shape,
    step_workloads,
)


class _Apply(StepRunner[Any]):
    """In place, on PyTorch."""

    def __init__(self, optimizer_class: Any, inputs: StepInputs) -> None:
        super().__init__(inputs)
        variables = [keras.Variable(self.copy_in(weight)) for weight in inputs.weights()]
        self.optimizer = optimizer_class(LR, WEIGHT_DECAY, *BETAS, EPS, global_clipnorm=MAX_NORM)
        self.optimizer.build(variables)
        self.params, self.slots = (
            [x.value for x in group] for group in (variables, self.optimizer.variables)
        )

    def copy_in(self, array: Array) -> Any:
        return keras.ops.copy(np.array(array))

    def run(self) -> None:
        self.optimizer.apply(self.micro_batches[0])

    def state(self) -> State:
        # The count and the rate come first, and then the two moments of each variable.
        groups = self.params, self.params, self.slots[2::2], self.slots[3::2]
        return State(*(list(map(keras.ops.convert_to_numpy, group)) for group in groups))


class _StatelessApply(_Apply):
    """Under jit with donation, on JAX."""

    def __init__(self, optimizer_class: Any, inputs: StepInputs) -> None:
        super().__init__(optimizer_class, inputs)
        self._step = jax.jit(
            lambda params, slots, grads: self.optimizer.stateless_apply(slots, grads, params),
            donate_argnums=(0, 1),
        )

    def copy_in(self, array: Array) -> Any:
        return jax.device_put(array, may_alias=False).block_until_ready()

    def run(self) -> None:
        outputs = self._step(self.params, self.slots, self.micro_batches[0])
        self.params, self.slots = jax.block_until_ready(outputs)  # type: ignore[no-untyped-call]


def speedup(rounds: int, shapes: tuple[Shape, ...]) -> float:
    (workload,) = (each for each in step_workloads(shapes, ()) if each.name == "clipped")
    runner = _StatelessApply if keras.config.backend() == "jax" else _Apply
    classes = {"fusestep": fusestep.keras.AdamW, "keras": keras.optimizers.AdamW}
    times = checked_medians(workload, {name: partial(runner, cls) for name, cls in classes.items()}, rounds)
    return times["keras"] / times["fusestep"]
