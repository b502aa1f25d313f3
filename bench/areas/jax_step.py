"""`fusestep.jax.adamw` on GPT-2 small's shapes, under jit with donation, on JAX's default device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fusestep.jax
from bench.areas.racing import checked_medians
from bench.targets import Target
from fusestep._bench.inputs import Array, StepInputs
from fusestep._bench.runner import State, StepRunner
from fusestep._bench.runners.fusestep_numpy import FusestepStep
from fusestep._bench.runners.optax_peer import OptaxStep
from fusestep._bench.workloads import (
    BETAS,
    EPS,
    LR,
    MAX_NORM,
    WEIGHT_DECAY,
    StepWorkload,
    gpt2_shapes,
    step_workloads,
)

TARGETS = {
    "jax_step_vs_optax": Target("JAX step, clipped, speed vs optax", "x", at_least=2.5),
    "jax_step_vs_jnp": Target("JAX step, clipped, speed vs hand-written jnp", "x", at_least=1.0),
    "jax_step_over_adamw": Target("JAX step, clipped, time over fs.AdamW's", "x", at_most=1.15),
    "jax_update_vs_optax": Target("JAX update, clipped, speed vs optax", "x", at_least=1.2),
    "jax_plain_update_vs_optax": Target("JAX update, unclipped, speed vs optax", "x", at_least=0.95),
    "jax_gpu_step_vs_optax": Target("JAX step on a GPU, clipped, speed vs optax", "x"),
    "jax_gpu_update_vs_optax": Target("JAX update on a GPU, clipped, speed vs optax", "x"),
}

Tree = list[jax.Array]


def transformation(workload: StepWorkload) -> Any:
    clip = MAX_NORM if workload.clipped else None
    return fusestep.jax.adamw(LR, *BETAS, EPS, weight_decay=WEIGHT_DECAY, clip_global_norm=clip)


class _Step(StepRunner[jax.Array]):
    def __init__(self, inputs: StepInputs) -> None:
        super().__init__(inputs)
        self.tx = transformation(self.workload)
        self._params = [self.copy_in(weight) for weight in inputs.weights()]
        self._state = jax.tree.map(self.copy_in, self.tx.init(self._params))
        self._step = jax.jit(self.traced, donate_argnums=(0, 2))

    def traced(self, params: Tree, grads: Tree, state: Any) -> Any:
        return self.tx.step(params, grads, state)

    def copy_in(self, array: Array) -> jax.Array:
        copy: jax.Array = jax.device_put(array, may_alias=False).block_until_ready()
        return copy

    def run(self) -> None:
        outputs = self._step(self._params, self.micro_batches[0], self._state)
        self._params, self._state = jax.block_until_ready(outputs)  # type: ignore[no-untyped-call]

    def state(self) -> State:
        groups = (self._params, self._params, self._state.m, self._state.v)
        return State(*([np.array(leaf) for leaf in group] for group in groups))


class _Update(_Step):
    def traced(self, params: Tree, grads: Tree, state: Any) -> Any:
        updates, state = self.tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state


class _HandWritten(_Step):
    """What a careful user would write in place of optax. It only borrows the state's fields."""

    def traced(self, params: Tree, grads: Tree, state: Any) -> Any:
        beta1, beta2 = BETAS
        t = state.count + 1
        norm = jnp.sqrt(sum(jnp.vdot(g, g) for g in grads))
        factor, root = jnp.minimum(1, MAX_NORM / norm), jnp.sqrt(1 - beta2**t)
        step_size = LR * root / (1 - beta1**t)
        ms = [beta1 * m + (1 - beta1) * factor * g for m, g in zip(state.m, grads, strict=True)]
        vs = [beta2 * v + (1 - beta2) * (factor * g) ** 2 for v, g in zip(state.v, grads, strict=True)]
        params = [
            p * (1 - LR * WEIGHT_DECAY) - step_size * m / (jnp.sqrt(v) + EPS * root)
            for p, m, v in zip(params, ms, vs, strict=True)
        ]
        return params, state._replace(count=t, grad_norm=norm, m=ms, v=vs)


def measure(rounds: int, shapes: tuple[tuple[int, ...], ...] = gpt2_shapes()) -> dict[str, float]:
    """The GPU's keys are left out where JAX has none."""
    plain, clipped, *_ = step_workloads(shapes, ())

    def against_optax(prefix: str) -> dict[str, float]:
        times = checked_medians(clipped, {"step": _Step, "optax": OptaxStep, "update": _Update}, rounds)
        return {f"{prefix}_{name}_vs_optax": times["optax"] / times[name] for name in ("step", "update")}

    ratios = against_optax("jax_gpu") if jax.default_backend() == "gpu" else {}
    with jax.default_device(jax.devices("cpu")[0]):
        ratios |= against_optax("jax")
        times = checked_medians(plain, {"optax": OptaxStep, "update": _Update}, rounds)
        ratios["jax_plain_update_vs_optax"] = times["optax"] / times["update"]
        times = checked_medians(
            clipped, {"step": _Step, "jnp": _HandWritten, "fs.AdamW": FusestepStep}, rounds
        )
    return ratios | {
        "jax_step_vs_jnp": times["jnp"] / times["step"],
        "jax_step_over_adamw": times["step"] / times["fs.AdamW"],
    }
