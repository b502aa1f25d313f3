"""Copies never diverge, integers never wrap, and what the host refuses gives no NaN on replicas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from replica_helpers import each, mirrored, refused, traced, variable

import fusestep as fs
from fusestep.distribute import ReduceOp, get_replica_context, get_strategy, value_and_grad
from fusestep.distribute._lowering import Safety

pytestmark = pytest.mark.usefixtures("quick_compiler")


@pytest.fixture
def strategy():
    return mirrored()


def replica_id():
    return get_replica_context().replica_id_in_sync_group


def step(v, grad=1.0, rate=0.5, **options):
    fs.AdamWeightDecay(rate).apply_gradients([(jnp.full(2, grad), v)], **options)


# Each is given a mirrored variable, and a number that differs between the replicas.
DIVERGING = {
    "an argument": lambda v, x: v.assign_add(jnp.full(2, x)),
    "the sign of zero": lambda v, x: v.assign(jnp.full(2, jnp.where(x > 1, 0.0, -0.0))),
    "an index": lambda v, _: v.scatter_update(fs.IndexedSlices([5.0], replica_id()[None])),
    "a branch": lambda v, x: jax.lax.cond(x > 1, lambda: v.load(np.ones(2)), lambda: None),
    "a loop's length": lambda v, x: jax.lax.fori_loop(0, replica_id(), lambda *_: v.load(v + 1), None),
    "a loop's carry": lambda v, x: jax.lax.scan(lambda y, _: (y + x, v.load(y)), jnp.zeros(2), length=2),
    "unsummed gradients": lambda v, x: step(v, x - 1, experimental_aggregate_gradients=False),
    "a multiplier": lambda v, x: step(v, grad_multiplier=x - 1),
    "a rate": lambda v, x: step(v, rate=lambda _: x),
}


@pytest.mark.parametrize("cause", DIVERGING)
def test_a_run_that_would_set_mirrored_copies_apart_changes_nothing(strategy, cause):
    v = variable(strategy, [2.0, 3.0], name="w")
    with refused(ValueError, "'w'", "aggregation", strategy=strategy, unchanged=[v]):
        strategy.run(DIVERGING[cause], (v, strategy.per_replica([1.0, 2.0])))


def test_equal_writes_pass_nan_included_and_a_usual_step_is_not_compared(strategy):
    v, shares = variable(strategy, [2.0, 3.0]), strategy.per_replica([[np.nan, 1.0]] * 2)
    strategy.run(v.assign, (shares,))
    assert np.array_equal(each(strategy, v), each(strategy, shares), equal_nan=True)
    assert traced(strategy, step, v, strategy.per_replica([1.0, 2.0])).safety is Safety.NOT_NEEDED


def test_gradients_that_the_caller_reduced_are_applied_as_they_are(strategy):
    v, optimizer = variable(strategy, 1.0), fs.AdamWeightDecay(beta_1=0)

    def apply(grad):
        pairs = fs.all_reduce_sum_gradients([(grad, v)])
        optimizer.apply_gradients(pairs, experimental_aggregate_gradients=False, grad_multiplier=0.5)

    strategy.run(apply, (strategy.per_replica([1.0, 2.0]),))
    assert optimizer.get_slot(v, "m") == 1.5


def test_no_integer_sum_wraps_around(strategy):
    halves = strategy.per_replica([2**30, 2**30])
    summed = variable(strategy, 0, aggregation="sum")
    on_read = variable(strategy, 0, synchronization="on_read", aggregation="sum")
    full = variable(strategy, 2**31 - 1)
    strategy.run(on_read.assign, (halves,))
    for call in (
        lambda: strategy.reduce("sum", halves),
        lambda: strategy.reduce("sum", strategy.per_replica([[2**30] * 2, [0, 0]]), axis=0),
        lambda: strategy.run(lambda x: get_replica_context().all_reduce("sum", x), (halves,)),
        lambda: strategy.run(summed.assign, (halves,)),
        lambda: strategy.run(on_read.assign_add, (halves,)),
        lambda: full.assign_add(1),
        on_read.numpy,
    ):
        with refused(ValueError, "int32", "int64", strategy=strategy, unchanged=[summed, on_read, full]):
            call()
    assert strategy.reduce("sum", strategy.per_replica([2**30, 2**30 - 1])) == 2**31 - 1


def test_reduce_takes_axes_and_the_names_of_tensorflow(strategy):
    shares = strategy.per_replica([[[1, 2], [3, 4]], [[5, 6], [7, 8]]])
    assert strategy.reduce(ReduceOp.SUM, shares, axis=0).tolist() == [16, 20]
    assert strategy.reduce(ReduceOp.MEAN, shares, axis=(0, -1)) == 4.5
    with pytest.raises(ValueError, match="axis"):
        strategy.reduce("SUM", shares, axis=2)
    with strategy.scope():
        assert get_strategy() is strategy
    assert strategy.run(get_strategy) is strategy and get_strategy() is None


def test_a_loss_may_return_more(strategy):
    v = variable(strategy, 3.0)
    results = strategy.run(lambda: value_and_grad(lambda: (v * v, {"w": v}), [v], has_aux=True))
    assert strategy.local_results(results)[0] == ((9, {"w": 3}), [6])


@pytest.mark.parametrize("size", [1, 1 << 16], ids=["keeping old values", "checking first"])
def test_a_schedule_trains_on_just_below_zero_and_raises_further_out(strategy, size):
    v, rate = variable(strategy, np.ones(size, np.float32)), variable(strategy, -4.7e-11)
    optimizer = fs.AdamWeightDecay(lambda _: rate)
    apply = strategy.function(lambda: optimizer.apply_gradients([(jnp.ones(size), v)]))
    apply()
    for wrong in -1e-3, np.nan, np.inf:
        rate.assign(wrong)
        with refused(ValueError, "learning_rate", strategy=strategy, unchanged=[v, optimizer.iterations]):
            apply()
    assert optimizer.iterations == 1 and (v == 1).all()


@pytest.mark.parametrize("name", ["learning_rate", "weight_decay_rate", "epsilon"])
def test_a_number_beyond_float32_is_refused_as_on_the_host(strategy, name):
    v, optimizer = variable(strategy, 1.0), fs.AdamWeightDecay(**{name: 1e39})
    with refused(ValueError, "too large", strategy=strategy, unchanged=[v]):
        strategy.run(lambda: optimizer.apply_gradients([(1.0, v)]))
    with pytest.raises(ValueError):
        fs.AdamWeightDecay(**{name: 1e39}).apply_gradients([(1.0, fs.Variable(1.0))])


def test_a_negative_count_is_refused_as_on_the_host(strategy):
    with strategy.scope():
        v, count = fs.Variable(1.0), fs.AdamWeightDecay().iterations
    outside = fs.AdamWeightDecay()
    outside.iterations.assign(-1)
    for call in (
        lambda: count.assign(-1),
        lambda: strategy.run(count.assign_sub, (1,)),
        lambda: strategy.run(lambda: outside.apply_gradients([(1.0, v)])),
    ):
        with refused(ValueError, "negative", strategy=strategy, unchanged=[v, count]):
            call()


def test_a_rounded_read_is_not_assigned_to_its_storage_in_a_run(strategy):
    w = fs.create_autocast_variable(v := variable(strategy, [1.003]))
    with fs.enable_auto_cast_variables("bfloat16"):
        with refused(ValueError, "round", strategy=strategy, unchanged=[v]):
            strategy.run(lambda: w.assign(jnp.clip(w.value(), jnp.float32(-5), jnp.float32(5))))
        strategy.run(lambda: w.assign_sub(w.value() * jnp.float32(0.5)))
    assert v == np.float32(1.003) - np.float32(0.5)
