"""A scalar that is out of range raises, or is used as optax uses it. It never skips a step unasked."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fusestep.jax import adamw
from xla.jax_support import handlers_in

pytestmark = pytest.mark.usefixtures("quick_compiler")

GOOD = {"learning_rate": 0.125, "b1": 0.5, "b2": 0.75, "eps": 0.25, "weight_decay": 0.5}
GOOD |= {"clip_value": 3.5, "clip_global_norm": 2.0, "multiplier": 1.0}
WEIGHTS, GRADS = np.float32([1, -2]), np.float32([3, -4])
WRONG = [
    ("learning_rate", -0.125, "the learning rate must be finite and not negative, but is -0.125"),
    ("learning_rate", np.nan, "the learning rate"),
    ("weight_decay", -0.5, "weight_decay"),
    ("b1", 1.0, "beta1"),
    ("b1", -0.5, "beta1"),
    ("b2", 1.0, "beta2"),
    ("b2", 1.5, "beta2"),
    ("eps", -0.125, "eps"),
    ("eps", 1e-20, "eps must be finite and at least 1e-15"),
    ("clip_value", -1.0, "clip_value"),
    ("clip_value", np.nan, "clip_value"),
    ("clip_global_norm", -1.0, "clip_global_norm"),
    ("clip_global_norm", np.nan, "clip_global_norm"),
    ("multiplier", np.nan, "grad_multiplier"),
]


def raises(words):
    # JAX's cached dispatch turns the same error into a ValueError.
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=words)


def one_step(tx, method, params=WEIGHTS, state=None, **keywords):
    state = tx.init(params) if state is None else state
    if method == "step":
        return tx.step(params, GRADS, state, **keywords)
    updates, state = tx.update(GRADS, state, params, **keywords)
    return optax.apply_updates(params, updates), state


@functools.partial(jax.jit, static_argnums=(0, 1))
def traced_step(method, backend, multiplier, **settings):
    return one_step(adamw(backend=backend, **settings), method, grad_multiplier=multiplier)


@jax.jit
def optax_step(multiplier, clip_value, clip_global_norm, **settings):
    clips = optax.scale(multiplier), optax.clip(clip_value), optax.clip_by_global_norm(clip_global_norm)
    return one_step(optax.chain(*clips, optax.adamw(**settings)), "update")[0]


@pytest.mark.parametrize("method", ["step", "update"])
def test_on_the_cpu_a_traced_scalar_out_of_range_raises_and_is_named(method):
    assert traced_step(method, None, **GOOD)[1].count == 1
    for name, value, words in WRONG:
        with raises(words):
            jax.block_until_ready(traced_step(method, None, **GOOD | {name: value}))


@pytest.mark.parametrize("method", ["step", "update"])
def test_in_jnp_a_traced_scalar_out_of_range_is_used_as_optax_uses_it(method):
    for name, value, _ in WRONG:
        params, state = traced_step(method, "jnp", **GOOD | {name: value})
        assert state.count == 1 and not state.skipped, name
        # Each side rounds a few times, at the size of the weights.
        np.testing.assert_allclose(params, optax_step(**GOOD | {name: value}), rtol=2.0**-21, err_msg=name)


@pytest.mark.parametrize(("method", "backend"), [("step", None), ("step", "jnp"), ("update", None)])
def test_a_schedule_that_ends_a_rounding_error_below_zero_trains_on(method, backend):
    falling = optax.linear_schedule(1e-3, 0.0, 500)
    assert jax.jit(falling)(500) < 0
    schedule = optax.join_schedules([falling, optax.constant_schedule(1e-3)], [600])
    tx = adamw(schedule, weight_decay=schedule, backend=backend)

    def body(carried, _):
        params, state = one_step(tx, method, *carried)
        return (params, state), params

    (_, state), path = jax.lax.scan(body, (WEIGHTS, tx.init(WEIGHTS)), length=700)
    assert state.count == 700
    assert (path[500] == path[599]).all() and (path[599] != path[699]).all()


@pytest.mark.parametrize(
    "below", [-5e-11, jnp.float32(-5e-11), lambda _: -5e-11], ids=["float", "array", "schedule"]
)
def test_a_known_rounding_error_below_zero_is_zero(below):
    params, state = one_step(adamw(below, weight_decay=below), "step")
    assert state.count == 1 and (params == WEIGHTS).all()


@pytest.mark.parametrize("method", ["step", "update"])
@pytest.mark.parametrize("rate", [0.0, -5e-11])
def test_the_derivative_by_a_rate_of_zero_is_right(method, rate):
    def weights(rate, skips=False):
        tx = adamw(rate, weight_decay=0.5, backend="jnp", skip_nonfinite=True)
        return one_step(tx, method, grad_multiplier=jnp.where(skips, jnp.inf, 1.0))[0]

    derivative = jax.jit(jax.jacrev(weights))
    np.testing.assert_allclose(derivative(rate, False), -np.sign(GRADS) - 0.5 * WEIGHTS, rtol=2.0**-20)
    assert (derivative(rate, True) == 0).all()


@pytest.mark.parametrize("accumulate_steps", [1, 2])
def test_a_multiplier_that_is_not_finite_skips_only_under_skip_nonfinite(accumulate_steps):
    @functools.partial(jax.jit, static_argnums=1)
    def step(multiplier, skips):
        tx = adamw(0.1, accumulate_steps=accumulate_steps, clip_global_norm=1.0, skip_nonfinite=skips)
        return one_step(tx, "step", grad_multiplier=multiplier)

    params, state = step(np.inf, True)
    assert (params == WEIGHTS).all() and (state.skipped, state.count, state.micro_batches) == (True, 0, 0)
    with raises("grad_multiplier must be finite, but is inf"):
        jax.block_until_ready(step(np.inf, False))


def test_a_traced_count_of_micro_batches_that_the_state_cannot_serve_raises():
    step = jax.jit(lambda count, state: one_step(adamw(0.1, accumulate_steps=count), "update", state=state))
    for made_for, count, words in (1, 2, "made for 1"), (2, 0, "accumulate_steps must be at least 1"):
        state = adamw(0.1, accumulate_steps=made_for).init(WEIGHTS)
        assert step(1, state)[1].count == 1
        with raises(words):
            jax.block_until_ready(step(count, state))


def test_one_member_of_a_vmap_that_is_out_of_range_raises():
    step = jax.jit(jax.vmap(lambda rate: one_step(adamw(rate), "step")[1].count))
    assert step(jnp.array([0.1, 0.2])).tolist() == [1, 1]
    with raises("but is -0.25"):
        jax.block_until_ready(step(jnp.array([0.1, -0.25])))


@pytest.mark.parametrize("method", ["step", "update"])
def test_a_negative_count_raises_or_starts_again(method):
    def step(backend, count):
        tx = adamw(0.1, backend=backend)
        return one_step(tx, method, state=tx.init(WEIGHTS)._replace(count=count))

    with pytest.raises(ValueError, match=r"state\.count must not be negative"):
        step("jnp", np.int32(-1))
    traced = jax.jit(step, static_argnums=0)
    with raises("count|steps"):
        jax.block_until_ready(traced(None, -1))
    for count in -1, -7:
        assert (traced("jnp", count)[0] == traced("jnp", 0)[0]).all()


@pytest.mark.parametrize("backend", [None, "jnp"])
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weight_decay": 1e39}, "weight_decay is too large for float32"),
        ({"learning_rate": 1e39}, "learning_rate is too large for float32"),
        ({"eps": 1e39}, "eps is too large for float32"),
        ({"eps": 1e-20}, "too small for float32"),
        ({"eps": 0, "moment_bits": 8}, "too small for 8-bit"),
    ],
)
def test_every_back_end_refuses_what_float32_cannot_carry(backend, x64, options, words):
    with jax.enable_x64(x64), pytest.raises(ValueError, match=words):
        jax.eval_shape(lambda: one_step(adamw(**{"learning_rate": 0.1} | options, backend=backend), "step"))


def test_an_exported_program_and_the_jnp_back_end_hold_no_check():
    step = jax.jit(
        lambda rate, backend=None: one_step(adamw(rate, backend=backend), "update")[0], static_argnums=1
    )
    assert "require" in handlers_in(step.lower(0.1).compile().as_text())
    assert handlers_in(step.lower(0.1, "jnp").compile().as_text()) == []
    assert (jax.export.export(step)(0.1).call(0.1) == step(0.1)).all()


@pytest.mark.parametrize("method", ["step", "update"])
def test_traced_scalars_lower_for_tpus_with_no_handler_and_no_callback(method):
    def step(params, multiplier, **settings):
        tx = adamw(**settings)
        arguments = (
            (params, params, tx.init(params)) if method == "step" else (params, tx.init(params), params)
        )
        return getattr(tx, method)(*arguments, grad_multiplier=multiplier)

    lowered = jax.jit(step).trace(jnp.ones((8, 128)), **GOOD).lower(lowering_platforms=("tpu",)).as_text()
    assert set(re.findall(r"custom_call @(\w+)", lowered)) == {"tpu_custom_call"}
