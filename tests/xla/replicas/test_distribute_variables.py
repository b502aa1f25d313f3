"""Distributed variables beyond the recorded cases: TPU rules, laziness, autocast, indices and dtypes."""

import copy
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from replica_helpers import each, mirrored, refused, variable

import fusestep as fs
from fusestep import distribute
from fusestep.testing import assert_same_bits

pytestmark = pytest.mark.usefixtures("quick_compiler")

AGGREGATIONS = ["none", "sum", "mean", "only_first_replica"]
ASSIGNMENTS = ["assign", "assign_add", "assign_sub"]
SCATTERS = [f"scatter_{op}" for op in ("update", "add", "sub", "mul", "div", "min", "max")]
START = np.float32([8, -4, 2])
# A row for each of two replicas.
VALUES, INDICES = np.float32([[1, 2, 4], [-8, 4, 16]]), [[0, 1, 1], [2, 2, 0]]
policies = pytest.mark.parametrize("use_var_policy", [False, True], ids=["classes", "policies"])


def tpu(use_var_policy):
    return distribute.TPUStrategy(jax.devices()[:2], use_var_policy=use_var_policy)


def on_host(op, argument, start=START):
    return getattr(fs.Variable(start), op)(argument).numpy()


def argument_of(op, replica):
    return VALUES[replica] if op in ASSIGNMENTS else fs.IndexedSlices(VALUES[replica], INDICES[replica])


def every_write(strategy, synchronization):
    with strategy.scope(lazy=False):
        return {
            (aggregation, op): fs.Variable(START, synchronization=synchronization, aggregation=aggregation)
            for aggregation, op in itertools.product(AGGREGATIONS, ASSIGNMENTS + SCATTERS)
        }


def attempt(v, op, argument):
    """The error's name, if there is one."""
    try:
        getattr(v, op)(argument)
    except (NotImplementedError, ValueError) as error:
        return type(error).__name__
    return None


@policies
@pytest.mark.parametrize("synchronization", ["on_write", "on_read"])
def test_writes_inside_a_tpu_computation(use_var_policy, synchronization):
    strategy = tpu(use_var_policy)
    variables = every_write(strategy, synchronization)

    def source(aggregation, replica):
        """Without an aggregation, the replicas must write the same to a mirrored variable."""
        return 0 if (synchronization, aggregation) == ("on_write", "none") else replica

    arguments = strategy.per_replica(
        {(aggregation, op): argument_of(op, source(aggregation, r)) for aggregation, op in variables}
        for r in (0, 1)
    )
    errors = strategy.run(
        lambda own: {key: attempt(v, key[1], own[key]) for key, v in variables.items()}, (arguments,)
    )
    aggregated = {"sum": VALUES.sum(0), "mean": VALUES.mean(0), "only_first_replica": VALUES[0]}
    for (aggregation, op), v in variables.items():
        if op in SCATTERS and not (use_var_policy and (synchronization, aggregation) == ("on_write", "none")):
            error, expected = "NotImplementedError", [START, START]
        elif synchronization == "on_read" or aggregation == "none":
            error, expected = None, [on_host(op, argument_of(op, source(aggregation, r))) for r in (0, 1)]
        else:
            error, expected = None, [on_host(op, aggregated[aggregation])] * 2
        assert errors[aggregation, op] == error, (aggregation, op)
        assert_same_bits(each(strategy, v), np.stack(expected), f"{aggregation} {op}")


@policies
def test_mirrored_writes_outside_a_tpu_computation(use_var_policy):
    strategy = tpu(use_var_policy)
    for (aggregation, op), v in every_write(strategy, "on_write").items():
        allowed = use_var_policy or op in ASSIGNMENTS
        assert attempt(v, op, argument_of(op, 0)) == (None if allowed else "NotImplementedError")
        expected = on_host(op, argument_of(op, 0)) if allowed else START
        assert_same_bits(each(strategy, v), np.stack([expected] * 2), f"{aggregation} {op}")


@policies
def test_on_read_variables_outside_a_tpu_computation_follow_the_plain_rules(use_var_policy):
    strategy = tpu(use_var_policy)
    plain = every_write(mirrored(), "on_read")
    for (aggregation, op), v in every_write(strategy, "on_read").items():
        twin = plain[aggregation, op]
        assert attempt(v, op, argument_of(op, 0)) == attempt(twin, op, argument_of(op, 0))
        assert_same_bits(each(strategy, v), each(mirrored(), twin), f"{aggregation} {op}")
        if aggregation != "none":
            assert_same_bits(v.numpy(), twin.numpy())


