"""fusestep.jax.adamw as an optax transformation: its updates, frozen leaves, and optax's wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fusestep as fs
from fusestep.jax import adamw
from fusestep.testing._bounds import roundoff
from fusestep.testing._floats import BF16, F16, F32
from xla.jax_support import MIXED, assert_same_trees, assert_works_in_place, draw, handlers_in, on_device

pytestmark = pytest.mark.usefixtures("quick_compiler")

U = roundoff(F32)
SMALL = {"w": ((5, 7), F32), "b": ((7,), F32)}
# Exact in float32, as are their first powers, so optax's bias corrections do not cancel.
SETTINGS = {"learning_rate": 2.0**-6, "b1": 0.5, "b2": 0.75, "weight_decay": 0.125}


@pytest.mark.parametrize("param", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("grad", [F32, BF16, F16], ids=str)
def test_updates_have_the_dtype_of_optax(param, grad):
    params, grads = jnp.ones(2, param), jnp.ones(2, grad)
    ours, theirs = (
        jax.eval_shape(tx.update, grads, tx.init(params), params)[0]
        for tx in (adamw(0.1), optax.adamw(0.1, eps=0.1))
    )
    assert ours.dtype == theirs.dtype


def test_beside_16_bit_weights_update_is_the_difference_that_step_makes():
    params, grads = on_device(draw(MIXED, 0)), draw(MIXED, 1)
    tx = adamw(0.1, clip_global_norm=1.0)
    chain = optax.chain(optax.scale(-1.0), tx)
    updates, (_, state) = jax.jit(chain.update)(
        grads, chain.init(params), params, grad_multiplier=0.5, loss=1.0
    )
    stepped, expected_state = jax.jit(tx.step)(params, grads, tx.init(params), grad_multiplier=-0.5)
    assert_same_trees(state, expected_state)
    difference = lambda new, old: (new.astype(F32) - old.astype(F32)).astype(old.dtype)  # noqa: E731
    assert_same_trees(updates, jax.tree.map(difference, stepped, params))


def test_bfloat16_updates_add_up_to_the_float32_run():
    """Between 0.5 and 1 every difference of two weights is a bfloat16, so nothing is lost at all."""
    tx, one = adamw(1e-4, weight_decay=0.0), jnp.ones(3, BF16)

    def body(_, carried):
        updates, state = tx.update(one, carried[1], carried[0])
        return carried[0] + updates, state

    params, state = jax.lax.fori_loop(0, 1000, body, (one, tx.init(one)))
    assert params.dtype == BF16
    np.testing.assert_allclose(tx.master_weights(params, state), 0.9, rtol=1000 * U)


def test_a_float32_update_is_not_rounded_to_the_spacing_of_its_weight():
    params, tx = jnp.array([1e4, -np.inf]), adamw(1e-6, weight_decay=1e-4)
    updates, _ = tx.update(jnp.ones(2), tx.init(params), params)
    np.testing.assert_allclose(updates, [-2e-6, -1e-6], rtol=32 * U)


@pytest.mark.parametrize(("clip", "calls"), [(None, []), (1.0, ["norm"])])
@pytest.mark.usefixtures("stock_compiler")
def test_a_float32_update_fuses_with_its_addition_and_copies_nothing(clip, calls):
    tx, params = adamw(0.1, clip_global_norm=clip), on_device(draw(dict.fromkeys("ab", ((64, 128), F32)), 0))

    def train(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(train, donate_argnums=(0, 1)).lower(params, tx.init(params), params).compile()
    assert [name for name in handlers_in(compiled.as_text()) if name != "require"] == calls
    assert_works_in_place(compiled, (params, tx.init(params)), 64 * 128)


def test_update_takes_the_custom_call_when_told_to():
    tx, params = adamw(0.1, backend="custom_call"), jnp.ones(2)
    assert handlers_in(jax.jit(tx.update).lower(params, tx.init(params), params).compile().as_text()) == [
        "update"
    ]


def every_second(step, **_):
    return step % 2 == 0


WRAPPERS = {
    "apply_if_finite": lambda make: optax.apply_if_finite(make(**SETTINGS), 5),
    "MultiSteps": lambda make: optax.MultiSteps(
        make(**SETTINGS), 2, should_skip_update_fn=optax.skip_not_finite
    ),
    "masked": lambda make: optax.masked(make(**SETTINGS), {"w": True, "b": False}),
    "partition": lambda make: optax.partition(
        {0: make(**SETTINGS), 1: optax.set_to_zero()}, {"w": 0, "b": 1}
    ),
    "inject_hyperparams": lambda make: optax.inject_hyperparams(make, hyperparam_dtype=F32)(**SETTINGS),
    "conditionally_mask": lambda make: optax.conditionally_mask(make(**SETTINGS), every_second),
    "flatten": lambda make: optax.flatten(make(**SETTINGS)),
    "chain": lambda make: optax.chain(optax.zero_nans(), make(**SETTINGS), optax.scale(0.5)),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_treat_it_as_they_treat_optax(name):
    def run(make):
        tx, params = WRAPPERS[name](make), draw(SMALL, 0)
        batches = jax.tree.map(lambda *each: np.stack(each), *(draw(SMALL, seed) for seed in range(1, 6)))
        if name in ("apply_if_finite", "MultiSteps", "chain"):
            batches["w"][1, 0, 0] = np.nan

        def body(carried, grads):
            updates, state = tx.update(grads, carried[1], carried[0])
            return (optax.apply_updates(carried[0], updates), state), None

        return jax.lax.scan(body, (params, tx.init(params)), batches)[0][0]

    ours, theirs = run(adamw), run(optax.adamw)
    for leaf in SMALL:
        # In each of five steps both sides round the weight once, and the update at most 20 times.
        tolerance = 5 * 2 * U * (np.abs(theirs[leaf]) + 20 * 2 * SETTINGS["learning_rate"])
        assert (np.abs(ours[leaf] - theirs[leaf]) <= tolerance).all()


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_take_bfloat16_and_compact_state(name):
    def make(learning_rate, **_):
        return adamw(learning_rate, clip_global_norm=1.0, master_bits=24, moment_bits=8)

    tx, params = WRAPPERS[name](make), draw(dict.fromkeys(SMALL, ((40,), BF16)), 0)
    state = jax.eval_shape(tx.init, params)
    updates, after = jax.eval_shape(tx.update, params, state, params)
    assert jax.tree.structure(after) == jax.tree.structure(state) and updates["w"].dtype == BF16


@pytest.mark.parametrize("backend", [None, "jnp"])
def test_a_leaf_with_no_gradient_is_left_alone(backend):
    kinds = {"a": ((40,), BF16), "b": ((40,), BF16), "c": ((40,), BF16)}
    options = {"weight_decay": 0.5, "clip_global_norm": 1.0, "master_bits": 24}
    host, grads = draw(kinds, 0), draw(kinds, 1) | {"a": None}
    tx, params = adamw(0.1, backend=backend, **options), on_device(host)
    new, state = jax.jit(tx.step)(params, grads, tx.init(params))
    opt = fs.AdamW(host, 0.1, **options)
    opt.step(grads)
    assert_same_trees(new["a"], params["a"])
    assert not state.m["a"].any() and jax.tree.structure(state) == jax.tree.structure(tx.init(params))
    # The others keep their places, and so their random bits. jnp's last bit may tip a rounding.
    differing = np.concatenate([tx.master_weights(new, state)[x] != opt.master_weights()[x] for x in "bc"])
    assert differing.sum() <= (0 if backend is None else 4)


def test_a_frozen_subtree_may_hold_anything_and_gets_no_update():
    trained = {"w": jnp.ones(2), "frozen": None}
    params = trained | {"frozen": {"table": jnp.arange(3), "activation": jnp.tanh}}
    tx = adamw(0.125, weight_decay=0.0)
    new, state = tx.step(params, trained, tx.init(trained))
    assert new["frozen"] == params["frozen"] and state.m["frozen"] is None
    np.testing.assert_allclose(new["w"], 0.875, rtol=4 * U)
    assert tx.update(trained, state, params)[0]["frozen"] is None
    assert tx.master_weights(new, state)["frozen"] == params["frozen"]
    with pytest.raises(ValueError, match=r"state\.m has no array for params\['frozen'\]"):
        tx.step(trained | {"frozen": jnp.ones(1)}, trained | {"frozen": jnp.ones(1)}, state)


@pytest.mark.parametrize("method", ["step", "update"])
def test_a_gradient_that_only_some_micro_batches_have_still_counts(method):
    tx = adamw(0.125, weight_decay=0.5, accumulate_steps=2, clip_global_norm=np.inf)
    params = dict.fromkeys(["first", "last", "never"], jnp.ones(1))
    state = tx.init(params)._replace(sums=params)  # left over from the step before
    for grads in {"first": jnp.array([6.0])}, {"last": jnp.array([8.0])}:
        grads = dict.fromkeys(params) | grads
        if method == "step":
            params, state = jax.jit(tx.step)(params, grads, state)
        else:
            updates, state = jax.jit(tx.update)(grads, state, params)
            params = optax.apply_updates(params, updates)
    assert state.grad_norm == 5 and params["never"] == 1
    np.testing.assert_allclose([params["first"], params["last"]], 0.8125, rtol=4 * U)
