"""Trains a small bfloat16 Flax classifier, with a TrainState that takes fusestep's fused step.

python examples/train_with_flax.py
"""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import fusestep.jax
from fusestep.flax import TrainState

CLASSES = 3


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.gelu(nn.Dense(64, param_dtype=jnp.bfloat16)(x))
        return nn.Dense(CLASSES, param_dtype=jnp.bfloat16)(x)


def spirals(batch_size: int) -> Iterator[tuple[Any, Any]]:
    """Points on three interleaved arms, and the arm of each."""
    rng = np.random.default_rng(0)
    while True:
        labels, radius = rng.integers(CLASSES, size=batch_size), rng.uniform(0.2, 2, batch_size)
        angle = 2 * radius + 2 * np.pi * labels / CLASSES + rng.normal(0, 0.1, batch_size)
        yield (radius * [np.cos(angle), np.sin(angle)]).T.astype(np.float32), labels


@partial(jax.jit, donate_argnums=0)  # donation is what lets the step work in place
def train_step(state: TrainState, points: jax.Array, labels: jax.Array) -> tuple[Any, jax.Array]:
    def loss_of(params: Any) -> Any:
        logits = state.apply_fn({"params": params}, points)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps

    model, batches = Classifier(), spirals(128)
    tx = fusestep.jax.adamw(
        optax.warmup_cosine_decay_schedule(0.0, 2e-2, steps // 10, steps),
        weight_decay=0.01,
        mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params),
        clip_global_norm=1.0,
    )
    params = jax.jit(model.init)(jax.random.key(0), next(batches)[0])["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    for step in range(steps):
        state, loss = train_step(state, *next(batches))
        if step % 50 == 0 or step == steps - 1:
            print(f"step {step:4}  loss {loss:.4f}  gradient norm {state.opt_state.grad_norm:.4f}")


if __name__ == "__main__":
    main()