@policies
def test_a_tpu_computation_gets_no_single_copy_and_ignores_use_locking(use_var_policy):
    strategy = tpu(use_var_policy)
    v = variable(strategy, 1.0)
    for fetch, error in [
        (lambda: strategy.local_results(v), NotImplementedError),
        (lambda: v.device, NotImplementedError),
        (lambda: v.sharding, AttributeError),
    ]:
        with refused(error, strategy=strategy, unchanged=[v]):
            strategy.run(lambda fetch: (v.assign(5.0), fetch()), (fetch,))
    assert v.device == jax.devices()[0]
    assert each(strategy, strategy.run(lambda: v.assign_add(1.0, use_locking=True))).tolist() == [2, 2]


def test_tpu_strategy_says_that_there_is_no_tpu():
    with pytest.raises(RuntimeError, match="found no TPU"):
        distribute.TPUStrategy()


@pytest.mark.parametrize(
    ("kind", "use_var_policy", "synchronization", "name"),
    [
        (distribute.MirroredStrategy, False, "auto", "MirroredVariable"),
        (distribute.MirroredStrategy, False, "on_read", "SyncOnReadVariable"),
        (distribute.MirroredStrategy, True, "on_read", "DistributedVariable"),
        (distribute.TPUStrategy, False, "on_write", "TPUMirroredVariable"),
        (distribute.TPUStrategy, False, "on_read", "TPUSyncOnReadVariable"),
        (distribute.TPUStrategy, True, "auto", "TPUDistributedVariable"),
    ],
)
def test_classes(kind, use_var_policy, synchronization, name):
    strategy = kind(jax.devices()[1:3], use_var_policy=use_var_policy)
    v = variable(strategy, 1.0, synchronization=synchronization)
    with strategy.scope(lazy=True):
        lazy = fs.Variable(1.0, synchronization=synchronization)
    assert type(v) is getattr(distribute, name)
    assert repr(v).startswith(f"<{name} 'Variable' shape=()")
    assert v.trainable == (v.synchronization == "on_write") == (synchronization != "on_read")
    for other in lazy, fs.create_autocast_variable(v):
        assert isinstance(other, type(v))
        assert other._mode == v._mode
    assert isinstance(lazy, distribute.TPULazyDistributedVariable) == (kind is distribute.TPUStrategy)
    assert [share.device for share in strategy.local_results(v)] == jax.devices()[1:3]
    assert type(fs.Variable(1.0)) is fs.Variable


ACCESSES = {
    "value": lambda s, v: v.value(),
    "numpy": lambda s, v: v.numpy(),
    "conversion": lambda s, v: np.asarray(v),
    "operator": lambda s, v: v + 1,
    "gather": lambda s, v: v.sparse_read([0]),
    "assign": lambda s, v: v.assign(START),
    "scatter": lambda s, v: v.scatter_add(fs.IndexedSlices(np.zeros(3, np.float32), INDICES[0])),
    "local_results": lambda s, v: s.local_results(v),
    "run": lambda s, v: s.run(v.value),
}


@pytest.mark.parametrize("access", ACCESSES)
def test_any_access_initializes_all_pending_variables_in_one_batch(access, monkeypatch):
    strategy, batches, evaluations = tpu(True), [], itertools.count(1)
    initialize = strategy._devices.initialize
    monkeypatch.setattr(strategy._devices, "initialize", lambda x: (batches.append(len(x)), initialize(x)))
    for batch in 3, 2:
        with strategy.scope(lazy=True):
            first, *others = [
                fs.Variable(START),
                *(fs.Variable(lambda: next(evaluations)) for _ in range(batch - 1)),
            ]
        assert (first.shape, first.dtype, batches) == ((3,), np.float32, [])
        ACCESSES[access](strategy, first)
        assert batches == [batch]
        assert each(strategy, first).tolist() == [START.tolist()] * 2
        assert each(strategy, others[-1]).tolist() == [2 if batch == 3 else 3] * 2
        assert batches.pop() == batch and not batches


def test_autocast():
    strategy, stored = mirrored(), np.float32([1 + 2**-20, 3])
    v = fs.create_autocast_variable(variable(strategy, stored, aggregation="mean"))

    def step():
        outer = v.value()
        assert outer.dtype == "bfloat16"
        with fs.enable_auto_cast_variables("float16"):
            with pytest.raises(ValueError, match="would round"):
                v.assign(v + 1)
            reads = v.value(), v * 2, v[1:], v.sparse_read(jnp.arange(1))
            _, grad = distribute.value_and_grad(lambda: (v * v).sum(), v)
            v.assign_add(np.float32([2**-20, 0]))
        return outer, reads, grad

    with fs.enable_auto_cast_variables("bfloat16"):
        outer, reads, grad = strategy.local_results(strategy.run(step))[1]
        assert v.value().dtype == "bfloat16"
        assert repr(v).startswith("<AutoCastDistributedVariable dtype=float32 dtype_to_cast_to=bfloat16")
    assert_same_bits(np.asarray(outer), stored.astype("bfloat16"))
    assert [(x.dtype, x.tolist()) for x in reads] == [(np.float16, x) for x in ([1, 3], [2, 6], [3], [1])]
    assert_same_bits(np.asarray(grad), np.float32([2, 6]))
    assert each(strategy, v).tolist() == [[1 + 2**-19, 3]] * 2


