"""`run`: its arguments and results, JAX's transformations inside it, and its failures."""

import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from replica_helpers import compilations, each, first, mirrored, refused, variable

import fusestep as fs
from fusestep.distribute import MirroredStrategy, examples, get_replica_context, value_and_grad

pytestmark = pytest.mark.usefixtures("quick_compiler")


@pytest.fixture
def strategy():
    return MirroredStrategy(jax.devices()[:2])


def test_arguments_results_and_the_context(strategy):
    def step(batch, shared, key, mode):
        context = get_replica_context()
        return {
            "id": context.replica_id_in_sync_group,
            "sum": context.all_reduce("sum", batch["x"]) * shared,
            "rest": (batch["y"], context.num_replicas_in_sync, mode, None),
            "noise": jax.random.bits(key),
        }

    keys = list(jax.random.split(jax.random.key(0)))
    batch = strategy.per_replica([{"x": [1.0, 2.0], "y": True}, {"x": [3.0, 4.0], "y": False}])
    results = strategy.run(step, (batch, jnp.float32(2), strategy.per_replica(keys), "train"))
    for replica, share in enumerate(strategy.local_results(results)):
        assert (share["id"], share["sum"].tolist()) == (replica, [8, 12])
        assert share["rest"] == (not replica, 2, "train", None)
        assert share["noise"] == jax.random.bits(keys[replica])
    assert strategy.reduce("mean", results["id"]) == 0.5
    assert strategy.reduce("sum", [batch["x"], 1.5])[1] == 3
    assert get_replica_context() is None


def test_bad_calls(strategy):
    other, v = mirrored(4), variable(strategy, 1.0)
    for error, fragment, call in [
        (ValueError, "3 values for 2", lambda: strategy.per_replica([1, 2, 3])),
        (ValueError, "same shape", lambda: strategy.per_replica([[1], [1, 2]])),
        (ValueError, "same dtype", lambda: strategy.per_replica([np.float16(1), np.float32(1)])),
        (ValueError, "same structure", lambda: strategy.per_replica([(1, None), (1, 2)])),
        (ValueError, "other devices", lambda: strategy.run(abs, (other.per_replica(range(4)),))),
        (ValueError, "another strategy", lambda: other.run(v.value)),
        (ValueError, "another strategy", lambda: other.local_results(v)),
        (ValueError, "sum", lambda: strategy.reduce("max", v)),
        (ValueError, "distinct", lambda: MirroredStrategy(jax.devices()[:1] * 2)),
        (ValueError, "backend", lambda: variable(strategy, 1.0, backend="reference")),
        (TypeError, "jax.devices", lambda: MirroredStrategy(["cpu:0"])),
        (TypeError, "masked", lambda: strategy.run(abs, (np.ma.array([1.0], mask=True),))),
        (TypeError, "args=", lambda: strategy.run(abs, np.ones(2))),
        (TypeError, "per-replica", lambda: v.assign(strategy.per_replica([1.0, 2.0]))),
        (RuntimeError, "inside run", lambda: strategy.run(lambda: strategy.run(v.value))),
        (RuntimeError, "jax.jit", jax.jit(lambda: strategy.run(v.value))),
        (RuntimeError, "jax.jit", jax.jit(lambda: value_and_grad(v.value, v))),
        (RuntimeError, "from NumPy", lambda: strategy.run(fs.Variable, (1.0,))),
        (RuntimeError, "clips", lambda: strategy.run(fs.make_gradient_clipnorm_fn(1.0), ([(1.0, v)],))),
        (RuntimeError, "all_reduce", lambda: strategy.run(lambda: strategy.reduce("sum", v))),
        (
            ValueError,
            "differentiates",
            lambda: strategy.run(lambda: value_and_grad(lambda: v.assign(2.0), v)),
        ),
    ]:
        with refused(error, fragment, strategy=strategy, unchanged=[v]):
            call()


@pytest.mark.parametrize("kind", [fs.AdamWeightDecay, examples.SGD])
def test_a_learning_rate_that_only_the_trace_would_set_is_refused(strategy, kind):
    optimizer = kind(0.5)
    with pytest.raises(RuntimeError, match="set it before"):
        strategy.run(lambda: setattr(optimizer, "learning_rate", 0.1))
    assert optimizer.learning_rate == 0.5
    assert first(strategy, lambda: kind(0.25).learning_rate) == 0.25


