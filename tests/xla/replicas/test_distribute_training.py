"""Optimizers, accumulators and checkpoints on replicas."""

import contextlib
import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import replica_training
from replica_helpers import compilations, each, mirrored, refused, traced, variable

import fusestep as fs
from fusestep.distribute import examples
from fusestep.testing import assert_same_bits
from support.recorded import WEIGHTS, assert_close, moment_tolerance
from xla.jax_support import handlers_in, in_two_processes, sizes_of

pytestmark = [
    pytest.mark.usefixtures("quick_compiler"),
    pytest.mark.filterwarnings("ignore:run.. has compiled"),
]

DTYPES = ("float32", "bfloat16", "float16")


def apply(optimizer, variables, grads):
    return optimizer.apply_gradients(zip(grads, variables, strict=True))


def model(strategy, **options):
    with strategy.scope() if strategy else contextlib.nullcontext():
        variables = [fs.Variable(np.linspace(-1, 1, 6).reshape(3, 2), dtype=x, name=x) for x in DTYPES]
        return fs.AdamWeightDecay(
            0.125, weight_decay_rate=0.1, exclude_from_weight_decay="^b", **options
        ), variables


def take_steps(strategy, optimizer, variables, steps):
    """The gradients are eighths, so that the replicas' shares add up exactly."""
    for step in steps:
        grads = [np.random.default_rng(step).integers(-40, 40, (3, 2)).astype(x) / 8 for x in DTYPES]
        if strategy is None:
            apply(optimizer, variables, grads)
        else:
            strategy.run(apply, (optimizer, variables, [g / strategy.num_replicas_in_sync for g in grads]))


def assert_same_state(ours, theirs):
    assert ours[0].iterations.numpy() == theirs[0].iterations.numpy()
    for v, twin in zip(ours[1], theirs[1], strict=True):
        assert_same_bits(v.numpy(), twin.numpy(), v.name)
        for name, slot in theirs[0]._slots.get(twin).items():
            assert_same_bits(ours[0]._slots.get(v)[name].numpy(), slot.numpy(), slot.name)


def test_a_checkpoint_holds_one_copy_and_steps_have_the_same_bits_anywhere(tmp_path):
    options, path, sizes = {"amsgrad": True, "clipvalue": 4.0}, tmp_path / "state", set()
    expected = model(None, **options)
    for step, strategy in enumerate([mirrored(4), None, mirrored(2), mirrored(1)]):
        optimizer, variables = model(strategy, **options)
        if step:
            optimizer.load(path, variables)
        take_steps(strategy, optimizer, variables, [2 * step, 2 * step + 1])
        take_steps(None, *expected, [2 * step, 2 * step + 1])
        assert_same_state((optimizer, variables), expected)
        optimizer.save(path, variables)
        sizes.add(path.stat().st_size)
    assert len(sizes) == 1


def test_a_checkpoint_that_one_variable_cannot_take_changes_none(tmp_path):
    strategy = mirrored()
    fs.AdamWeightDecay().save(tmp_path / "state", [fs.Variable(4.0), fs.Variable(6.0)])
    v, none, summed = (
        variable(strategy, 1.0, synchronization=x, aggregation=y)
        for x, y in [("auto", "none"), ("on_read", "none"), ("on_read", "sum")]
    )
    with refused(ValueError, strategy=strategy, unchanged=[v, none]):
        fs.AdamWeightDecay().load(tmp_path / "state", [v, none])
    fs.AdamWeightDecay().load(tmp_path / "state", [v, summed])
    assert (v.numpy(), summed.numpy()) == (4, 6)