def test_scatters_apply_in_order_as_on_the_host():
    strategy, nan = mirrored(), np.nan
    floats, integers = np.float32([[nan, 1], [2, 3]]), np.int32([-7, 100])
    writes = [
        (floats, "scatter_min", (fs.IndexedSlices(np.float32([[0, nan], [5, 0], [1, 1]]), [0, 1, 1]),)),
        (floats, "scatter_max", (fs.IndexedSlices(np.float32([[0, nan], [5, 0]]), [0, 1]),)),
        (floats, "scatter_mul", (fs.IndexedSlices(3.0, [1, 1]),)),
        (floats, "scatter_add", (fs.IndexedSlices(np.zeros((0, 2), np.float32), []),)),
        (floats, "scatter_nd_update", (np.array([[1, 0], [1, 0]]), np.float32([8, 9]))),
        (floats, "scatter_nd_sub", (np.zeros((2, 0), int), np.ones((2, 2, 2), np.float32))),
        (floats, "batch_scatter_update", (fs.IndexedSlices(np.float32([[7], [8]]), [[1], [0]]),)),
        (integers, "scatter_div", (fs.IndexedSlices(np.int32([2, -3, 4]), [0, 1, 1]),)),
    ]
    variables = [variable(strategy, start) for start, _, _ in writes]
    strategy.run(
        lambda rows: [getattr(v, op)(*arguments) for v, op, arguments in rows],
        ([(v, *x[1:]) for v, x in zip(variables, writes, strict=True)],),
    )
    for v, (start, op, arguments) in zip(variables, writes, strict=True):
        assert_same_bits(each(strategy, v)[1], getattr(fs.Variable(start), op)(*arguments).numpy(), op)


def test_padded_rows_count_for_nothing_even_in_new_slices():
    strategy = mirrored()
    ragged = strategy.per_replica([fs.IndexedSlices([2.0, 4.0], [1, 2]), fs.IndexedSlices([8.0], [0])])
    plain, summed = variable(strategy, START), variable(strategy, START, aggregation="sum")

    def step(slices):
        joined = distribute.get_replica_context().all_reduce("sum", slices)
        plain.scatter_update(fs.IndexedSlices(joined.values + 1, joined.indices))
        summed.scatter_div(slices)
        return plain.sparse_read(slices.indices)

    assert each(strategy, strategy.run(step, (ragged,))).tolist() == [[3, 5], [9, 0]]
    assert each(strategy, plain).tolist() == [[9, 3, 5]] * 2
    assert each(strategy, summed).tolist() == [[1, -2, 0.5]] * 2
    assert [share.indices.tolist() for share in strategy.local_results(ragged)] == [[1, 2], [0]]
    mean = strategy.reduce("mean", ragged)
    assert (mean.indices.tolist(), mean.values.tolist()) == ([1, 2, 0], [1, 2, 4])


INDEXINGS = {
    "scatter": lambda v, i: v.scatter_add(fs.IndexedSlices(jnp.ones((1, 3)), i[None])),
    "scatter_nd": lambda v, i: v.scatter_nd_update(jnp.stack([i, 2]), 5.0),
    "gather": lambda v, i: v.sparse_read(i),
    "gather under vmap": lambda v, i: jax.vmap(v.sparse_read)(jnp.stack([0, i])),
    "gather under a gradient": lambda v, i: distribute.value_and_grad(
        jax.checkpoint(lambda: jax.vmap(jax.jit(v.sparse_read))(i[None]).sum()), v
    ),
    "scatter in a loop and a conditional": lambda v, i: jax.lax.while_loop(
        lambda n: n < 2,
        lambda n: jax.lax.cond(n == 1, lambda: (INDEXINGS["scatter"](v, i), n + 1)[1], lambda: n + 1),
        0,
    ),
    "gather in a loop": lambda v, i: jax.lax.map(v.sparse_read, jnp.stack([i, 0])),
    "subscript": lambda v, i: v[None, ..., jnp.where(i < 0, -3, i), :],
}


@pytest.mark.parametrize("indexing", INDEXINGS)
def test_a_bad_index_on_one_replica_raises_and_changes_no_variable(indexing):
    strategy = mirrored()
    v, count = variable(strategy, np.ones((2, 3), np.float32), name="table"), variable(strategy, 0)

    @strategy.function
    def step(index):
        count.assign_add(1)
        return INDEXINGS[indexing](v, index)

    step(strategy.per_replica([0, 0]))
    for bad in 2, -1:
        with refused(IndexError, "'table'", strategy=strategy, unchanged=[v, count]):
            step(strategy.per_replica([0, bad]))
    step(strategy.per_replica([1, 1]))
    assert count.numpy() == 2


