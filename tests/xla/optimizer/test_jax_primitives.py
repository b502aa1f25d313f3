"""What the primitives offer beyond fusestep.jax.adamw."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import fusestep as fs
from fusestep.kernels.xla import measures, operations
from fusestep.kernels.xla.protocol import (
    NONFINITE,
    Measuring,
    XlaAccumulation,
    XlaClipping,
    XlaGroup,
    XlaStep,
    adamw_leaf,
)
from fusestep.testing._floats import BF16, F32
from xla.jax_support import assert_same_trees, draw, on_device, sizes_of

KINDS = {"a": ((4, 9), F32), "b": ((40,), F32)}
GROUP = XlaGroup(0.1, 0.9, 0.999, 1e-3, 0.0, keras_eps=True)


def step_of(param, grad, **options):
    zeros = jnp.zeros_like(param)
    return XlaStep((adamw_leaf(param, zeros, zeros),), (grad,), (GROUP,), (0,), jnp.int32(0), **options)


def test_amsgrad_keras_epsilon_and_groups_have_the_bits_of_adamw_update():
    params, grads, m = (draw(KINDS, seed) for seed in range(3))
    v, v_max = (jax.tree.map(np.square, draw(KINDS, seed)) for seed in (3, 4))
    leaves = tuple(adamw_leaf(*on_device([tree[name] for tree in (params, m, v, v_max)])) for name in KINDS)
    groups = GROUP._replace(lr=jnp.float32(0.3), weight_decay=0.2), GROUP
    step = XlaStep(
        leaves, on_device(tuple(grads.values())), groups, (1, 0), jnp.int32(6), XlaClipping(global_norm=2.0)
    )
    outcome = operations.update(step)

    options = {"eps": 1e-3, "eps_style": "keras", "clip_global_norm": 2.0, "v_max": v_max}
    result = fs.adamw_update(
        params, grads, m, v, step=7, lr={"a": 0.1, "b": 0.3}, weight_decay={"a": 0.0, "b": 0.2}, **options
    )
    assert_same_trees(outcome.leaves, tuple(adamw_leaf(params[n], m[n], v[n], v_max[n]) for n in KINDS))
    assert (outcome.steps, outcome.grad_norm, outcome.skipped) == (7, np.float32(result.grad_norm), False)


@pytest.mark.parametrize("field", XlaClipping._fields)
def test_a_threshold_of_zero_stops_every_gradient(field):
    outcome = operations.update(step_of(jnp.ones(3), jnp.ones(3), clipping=XlaClipping(**{field: 0.0})))
    assert outcome.steps == 1 and (outcome.leaves[0].param == 1).all()


def test_measures_keep_every_bit_of_the_float64_sums_in_float32():
    tensors = [draw(KINDS, 0)["b"] * np.float32(2.0**exponent) for exponent in (-110, -37, 0, 47, 120)]
    measured = operations.norm(Measuring(on_device((*tensors, np.array([1, np.inf], BF16))), 2.0**10))
    assert measured.dtype == F32
    assert measures.whole(measured)[:, NONFINITE].tolist() == [0, 0, 0, 0, 1, 1]
    with jax.enable_x64(True):
        norms = np.sqrt(np.asarray(measures.sum_squares(measured)))
    assert norms.tolist() == [*map(fs.global_norm, tensors), np.inf]


def test_overwriting_forgets_even_nan():
    def accumulate(overwrite):
        sums = (jnp.array([np.nan, 1.0]),)
        return operations.accumulate(XlaAccumulation(sums, (jnp.ones(2, BF16),), 0.5, overwrite)).sums[0]

    np.testing.assert_array_equal(jax.vmap(accumulate)(jnp.array([True, False])), [[0.5, 0.5], [np.nan, 1.5]])


def test_replicas_step_alone_with_no_collective():
    @jax.jit
    @jax.shard_map(
        mesh=jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,)), in_specs=P("x"), out_specs=P("x")
    )
    def norms(grads):
        step = step_of(jnp.ones(1), grads, clipping=XlaClipping(global_norm=1.0))
        return operations.update(step, replicas=True).grad_norm[None]

    compiled = norms.lower(jnp.arange(4.0)).compile()
    assert compiled(jnp.arange(4.0)).tolist() == [0, 1, 2, 3]
    assert sizes_of(compiled.as_text(), r"all-\w+") == []


def test_the_library_refuses_what_was_not_checked_when_tracing():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"fusestep: grads\[0\], params: .* differ in shape"):
        jax.block_until_ready(operations.update(step_of(jnp.ones(3), jnp.ones(2))))