@pytest.mark.parametrize("clips", [{"clipvalue": 0.5}, {"clipvalue": 1.0, "global_clipnorm": 0.5}], ids=str)
def test_sparse_gradients_are_clipped_as_stored(clips):
    strategy, rows, indices = mirrored(), np.float32([[3, -0.25], [2, 0.25], [0.75, -4]]), np.array([1, 1, 2])
    (optimizer, variables), (host, twins) = model(strategy, **clips), model(None, **clips)
    dense = np.full((3, 2), 0.375, np.float32)
    grads = strategy.per_replica(
        [fs.IndexedSlices(rows[at], indices[at]), dense, None] for at in ([0], [1, 2])
    )
    result = strategy.local_results(strategy.run(apply, (optimizer, variables, grads)))[1]
    expected = apply(host, twins, [fs.IndexedSlices(rows, indices), 2 * dense, None])
    assert result.grad_norm == (expected.grad_norm and np.float32(expected.grad_norm))
    for v, twin in zip(variables[:2], twins, strict=False):
        moment = host.get_slot(twin, "m").numpy()
        assert_close(optimizer.get_slot(v, "m").numpy(), moment, moment_tolerance(moment))
    assert_close(variables[0].numpy(), twins[0].numpy(), WEIGHTS)


@pytest.mark.usefixtures("stock_compiler")
def test_a_step_is_one_custom_call_in_place_after_an_all_reduce():
    strategy, size = mirrored(4), 4096
    optimizer, v = fs.AdamWeightDecay(global_clipnorm=1.0), variable(strategy, np.ones(size, np.float32))
    grad = strategy.per_replica(np.ones((4, size), np.float32))
    compiled = traced(strategy, apply, optimizer, [v], [grad]).lower().compile()
    hlo = compiled.as_text()
    assert (handlers_in(hlo), sizes_of(hlo, "all-reduce")) == (["update"], [size])
    assert max(sizes_of(hlo, "copy"), default=0) < size
    assert compiled.memory_analysis().alias_size_in_bytes >= 3 * 4 * size


@pytest.mark.parametrize("kind", [fs.AdamWeightDecay, examples.SGD])
def test_a_new_learning_rate_takes_effect_without_compiling(kind):
    strategy, optimizer, host = mirrored(), kind(0.5), kind(0.5)
    v, twin = variable(strategy, 1.0, aggregation="sum"), fs.Variable(1.0)
    for rate in 0.5, 0.0, 0.25:
        optimizer.learning_rate = host.learning_rate = rate
        with compilations() as compiled:
            strategy.run(apply, (optimizer, [v], [1.0]))
        apply(host, [twin], [2.0])
        assert len(compiled) == (rate == 0.5)
        assert_same_bits(v.numpy(), twin.numpy())
    for rate in 1, 2:
        optimizer.learning_rate = rate
        assert each(strategy, strategy.run(lambda: optimizer.learning_rate))[0] == rate


def test_a_new_or_changed_schedule_takes_effect():
    strategy, peak = mirrored(), [0.5]
    optimizer, host = (fs.AdamWeightDecay(0.125, decay=1.0) for _ in range(2))
    v, twin, count = variable(strategy, 1.0), fs.Variable(1.0), optimizer.iterations

    def step():
        strategy.run(apply, (optimizer, [v], [1.0]))
        apply(host, [twin], [2.0])
        assert_close(v.numpy(), twin.numpy(), WEIGHTS)

    step()
    optimizer.learning_rate = host.learning_rate = lambda step: peak[0] / (1 + step)
    step()
    peak[0] = 4.0
    step()
    assert count is optimizer.iterations and count.numpy() == 3


def test_one_replicas_infinity_skips_the_step_on_all_and_endless_skips_warn():
    strategy, optimizer = mirrored(), fs.AdamWeightDecay(clipnorm=1.0)
    v, grad, step = variable(strategy, 1.0), mirrored().per_replica([1.0, np.inf]), strategy.function(apply)
    for _ in range(31):
        result = step(optimizer, [v], [grad])
    with pytest.warns(RuntimeWarning, match="32 steps in a row") as caught:
        step(optimizer, [v], [grad])
    assert caught[0].filename == __file__
    assert [each(strategy, x).tolist() for x in (result.skipped, v, optimizer.iterations)] == [
        [1, 1],
        [1, 1],
        [0, 0],
    ]