def test_zero_divisors_and_indices_that_jax_would_wrap_or_clamp_are_refused():
    strategy = mirrored()
    v = variable(strategy, START)
    divisors = strategy.per_replica(fs.IndexedSlices([x], [0]) for x in (2.0, 0.0))
    with refused(ValueError, "divisor", strategy=strategy, unchanged=[v]):
        strategy.run(v.scatter_div, (divisors,))
    with refused(ValueError, "out of range for int32", strategy=strategy, unchanged=[v]):
        strategy.run(v.scatter_add, (fs.IndexedSlices([1.0], [2**32]),))
    with pytest.raises(ValueError, match="out of range for int32"):
        strategy.per_replica([np.int64(0), np.int64(2**32)])
    with pytest.raises(IndexError):
        strategy.run(lambda: v[3])


def test_aggregation_loses_nothing():
    strategy = mirrored(4)
    mean, first = (
        variable(strategy, np.float16(0), aggregation="mean"),
        variable(strategy, 1.0, aggregation="only_first_replica"),
    )
    total = variable(strategy, 0.0, aggregation="sum")
    strategy.run(lambda: (mean.assign(60000.0), first.assign(-0.0), total.assign_add(1.5)))
    assert (mean.numpy(), np.signbit(first.numpy()), total.numpy()) == (60000, True, 6)
    counts = variable(strategy, np.int8([0, 0, 0]), synchronization="on_read", aggregation="sum")
    assert counts.assign([-128, 7, 2]).numpy().tolist() == [-128, 7, 2]
    assert each(strategy, counts)[0].tolist() == [-32, 4, 2]


def test_64_bits_need_jax_enable_x64():
    strategy = mirrored()
    for dtype in np.float64, np.int64:
        with pytest.raises(ValueError, match="jax_enable_x64"):
            variable(strategy, np.ones(2, dtype))
    with jax.enable_x64(True):
        v, optimizer, twin = (
            variable(strategy, np.float64([1, 2])),
            fs.AdamWeightDecay(0.1),
            fs.Variable(np.float64([1, 2])),
        )
        strategy.run(lambda: optimizer.apply_gradients([([0.5, 0.1], v)]))
        fs.AdamWeightDecay(0.1).apply_gradients([([1.0, 0.2], twin)])
        assert_same_bits(v.numpy(), twin.numpy())
        assert optimizer.iterations.dtype == np.int64
    with pytest.raises(ValueError, match="jax_enable_x64"):
        strategy.run(v.value)


@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy])
def test_a_copy_stays_on_its_strategy_and_has_its_own_storage(make_copy):
    strategy = mirrored()
    v = variable(strategy, START, name="w", aggregation="sum", trainable=False)
    total = variable(strategy, 0.0, synchronization="on_read", aggregation="sum")
    strategy.run(total.assign, (strategy.per_replica([1.0, 2.0]),))
    twin, wrapper, twin_total = map(make_copy, (v, fs.create_autocast_variable(v), total))
    strategy.run(lambda: (v.assign_add(START), twin.assign_sub(START), total.assign(0.0)))
    assert type(twin) is distribute.MirroredVariable and isinstance(wrapper, fs.AutoCastVariable)
    assert (twin.name, twin.aggregation, twin.trainable) == ("w", "sum", False)
    assert [each(strategy, x).tolist() for x in (v, twin, wrapper)] == [
        [(factor * START).tolist()] * 2 for factor in (3, -1, 1)
    ]
    assert each(strategy, twin_total).tolist() == [1, 2]
    with refused(RuntimeError, "inside run", strategy=strategy, unchanged=[v]):
        strategy.run(make_copy, (v,))


@pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))])
@pytest.mark.parametrize("synchronization", ["on_write", "on_read"])
def test_a_copy_in_another_scope_moves_there_with_its_value(make_copy, synchronization):
    v = variable(mirrored(), START, synchronization=synchronization, aggregation="sum")
    with mirrored(4).scope():
        moved = make_copy(v)
    assert (type(moved), len(each(mirrored(4), moved))) == (type(v), 4)
    assert_same_bits(moved.numpy(), v.numpy())


def test_a_deep_copy_of_a_model_keeps_its_strategy_and_its_shared_variables():
    v = variable(strategy := mirrored(), START)
    twin = copy.deepcopy({"strategy": strategy, "encoder": v, "decoder": v})
    assert twin["strategy"] is strategy and twin["encoder"] is twin["decoder"] is not v
