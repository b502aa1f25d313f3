"""Schedules work under jit, and what lives on the host says that it does not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusestep as fs
from support import recorded
from support.snapshots import refused


@recorded.cases("schedules", lambda case: not case["quirk"])
def test_a_schedule_takes_a_traced_step(case):
    rate_at = jax.jit(recorded.make_schedule(case["schedule"]))
    rates = np.array([rate_at(step) for step in case["steps"]])
    recorded.assert_close(rates, recorded.decode(case["lr"]), recorded.RATES)


def test_an_operator_takes_a_traced_operand_on_either_side():
    w = fs.create_autocast_variable(fs.Variable([[1.0001, 2.0]]))
    with fs.enable_auto_cast_variables("bfloat16"):
        product, difference = jax.jit(lambda x: (w @ x, x - w))(jnp.ones(2))
    assert product.dtype == difference.dtype == jnp.bfloat16
    assert (product.tolist(), difference.tolist()) == ([3], [[0, -1]])


@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: fs.Variable(x),
        lambda w, x: w.assign(x),
        lambda w, x: w.sparse_read(x.astype(int)),
        lambda w, x: w.scatter_add(fs.IndexedSlices(1, x.astype(int))),
        lambda w, x: fs.AdamWeightDecay().apply_gradients([(x, w)]),
        lambda w, x: fs.GradientAccumulator()([x]),
        lambda w, x: fs.GradientAccumulator()([fs.IndexedSlices(x, [0, 1], [2])]),
        lambda w, x: fs.make_gradient_clipnorm_fn(1)([(x, w)]),
    ],
)
def test_the_host_refuses_a_traced_value(use):
    w = fs.Variable([1.0, 2.0])
    with refused(TypeError, "traced by JAX", unchanged=w):
        jax.make_jaxpr(lambda x: use(w, x))(np.ones(2, np.float32))


def test_a_jitted_function_follows_a_variable_that_it_closes_over(caplog, tmp_path):
    w, optimizer = fs.Variable(1.0, name="w"), fs.AdamWeightDecay(0.5, weight_decay_rate=1)
    doubled = jax.jit(lambda: 2 * w)
    optimizer.save(tmp_path / "state", [w])
    assert doubled() == 2
    for write, expected in [
        (lambda: w.assign(4.0), 8),
        (lambda: optimizer.apply_gradients([(0.0, w)]), 4),
        (lambda: optimizer.load(tmp_path / "state", [w]), 2),
    ]:
        write()
        assert doubled() == expected
    assert "closes over ['w']" in caplog.text


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.assign_add(1.0),
        lambda w: fs.AdamWeightDecay().apply_gradients([(1.0, w)]),
        lambda w: fs.GradientAccumulator()([np.ones(1)]),
    ],
)
def test_a_write_that_jit_would_make_only_once_is_refused(write):
    w = fs.Variable(1.0)
    with refused(RuntimeError, "strategy.function", unchanged=w):
        jax.make_jaxpr(lambda: write(w))()


def test_a_use_of_host_state_that_jit_would_make_only_once_is_refused(tmp_path):
    accumulator, optimizer = fs.GradientAccumulator(), fs.AdamWeightDecay()
    accumulator([np.ones(1)])
    optimizer.save(tmp_path / "state", [])
    for use in (
        lambda: accumulator.gradients,
        lambda: accumulator.step,
        accumulator.reset,
        lambda: optimizer.load(tmp_path / "state", []),
    ):
        with pytest.raises(RuntimeError, match="only while JAX traces"):
            jax.make_jaxpr(use)()
    assert accumulator.step == 1


def test_jax_does_not_carry_a_rounded_read_into_the_storage():
    w = fs.create_autocast_variable(fs.Variable([1.003]))
    with fs.enable_auto_cast_variables("bfloat16"):
        with refused(ValueError, "round", "outside the scope", unchanged=w):
            w.assign(w.value() - jnp.zeros(1))
        w.assign_sub(jnp.zeros(1))
    w.assign(w.value() - jnp.zeros(1))
    assert w.numpy() == np.float32(1.003)


@pytest.mark.parametrize("scopes", [("bfloat16", None, "float16"), (None, "bfloat16", None)])
def test_a_jitted_function_follows_the_autocast_scope_of_each_call(scopes):
    weight = fs.create_autocast_variable(fs.Variable(np.float32(1.001)))
    read = jax.jit(lambda: weight.value())
    for dtype in scopes:
        with fs.enable_auto_cast_variables(dtype):
            assert read().dtype == (dtype or "float32") and read() == weight.value()
    assert read() == np.float32(1.001)