@pytest.mark.parametrize("kind", [fs.AdamWeightDecay, examples.SGD])
def test_bad_steps_change_nothing(kind):
    strategy, optimizer = mirrored(), kind()
    variables = [variable(strategy, [1.0]), variable(strategy, [1.0, 2.0])]
    with refused(RuntimeError, "inside strategy.run", strategy=strategy, unchanged=variables):
        apply(optimizer, variables, [[1.0], [1.0, 1.0]])
    for error, grad in (
        (ValueError, np.ones(3)),
        (TypeError, np.ones(2, int)),
        (IndexError, fs.IndexedSlices([1.0], [2])),
    ):
        with refused(error, strategy=strategy, unchanged=variables):
            strategy.run(apply, (optimizer, variables, [np.ones(1), grad]))
    count = variable(strategy, 5)
    with refused(TypeError, "only floats", strategy=strategy, unchanged=[count]):
        strategy.run(apply, (optimizer, [count], [1.0]))


def test_slices_of_python_ints_are_gradients_on_replicas_too():
    strategy, optimizer = mirrored(), examples.SGD(1.0)
    v = variable(strategy, [0.0, 0.0])

    def step():
        pairs = [(fs.IndexedSlices([3], [1]), v)]
        optimizer.apply_gradients(pairs)
        optimizer.apply_gradients(fs.all_reduce_sum_gradients(pairs))

    strategy.run(step)
    assert v.numpy().tolist() == [0, -6 - 12]


def test_cached_programs_follow_an_accumulator_as_it_grows():
    strategy, accumulator = mirrored(), fs.GradientAccumulator()
    half, sparse = np.float16([2048]), fs.IndexedSlices(np.float32([1, 2]), [1, 1], [2])
    reset = strategy.function(accumulator.reset)
    reset()
    strategy.run(accumulator, ([half, None],))
    reset()
    assert accumulator.step == 0 and accumulator.gradients[1] is None
    strategy.run(accumulator, ([half, sparse],))
    accumulator([np.float16([1]), sparse])
    assert [x.tolist() for x in accumulator.gradients] == [[2049], [0, 6]]
    with pytest.raises(ValueError, match="shape"):
        strategy.run(accumulator, ([half, np.ones(3)],))
    reset()
    assert [x.tolist() for x in accumulator.gradients] == [[0], [0, 0]]


def test_an_accumulators_first_use_may_be_in_a_loop():
    strategy, accumulator = mirrored(), fs.GradientAccumulator()

    def body(x):
        accumulator.reset()
        accumulator([x])
        return accumulator.gradients[0]

    assert each(strategy, strategy.run(lambda: jax.lax.map(body, jnp.ones(3))))[0].tolist() == [1, 1, 1]


@pytest.mark.usefixtures("stock_compiler")
def test_mirrored_copies_stay_bit_identical_over_100_steps():
    strategy = mirrored(4)
    variables, seen = replica_training.train(strategy, 100)
    assert variables[-1].numpy() == 100 and len(set(each(strategy, seen))) == 4
    for v in variables:
        assert len({copy.tobytes() for copy in each(strategy, v)}) == 1, v.name
        assert v.numpy().all()


def test_two_processes_match_one(tmp_path):
    paths = in_two_processes(replica_training.__file__, tmp_path)
    variables, seen = replica_training.train(mirrored(4), 3)
    with np.load(paths[0]) as first, np.load(paths[1]) as second:
        for name, v in zip(first, [*variables, seen], strict=True):
            assert_same_bits(first[name], second[name], v.name)
            # The all-reduce between processes adds in another order.
            expected = v.numpy().astype(np.float64)
            assert_close(first[name], expected, moment_tolerance(expected), v.name)


def test_the_examples_run_as_a_program(capsys):
    examples._main()
    lines = capsys.readouterr().out.splitlines()
    losses = [float(line.split()[-1]) for line in lines if line.startswith("minimize loss")]
    assert lines[0] == "4 replica(s)" and len(lines) == 16 and losses[-1] <= losses[0] / 10


def test_a_copy_of_the_examples_sgd_has_a_rate_of_its_own():
    original = examples.SGD(0.5)
    copy.copy(original).learning_rate = 5.0
    assert original.learning_rate == 0.5


def test_the_examples_sgd_takes_no_pairs_as_no_step():
    assert examples.SGD().apply_gradients([]) is None
