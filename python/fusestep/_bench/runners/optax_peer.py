"""optax's AdamW under jit, with every buffer donated."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fusestep._bench.inputs import Array, StepInputs
from fusestep._bench.runner import Contender, State, StepRunner
from fusestep._bench.workloads import BETAS, EPS, LR, MAX_NORM, WEIGHT_DECAY, StepWorkload

Tree = list[jax.Array]


def _widened(tree: Tree) -> Tree:
    return [leaf.astype(jnp.float32) for leaf in tree]


# An argument that is only there to be donated must be kept, or its buffer is not reused.
@partial(jax.jit, donate_argnums=0, keep_unused=True)
def _overwrite(sums: Tree, grads: Tree) -> Tree:
    return _widened(grads)


@partial(jax.jit, donate_argnums=0)
def _add(sums: Tree, grads: Tree) -> Tree:
    return [total + grad for total, grad in zip(sums, _widened(grads), strict=True)]


def optimizer_for(workload: StepWorkload) -> Any:
    optimizer = optax.adamw(LR, *BETAS, EPS, weight_decay=WEIGHT_DECAY)
    if workload.clipped:
        optimizer = optax.chain(optax.clip_by_global_norm(MAX_NORM), optimizer)
    # optax's remedy for many small tensors; without it, XLA compiles for minutes.
    return optax.flatten(optimizer) if workload.many_small else optimizer


def traced_step(
    workload: StepWorkload, optimizer: Any, masters: Tree, narrow_params: Tree, state: Any, grads: Tree
) -> tuple[Tree, Tree, Any]:
    mean_grads = [grad / workload.micro_batches for grad in _widened(grads)]
    updates, state = optimizer.update(mean_grads, state, masters)
    masters = optax.apply_updates(masters, updates)
    return masters, [master.astype(jnp.bfloat16) for master in masters if narrow_params], state


class OptaxStep(StepRunner[jax.Array]):
    def __init__(self, inputs: StepInputs) -> None:
        super().__init__(inputs)
        weights = inputs.weights()
        self._masters = [self.copy_in(weight.astype(np.float32)) for weight in weights]
        self._narrow_params = [self.copy_in(weight) for weight in weights] if self.workload.mixed else []
        self._sums = self._zeros_like(self._masters) if self.workload.micro_batches > 1 else []

        optimizer = optimizer_for(self.workload)
        self._state = self._zeros_like(jax.eval_shape(optimizer.init, self._masters))
        step = partial(traced_step, self.workload, optimizer)
        self._step = jax.jit(step, donate_argnums=(0, 1, 2), keep_unused=True)

    def copy_in(self, array: Array) -> jax.Array:
        copy: jax.Array = jax.device_put(array, may_alias=False)
        return copy

    def prepare(self) -> None:
        super().prepare()
        _wait(self.micro_batches)

    def run(self) -> None:
        grads = self.micro_batches[0]
        if len(self.micro_batches) > 1:
            # One call each, because in training the micro-batches do not exist at the same time.
            grads = _overwrite(self._sums, grads)
            for later_grads in self.micro_batches[1:]:
                grads = _add(grads, later_grads)
            self._sums = grads
        outputs = self._step(self._masters, self._narrow_params, self._state, grads)
        self._masters, self._narrow_params, self._state = _wait(outputs)

    def state(self) -> State:
        moments = (optax.tree.get(self._state, key) for key in ("mu", "nu"))
        columns = (self._narrow_params or self._masters, self._masters, *moments)
        return State(*([np.array(leaf) for leaf in jax.tree.leaves(column)] for column in columns))

    def state_bytes(self) -> float:
        held = jax.tree.leaves([self._state, self._masters if self.workload.mixed else []])
        return sum(int(leaf.nbytes) for leaf in held if leaf.ndim) / self.workload.elements

    def _zeros_like(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: self.copy_in(np.zeros(leaf.shape, leaf.dtype)), tree)


def _wait(tree: Any) -> Any:
    return jax.block_until_ready(tree)  # type: ignore[no-untyped-call]


def load(threads: int) -> Contender:
    """XLA takes its thread count from the environment alone: see `process.py`."""
    return Contender("peer", f"{optax.__version__} (JAX {jax.__version__})", OptaxStep)