@pytest.mark.parametrize(
    ("stored", "given", "good", "bad"),
    [
        (np.int8, np.int32, [-128, 127], [0, 128]),
        (np.uint32, np.int32, [0, 2**31 - 1], [0, -1]),
        (np.int32, np.uint32, [0, 2**31 - 1], [2**31, 0]),
    ],
)
def test_a_traced_integer_that_a_variable_cannot_hold_is_refused(strategy, stored, given, good, bad):
    v = variable(strategy, stored(1), synchronization="on_read")
    with refused(ValueError, "out of range", strategy=strategy, unchanged=[v]):
        strategy.run(v.assign, (strategy.per_replica(given(bad)),))
    strategy.run(v.assign, (strategy.per_replica(given(good)),))
    assert each(strategy, v).tolist() == good


def test_integers_do_not_wrap_on_their_way_in_or_out(strategy):
    large = np.array([2**40])
    for call in (
        lambda: strategy.run(abs, (2**31,)),
        lambda: strategy.run(lambda: large),
        lambda: strategy.run(lambda: get_replica_context().all_reduce("sum", large)),
    ):
        with pytest.raises(ValueError, match="out of range for int32"):
            call()
    assert strategy.reduce("mean", strategy.per_replica(np.uint8([200, 201]))) == 200.5


def test_snapshots_survive_donation(strategy):
    source = np.zeros(4096, np.float32)
    v, same = variable(strategy, source), variable(strategy, source)

    def step():
        before = v.value()
        return before, v.assign_add(jnp.ones(4096)), same.value()

    v.assign(source)
    strategy.run(step)
    addresses = [shard.data.unsafe_buffer_pointer() for shard in v._array.addressable_shards]
    snapshots = v.value(), v[:], v.numpy(), strategy.local_results(v), strategy.reduce("mean", v)
    before, after, untouched = strategy.run(step)
    assert [shard.data.unsafe_buffer_pointer() for shard in v._array.addressable_shards] == addresses
    strategy.run(step)
    same.assign_add(np.ones(4096))
    assert [np.unique(np.asarray(x)).tolist() for x in snapshots] == [[1]] * 5
    assert [np.unique(each(strategy, x)).tolist() for x in (before, after, untouched, v)] == [
        [1],
        [2],
        [0],
        [3],
    ]
    assert not source.any()


def test_variables_inside_jax_loops_conditionals_and_jit(strategy):
    v, total = variable(strategy, 1.0), variable(strategy, 0.0, aggregation="sum")
    odd = variable(strategy, 0, synchronization="on_read")
    doubled = jax.jit(lambda: 2 * v.value())

    def step(x):
        before = doubled()
        jax.lax.fori_loop(0, 3, lambda i, _: total.assign_add(x * v, read_value=False), None)
        jax.lax.cond(x > 1, lambda: odd.assign(7, read_value=False), lambda: None)
        v.assign(5.0)
        return before, doubled(), *value_and_grad(lambda: jax.checkpoint(doubled)() * x, v)

    results = strategy.run(step, (strategy.per_replica([1.0, 2.0]),))
    assert [each(strategy, x).tolist() for x in results] == [[2, 2], [10, 10], [10, 20], [2, 4]]
    assert (each(strategy, odd).tolist(), total.numpy()) == ([0, 7], 9)
    assert first(strategy, lambda: doubled()) == 10


def test_each_replica_gets_its_own_gradients_while_the_loss_writes(strategy):
    w, unused = variable(strategy, [1.0, 2.0]), variable(strategy, 1.0)
    seen = variable(strategy, 0.0, synchronization="on_read")

    def step(x, shared):
        def loss():
            seen.assign(w[1] * x)
            return w[0] * x + seen.value()

        return value_and_grad(loss, {"w": w, "unused": unused})[1], jax.grad(lambda s: s * x)(shared)

    grads, of_shared = strategy.run(step, (strategy.per_replica([3.0, 5.0]), 1.0))
    assert each(strategy, grads["w"]).tolist() == [[3, 0], [5, 0]]
    assert [each(strategy, x).tolist() for x in (grads["unused"], of_shared, seen)] == [
        [0, 0],
        [3, 5],
        [6, 10],
    ]


