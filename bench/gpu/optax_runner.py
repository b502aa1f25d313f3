"""optax on a GPU, under jit and with every buffer donated. It compiles before it takes any memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from bench.gpu.runners import Uploads
from fusestep._bench.inputs import Array, StepInputs
from fusestep._bench.runner import Runner, State, StepRunner
from fusestep._bench.runners.optax_peer import optimizer_for, traced_step
from fusestep._bench.workloads import StepWorkload


def compiled(workload: StepWorkload, steps: int) -> Callable[[], Runner]:
    optimizer = optimizer_for(workload)
    masters = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in workload.shapes]
    narrow = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in workload.shapes if workload.mixed]
    step = jax.jit(partial(traced_step, workload, optimizer), donate_argnums=(0, 1, 2), keep_unused=True)
    state = jax.eval_shape(optimizer.init, masters)
    return partial(
        QueuedOptaxStep,
        workload,
        steps,
        step.lower(masters, narrow, state, narrow or masters).compile(),
        state,
    )


class QueuedOptaxStep(StepRunner[jax.Array]):
    def __init__(
        self, workload: StepWorkload, steps: int, step: Callable[..., Any], state_shapes: Any
    ) -> None:
        super().__init__(inputs := StepInputs(workload))
        self._steps_per_run, self._step, self._upload = steps, step, Uploads()
        weights = list(map(self.copy_in, inputs.weights()))
        masters = [weight.astype(jnp.float32) for weight in weights]
        state = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), state_shapes)
        self._kept = masters, weights if workload.mixed else [], state

    def copy_in(self, array: Array) -> jax.Array:
        """Into JAX's own memory, since a buffer that PyTorch lends cannot be donated."""
        tensor = self._upload(array)
        torch.cuda.synchronize()
        return jnp.array(jax.dlpack.from_dlpack(tensor), copy=True).block_until_ready()

    def run(self) -> None:
        for _ in range(self._steps_per_run):
            self._kept = self._step(*self._kept, self.micro_batches[0])
        self._kept[0][-1].block_until_ready()

    def state(self) -> State:
        masters, narrow, state = self._kept
        groups = (narrow or masters, masters, *(optax.tree.get(state, key) for key in ("mu", "nu")))
        return State(*([np.array(leaf) for leaf in jax.tree.leaves(group)] for group in groups))
