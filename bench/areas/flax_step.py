"""An NNX optimizer's `update` on the `clipped` workload, under `nnx.jit` with donation."""

from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import fusestep.flax
from bench.areas.jax_step import transformation
from bench.areas.racing import checked_medians
from bench.targets import Target
from fusestep._bench.inputs import Array, StepInputs
from fusestep._bench.runner import State, StepRunner
from fusestep._bench.runners.optax_peer import optimizer_for
from fusestep._bench.workloads import Shape, gpt2_shapes, step_workloads

TARGETS = {"nnx_vs_optax": Target("NNX update, clipped, speed vs optax", "x", at_least=1.8)}


def _model(arrays: list[jax.Array]) -> Any:
    return nnx.List(map(nnx.Param, arrays))


@nnx.jit(donate_argnums=(0, 1))
def _update(model: Any, optimizer: Any, grads: list[jax.Array]) -> None:
    """The gradients come as plain arrays, since `nnx.jit` would copy variables out again."""
    optimizer.update(model, nnx.state(_model(grads)))


class _Optax(StepRunner[jax.Array]):
    moment_names = "mu", "nu"

    def __init__(self, inputs: StepInputs) -> None:
        super().__init__(inputs)
        self._model = _model([self.copy_in(weight) for weight in inputs.weights()])
        self._optimizer = self.optimizer(self._model)

    def optimizer(self, model: Any) -> Any:
        return nnx.Optimizer(model, optimizer_for(self.workload), wrt=nnx.Param)

    def copy_in(self, array: Array) -> jax.Array:
        copy: jax.Array = jax.device_put(array, may_alias=False).block_until_ready()
        return copy

    def run(self) -> None:
        _update(self._model, self._optimizer, self.micro_batches[0])
        self._optimizer.step.get_value().block_until_ready()
        jax.block_until_ready([param.get_value() for param in self._model])  # type: ignore[no-untyped-call]

    def state(self) -> State:
        moments = (optax.tree.get(self._optimizer.opt_state, name) for name in self.moment_names)
        groups = (nnx.state(self._model), nnx.state(self._model), *moments)
        return State(*([np.array(leaf) for leaf in jax.tree.leaves(group)] for group in groups))


class _Fused(_Optax):
    moment_names = "m", "v"

    def optimizer(self, model: Any) -> Any:
        return fusestep.flax.Optimizer(model, transformation(self.workload), wrt=nnx.Param)


def measure(rounds: int, shapes: tuple[Shape, ...] = gpt2_shapes()) -> dict[str, float]:
    (workload,) = (each for each in step_workloads(shapes, ()) if each.name == "clipped")
    times = checked_medians(workload, {"fusestep": _Fused, "optax": _Optax}, rounds)
    return {"nnx_vs_optax": times["optax"] / times["fusestep"]}