def test_gradients_outside_run_compile_once_and_see_through_jitted_helpers():
    w, scale = fs.Variable(3.0), fs.Variable(1.0)
    helper = jax.jit(lambda: scale.value() * w.value() ** 2)
    assert helper() == 9
    for value in 2.0, 5.0:
        scale.assign(value)
        assert value_and_grad(helper, w) == (9 * value, 6 * value)
    assert value_and_grad(helper, scale) == (45, 9)
    for repeated in False, True:
        with compilations() as compiled:
            assert value_and_grad(lambda: jnp.square(w.value()), w) == (9, 6)
        assert bool(compiled) != repeated


def test_checks_of_the_users_own_raise_and_change_nothing(strategy):
    v = variable(strategy, 1.0)

    def step(x):
        checkify.check(v.assign(x) > 0, "not positive")

    with refused(checkify.JaxRuntimeError, "not positive", strategy=strategy, unchanged=[v]):
        strategy.run(step, (strategy.per_replica([2.0, -2.0]),))


def test_an_aggregated_write_that_some_replicas_could_skip_is_refused(strategy):
    v = variable(strategy, 0.0, aggregation="sum")

    def step():
        is_first = get_replica_context().replica_id_in_sync_group == 0
        jax.lax.cond(is_first, lambda: v.assign(1.0, read_value=False), lambda: None)

    with refused(RuntimeError, "every replica must reach it", strategy=strategy, unchanged=[v]):
        strategy.run(step)


def test_an_exception_keeps_its_class_and_undoes_first_uses(strategy):
    v, optimizer, accumulator = variable(strategy, [1.0]), fs.AdamWeightDecay(), fs.GradientAccumulator()

    def step(index):
        accumulator([jnp.ones(1)])
        optimizer.apply_gradients([(jnp.ones(1), v)])
        return {}["missing"] if index is None else v.sparse_read(index)

    for index, error in (None, KeyError), (1, IndexError):
        with refused(error, strategy=strategy, unchanged=[v]):
            strategy.run(step, (index,))
        with pytest.raises(KeyError):
            optimizer.get_slot(v, "m")
        with pytest.raises(ValueError, match="no gradients"):
            _ = accumulator.gradients
        assert type(optimizer.iterations) is type(fs.Variable(0)) is fs.Variable
    strategy.run(step, (0,))
    assert (optimizer.iterations.numpy(), accumulator.step) == (1, 1)


def test_a_callback_that_fails_loses_no_variable():
    strategy = mirrored(1)
    v = variable(strategy, 1.0)

    def step():
        v.assign(jax.pure_callback(lambda x: 1 // 0, jax.ShapeDtypeStruct((), "float32"), v.value()))

    with refused(Exception, "ZeroDivisionError", strategy=strategy, unchanged=[v]):
        strategy.run(step)


@pytest.mark.parametrize(
    ("number", "error"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (signal.SIGUSR1, TimeoutError)],
)
def test_a_signal_just_after_the_launch_loses_no_variable(strategy, number, error, monkeypatch):
    v, launch = variable(strategy, 0.0), jax.stages.Compiled.__call__
    add = strategy.function(v.assign_add)
    add(1.0)

    def handler(*_):
        raise error

    before = signal.signal(number, handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(
                jax.stages.Compiled, "__call__", lambda *x: (launch(*x), signal.raise_signal(number))[0]
            )
            add(1.0)
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)
    assert v.numpy() == 2


def test_threads_lose_no_write(strategy):
    v = variable(strategy, 0, aggregation="sum")
    add = strategy.function(v.assign_add)

    def work(_):
        for at in range(25):
            add(1) if at else strategy.run(v.assign_add, (1,))
            v.assign_add(1)
            assert v.numpy() > 0

    with strategy.scope(), ThreadPoolExecutor(3) as pool:
        assert type(pool.submit(fs.Variable, 0).result()) is fs.Variable
        list(pool.map(work, range(3)))
    assert each(strategy, v).tolist() == [3 * 25 * 3] * 2
