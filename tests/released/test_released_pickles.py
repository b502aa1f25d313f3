"""Optimizers that 0.1.0 pickled whole still open, with every setting."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import fusestep.jax
from fusestep.testing import assert_same_bits

STORED = Path(__file__).parent / "checkpoints" / "0.1.0" / "whole-optimizers.pickle"
COMMON = {"learning_rate": 0.05, "b1": 0.8, "b2": 0.9, "eps": 1e-3, "weight_decay": 0.5}
ARGUMENTS = {
    "plain": COMMON | {"clip_tensor_norm": 0.5, "mask": {"a": True, "b": False}, "skip_nonfinite": True},
    "compact": COMMON
    | {"clip_value": 2.0, "clip_global_norm": 3.0, "accumulate_steps": 2, "backend": "jnp"}
    | {"master_bits": 24, "moment_bits": 8, "seed": 7},
}


def trained(tx):
    params = {"a": jnp.linspace(1, 2, 40, dtype=jnp.bfloat16), "b": jnp.ones(3)}
    state, step = tx.init(params), jax.jit(tx.step)
    for scale in (1, 3, -2, 5):
        params, state = step(params, jax.tree.map(lambda p, scale=scale: scale * p, params), state)
    return jax.device_get(jax.tree.leaves((params, state)))


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_transformation_trains_as_a_new_one_does_and_can_be_pickled_again(name):
    stored, expected = pickle.loads(STORED.read_bytes())[name], trained(fusestep.jax.adamw(**ARGUMENTS[name]))
    for tx in (stored, pickle.loads(pickle.dumps(stored))):
        for found, wanted in zip(trained(tx), expected, strict=True):
            assert_same_bits(found, wanted)


def test_the_examples_sgd_keeps_its_rate():
    assert pickle.loads(STORED.read_bytes())["sgd"].learning_rate == 0.5
