"""fusestep.flax takes the fused step, in place, and is otherwise Flax's own."""

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

import fusestep.flax
from fusestep.jax import adamw
from fusestep.testing._floats import BF16, F32
from xla.jax_support import assert_same_trees, assert_works_in_place, draw, handlers_in, on_device

pytestmark = pytest.mark.usefixtures("quick_compiler")

KINDS = {"a": ((64, 128), F32), "b": ((64, 128), F32), "c": ((64, 128), BF16)}
FORMATS = pytest.mark.parametrize("bits", [{}, {"master_bits": 24, "moment_bits": 8}], ids=str)


class Model(nnx.Module):
    def __init__(self, weights):
        self.weights = nnx.Dict({name: nnx.Param(jnp.array(x)) for name, x in weights.items()})
        self.calls = nnx.BatchStat(jnp.zeros(()))


def two_steps(tx):
    params = on_device(draw(KINDS, 0))
    state, step = tx.init(params), jax.jit(tx.step)
    for seed in 1, 2:
        params, state = step(params, draw(KINDS, seed), state, grad_multiplier=0.5)
    return params, state


@FORMATS
def test_the_nnx_optimizer_has_the_bits_of_step_and_works_in_place(bits):
    tx, model = adamw(0.1, clip_global_norm=1.0, **bits), Model(draw(KINDS, 0))
    optimizer = fusestep.flax.Optimizer(model, tx, wrt=nnx.Param)
    assert_same_trees(nnx.state(optimizer), nnx.state(nnx.Optimizer(model, tx, wrt=nnx.Param)))

    @nnx.jit(donate_argnums=(0, 1))
    def train(model, optimizer, grads):
        optimizer.update(model, nnx.state(Model(grads), nnx.Param), grad_multiplier=0.5)

    # As plain arrays, since nnx.jit copies out any variable that it was given.
    grads = [draw(KINDS, seed) for seed in (1, 2)]
    compiled = train.lower(model, optimizer, grads[0]).compile()
    assert handlers_in(compiled.as_text()) == ["update"]
    assert_works_in_place(compiled, nnx.state((model, optimizer)), 64 * 128)
    for each in grads:
        compiled(model, optimizer, each)
    held = jax.tree.leaves((nnx.state(model, nnx.Param), nnx.as_pure(optimizer.opt_state)))
    assert_same_trees(held, jax.tree.leaves(two_steps(tx)))
    assert optimizer.step[...] == 2


@pytest.mark.parametrize("graph", [True, False])
def test_update_returns_the_moves_and_leaves_other_variables_alone(graph):
    model = Model({"w": jnp.ones(2)})
    optimizer = fusestep.flax.Optimizer(
        model, adamw(0.25, 0.0, 0.0, 0.0, weight_decay=0.0), wrt=nnx.Param, graph=graph
    )
    moves = optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert moves["weights"]["w"].tolist() == [-0.25] * 2 and model.weights["w"][...].tolist() == [0.75] * 2
    assert model.calls[...] == 0


class CountingState(fusestep.flax.TrainState):
    batches: int


@FORMATS
def test_the_train_state_has_the_bits_of_step_and_works_in_place(bits):
    tx = adamw(0.1, clip_global_norm=1.0, **bits)
    state = CountingState.create(apply_fn=None, params=on_device(draw(KINDS, 0)), tx=tx, batches=0)
    state = on_device(state)

    def train(state, grads):
        return state.apply_gradients(grads=grads, grad_multiplier=0.5, batches=state.batches + 3)

    compiled = jax.jit(train, donate_argnums=0).lower(state, draw(KINDS, 1)).compile()
    assert_works_in_place(compiled, state, 64 * 128)
    for seed in 1, 2:
        state = compiled(state, draw(KINDS, seed))
    assert_same_trees((state.params, state.opt_state), two_steps(tx))
    assert (state.step, state.batches) == (2, 6)


def test_the_train_state_overwrites_float8_scales_and_restores_into_flax_s_own():
    tx = adamw(0.25, 0.0, 0.0, 0.0, weight_decay=0.0)
    params = {"params": {"w": jnp.ones(1)}, OVERWRITE_WITH_GRADIENT: {"scale": jnp.ones(1)}}
    ours, theirs = (
        cls.create(apply_fn=None, params=params, tx=tx)
        for cls in (fusestep.flax.TrainState, train_state.TrainState)
    )
    grads = jax.tree.map(lambda x: 4 * x, params)
    restored = flax.serialization.from_bytes(
        theirs, flax.serialization.to_bytes(ours.apply_gradients(grads=grads))
    )
    assert_same_trees(restored, theirs.apply_gradients(grads=grads))
    assert jax.tree.leaves(restored.params) == [4, 0.75]


def test_a_transformation_without_a_fused_step_is_refused():
    chain = optax.chain(optax.zero_nans(), adamw(0.1))
    with pytest.raises(TypeError, match=r"use nnx\.Optimizer"):
        fusestep.flax.Optimizer(Model({}), chain, wrt=nnx.Param)
    with pytest.raises(TypeError, match="use Flax's own TrainState"):
        fusestep.flax.TrainState.create(apply_fn=None, params={}, tx=chain)
