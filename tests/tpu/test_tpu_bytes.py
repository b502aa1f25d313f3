"""The compiler's own count of the bytes that a step moves, beside its count for optax. Nothing is timed."""

import jax.numpy as jnp
import optax
import pytest
from tpu_compiler import mesh
from tpu_steps import Step, tensors

from fusestep._bench.workloads import gpt2_shapes
from fusestep.jax import adamw

# Too large for XLA to stage in fast memory, which it would count as further traffic.
LARGE = [(8192, 8192)]
# The count takes every scalar for a 512-byte tile, so it is compared in tenths of a byte a parameter.
DIGITS = 1

PLAIN = optax.adamw(1e-3)
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), PLAIN)
CLIP = {"clip_global_norm": 1.0}


def count(tx, shapes=LARGE, dtype=jnp.float32, generation="v5e"):
    return Step(tx, tensors(shapes, dtype), mesh(generation)).bytes_per_parameter


@pytest.mark.parametrize(
    ("options", "peer", "least"), [({}, PLAIN, 28), (CLIP, CLIPPED, 32)], ids=["plain", "clipped"]
)
def test_a_step_moves_no_more_than_optax(options, peer, least):
    assert least == round(count(adamw(1e-3, **options)), DIGITS) <= round(count(peer), DIGITS)


def test_a_step_on_gpt2s_leaves_moves_no_more_than_optax():
    shapes = list(dict.fromkeys(gpt2_shapes()))
    assert count(adamw(1e-3, **CLIP), shapes) <= count(CLIPPED, shapes)


@pytest.mark.parametrize(
    ("options", "peer", "least"),
    [
        ({"skip_nonfinite": True}, optax.apply_if_finite(CLIPPED, 10), 32),
        ({"accumulate_steps": 4}, optax.MultiSteps(CLIPPED, 4), 40),
    ],
    ids=["skip", "accumulation"],
)
def test_the_skip_and_accumulation_move_less_than_optax(options, peer, least):
    assert least == round(count(adamw(1e-3, **CLIP, **options)), DIGITS) < round(count(peer), DIGITS)


@pytest.mark.parametrize(("dtype", "least"), [("float32", 32), ("bfloat16", 28), ("float16", 32)])
def test_the_jnp_path_makes_one_pass_to_measure_and_one_to_update(dtype, least):
    """Our kernels declare their own bytes, but here the count is wholly the compiler's."""
    tx = adamw(1e-3, **CLIP, skip_nonfinite=True, backend="jnp")
    assert round(count(tx, dtype=dtype), DIGITS) == least
