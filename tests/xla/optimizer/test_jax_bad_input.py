"""What fusestep.jax.adamw refuses, before anything is compiled."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fusestep.jax import adamw
from fusestep.testing._floats import BF16, F16, F32, F64

TX = adamw(0.1)


def tree(w=((2, 3), F32), b=((3,), BF16), **others):
    return {"layer": {"w": np.ones(*w), "b": np.ones(*b), **others}}


def raises(error, words):
    return pytest.raises(error, match=re.escape(words))


@pytest.mark.parametrize(
    ("grads", "error", "words"),
    [
        (tree(w=((3, 2), F32)), ValueError, "grads['layer']['w'] has shape (3, 2), but params['layer']['w']"),
        (tree(b=((), F32)), ValueError, "grads['layer']['b'] has shape ()"),
        (tree(w=((2, 3), np.int32)), TypeError, "grads['layer']['w'] must be float32 or"),
        (tree(w=((2, 3), np.complex64)), TypeError, "not complex64"),
        (tree(extra=np.ones(1)), ValueError, "grads['layer']['extra'] has no parameter"),
        ({"layer": {"b": np.ones(3)}}, ValueError, "grads has no array for params['layer']['w']"),
        (tree()["layer"], ValueError, "grads has no array for params['layer']['b']"),
        (tree(extra=None), ValueError, "grads is not structured like params"),
    ],
)
def test_gradients_that_do_not_fit_are_named(grads, error, words):
    with raises(error, words):
        jax.eval_shape(TX.step, tree(), grads, TX.init(tree()))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda _: TX.init(tree(w=((2, 4), F32))), ValueError, "state.m['layer']['w'] has shape (2, 4)"),
        (
            lambda _: TX.init(tree(b=((3,), F32))),
            ValueError,
            "state.master has no array for params['layer']['b']",
        ),
        (lambda _: TX.init(tree(b=((3,), F16))), TypeError, "state.master['layer']['b'] must be int16"),
        (
            lambda _: TX.init(tree(w=((2, 3), BF16))),
            ValueError,
            "state.master['layer']['w'] has no parameter",
        ),
        (
            lambda state: state._replace(v=tree()),
            TypeError,
            "state.v['layer']['b'] must be float32, not bfloat16",
        ),
        (lambda state: state._replace(count=0.0), TypeError, "state.count must be an int32 scalar"),
        (lambda _: optax.adamw(0.1).init(tree()), TypeError, "state must come from this optimizer's init"),
    ],
)
def test_state_that_does_not_fit_is_named(change, error, words):
    with raises(error, words):
        jax.eval_shape(TX.step, tree(), tree(), change(TX.init(tree())))


@pytest.mark.parametrize(
    "leaf", [np.ones(2, np.int32), "weights", 3, np.ma.ones(2), np.ones(2, jnp.float8_e5m2)]
)
def test_a_parameter_that_is_no_float_array_is_named(leaf):
    with raises(TypeError, "params['layer']['odd'] must be"):
        TX.init(tree(odd=leaf))


def test_float64_gradients_are_not_narrowed():
    with jax.enable_x64(True), raises(TypeError, "not float64"):
        TX.step(tree(), tree(w=((2, 3), F64)), TX.init(tree()))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"learning_rate": -1.0}, ValueError, "learning_rate must be finite and not negative"),
        ({"learning_rate": lambda _: np.nan}, ValueError, "learning_rate(count) must be finite"),
        ({"learning_rate": np.ones(2)}, TypeError, "learning_rate must be a number"),
        ({"learning_rate": lambda count: count[None]}, TypeError, "learning_rate(count) must be a scalar"),
        ({"b1": 1.0}, ValueError, "b1 must be at least 0 and below 1"),
        ({"b2": np.float16(0.99)}, TypeError, "b2 is float16"),
        ({"eps": np.nan}, ValueError, "eps must be finite"),
        ({"weight_decay": -0.1}, ValueError, "weight_decay must be finite and not negative"),
        ({"clip_global_norm": 0}, ValueError, "use None"),
        ({"clip_global_norm": 1.0, "clip_tensor_norm": 1.0}, ValueError, "exclude each other"),
        ({"accumulate_steps": 0}, ValueError, "accumulate_steps must be from 1"),
        ({"accumulate_steps": 2.0}, TypeError, "accumulate_steps must be an integer"),
        ({"accumulate_steps": 2}, ValueError, "the state was made for 1"),
        ({"skip_nonfinite": "yes"}, TypeError, "skip_nonfinite must be True or False"),
        ({"backend": "c"}, ValueError, 'backend must be None, "custom_call" or "jnp"'),
        ({"moment_bits": 5}, ValueError, "moment_bits"),
        ({"seed": -1}, ValueError, "seed must be from 0"),
        ({"mask": {"other": True}}, ValueError, "mask is not structured like params"),
        ({"mask": {"layer": {"w": 0.1, "b": True}}}, TypeError, "mask['layer']['w'] must be True or False"),
    ],
)
def test_bad_options_are_named(options, error, words):
    with raises(error, words):
        jax.eval_shape(adamw(**{"learning_rate": 0.1} | options).step, tree(), tree(), TX.init(tree()))


def test_known_values_are_checked_even_in_arrays():
    with raises(ValueError, "b1 must be at least 0"):
        adamw(0.1, jnp.float32(-1))
    with raises(ValueError, "grad_multiplier must be finite"):
        TX.step(tree(), tree(), TX.init(tree()), grad_multiplier=np.inf)
    with raises(ValueError, "grad_multiplier is too large for float32"):
        TX.step(tree(), tree(), TX.init(tree()), grad_multiplier=1e300)


def test_hyperparameters_injected_as_bfloat16_are_refused():
    params = {"w": jnp.ones(2, BF16)}
    with raises(TypeError, "hyperparam_dtype=jnp.float32"):
        optax.inject_hyperparams(adamw)(learning_rate=0.1).init(params)


def test_bits_that_do_not_suit_a_parameter_name_it():
    with raises(ValueError, "master_bits=24 is not supported for params['layer']['b'], which is float16"):
        adamw(0.1, master_bits=24).init(tree(b=((3,), F16)))
    with raises(TypeError, "state.m['layer']['b'] must be int8, not float32"):
        adamw(0.1, moment_bits=8).step(tree(), tree(), TX.init(tree()))


def test_update_needs_the_parameters():
    with raises(ValueError, "needs the parameters"):
        TX.update(tree(), TX.init(tree()))


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_random_key_as_the_seed_is_named_with_its_cure(make_key):
    for call in (lambda key: adamw(0.1, seed=key), jax.jit(lambda key: adamw(0.1, seed=key).init(tree()))):
        with raises(TypeError, "seed must be an integer, not a JAX random key"):
            call(make_key(0))
    adamw(0.1, seed=jax.random.bits(make_key(0)))


def test_too_many_axes_are_named_as_the_cause():
    tx, params = adamw(0.1), jnp.ones([1] * 65)
    with pytest.raises(ValueError, match="at most 64 axes"):
        tx.step(params, params, tx.init(params))
