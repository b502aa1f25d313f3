"""`run` is never stale, `function` traces once, and both reuse only an executable that is the same."""

import dataclasses
import gc
import io
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusestep as fs
from fusestep.distribute import MirroredStrategy, _executables, examples
from xla.replicas.replica_helpers import compilations, each, first, variable

pytestmark = pytest.mark.usefixtures("quick_compiler")


@pytest.fixture
def strategy():
    return MirroredStrategy(jax.devices()[:2])


def called(strategy, function, *args, **kwargs):
    """The first replica's result of a `strategy.function`."""
    return each(strategy, function(*args, **kwargs))[0].tolist()


class Trainer(threading.Thread):
    scale = 0

    def next_scale(self):
        self.scale += 1
        return self.scale


def in_a_nested_jit(draw):
    helper = jax.jit(lambda: jnp.asarray(np.full(2000, draw(), np.float32))[-1])
    return helper


def in_a_callback(draw):
    def step():
        number = draw()
        return jax.pure_callback(lambda: np.float32(number), jax.ShapeDtypeStruct((), "float32"))

    return step


# Each makes a function that gives 1, 2 and 3 in turn.
SOURCES = {
    "an iterator": lambda draw: draw,
    "a file": lambda _: (lambda file: lambda: float(file.readline()))(io.StringIO("1\n2\n3\n")),
    "an attribute of a thread": lambda _: Trainer().next_scale,
    "an array": lambda draw: lambda: jnp.asarray(np.full(3, draw()))[0],
    "a nested jit's constant": in_a_nested_jit,
    "a loop's body": lambda draw: (lambda body: lambda: jax.lax.map(body, jnp.ones(2))[0])(
        lambda x: x * draw()
    ),
    "a callback's closure": in_a_callback,
}


@pytest.mark.parametrize("source", SOURCES)
def test_run_gives_what_its_function_gives_now(strategy, source):
    function = SOURCES[source](iter([1.0, 2.0, 3.0]).__next__)
    assert [first(strategy, function) for _ in range(3)] == [1, 2, 3]


def test_run_leaves_a_first_calls_branch_behind(strategy):
    average, seen = variable(strategy, 0.0), []

    def update(x):
        average.assign(0.5 * average.value() + 0.5 * x if seen else x)
        seen.append(x)

    for x in 1.0, 2.0, 3.0:
        strategy.run(update, (x,))
    assert (average.numpy(), len(seen)) == (2.25, 3)


def test_run_compiles_nothing_for_other_arrays_arguments_variables_or_multipliers(strategy):
    optimizer, table = fs.AdamWeightDecay(lambda step: 0.5 / (1 + step)), variable(strategy, [1.0, 2.0, 4.0])
    variables = [variable(strategy, [1.0, 1.0]) for _ in range(3)]

    def step(v, index, *, number):
        optimizer.apply_gradients([(batch, v)], grad_multiplier=multiplier)
        return table.sparse_read(index) * number + jnp.sum(batch)

    for at, v in enumerate(variables):
        batch, multiplier = np.float32([at, 1]), 2.0 + at
        with compilations() as compiled:
            result = strategy.run(step, (v, at), {"number": 10.0 * at})
        assert len(compiled) == (at == 0)
        assert each(strategy, result)[0] == 2**at * 10 * at + at + 1
        assert optimizer.get_slot(v, "m")[1] == np.float32(0.1) * np.float32(2 * multiplier)


def test_programs_that_differ_only_in_which_operand_they_use_are_kept_apart(strategy):
    assert [first(strategy, lambda *pair, at=at: pair[at] * 2, 1.0, 5.0) for at in (0, 1)] == [2, 10]
    key = jax.random.key(0)
    dtypes = [strategy.run(lambda x: x, (x,)).dtype for x in (key, jax.random.key_data(key))]
    assert dtypes == [key.dtype, np.uint32]


def test_the_same_program_raises_the_error_of_its_own_trace(strategy):
    for name in "first", "second":
        with pytest.raises(IndexError, match=name):
            strategy.run(variable(strategy, [1.0], name=name).sparse_read, (1,))


def test_a_printed_format_is_not_stale(strategy, capsys):
    for word in "one", "two":
        jax.block_until_ready(first(strategy, lambda word=word: jax.debug.print(word) or 0))
        jax.effects_barrier()
        assert set(capsys.readouterr().out.split()) == {word}


def test_the_executables_are_bounded_and_endless_compiling_warns(strategy, monkeypatch):
    monkeypatch.setattr(_executables, "CAPACITY", 3)
    with pytest.warns(RuntimeWarning, match="8 times in a row") as caught:
        for number in range(8):
            strategy.run(lambda number=number: number)
    assert len(strategy._runner._executables._by_key) == 3 and caught[0].filename == __file__


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float


def test_function_traces_once_for_each_signature(strategy):
    traces, v, w = [], variable(strategy, 2.0), variable(strategy, 3.0)

    @strategy.function
    def step(x, weight, options=Options(1), *, negate=False):
        """A docstring."""
        traces.append(x)
        return jnp.sum(x) * weight * options.scale * (-1 if negate else 1)

    shares = strategy.per_replica([1.0, 2.0])
    for args, kwargs, expected, is_new in [
        ((1.0, v), {}, 2, True),
        ((5.0, v), {}, 10, False),
        ((5.0, w), {}, 15, True),
        ((np.ones(2), v), {}, 4, True),
        ((np.zeros(2), v), {}, 0, False),
        ((shares, v), {}, 2, True),
        ((1.0, v, Options(4)), {}, 8, True),
        ((2.0, v, Options(4)), {}, 16, False),
        ((1.0, v), {"negate": True}, -2, True),
        ((1.0, v), {"negate": False}, 2, True),
        ((7.0, v), {}, 14, False),
    ]:
        traces.clear()
        assert (called(strategy, step, *args, **kwargs), len(traces)) == (expected, is_new), (args, kwargs)
    assert (step.__name__, step.__doc__) == ("step", "A docstring.")
    with pytest.raises(TypeError, match="hashable"):
        step(1.0, v, {1, 2})


def test_function_works_as_a_method_and_keeps_the_order_of_keywords(strategy):
    class Model:
        def __init__(self, scale):
            self.weight = variable(strategy, scale)

        @strategy.function
        def __call__(self, **terms):
            return self.weight * jnp.stack(list(terms.values()))

    assert [called(strategy, Model(scale), b=1.0, a=2.0) for scale in (1.0, 3.0)] == [[1, 2], [3, 6]]


def test_function_follows_variables_rates_and_schedules_without_tracing_for_a_number(strategy):
    v, host, traces = variable(strategy, 1.0), fs.Variable(1.0), []
    optimizer, rate = fs.AdamWeightDecay(0.5, weight_decay_rate=1), np.array(0.75)

    @strategy.function
    def step():
        traces.append(None)
        optimizer.apply_gradients([(0.0, v)])
        return v * host, 0.0 if callable(optimizer.learning_rate) else optimizer.learning_rate

    def after_a_step():
        v.assign(8.0)
        return [each(strategy, x)[0] for x in step()]

    assert after_a_step() == [4, 0.5]
    host.assign(10.0)
    optimizer.learning_rate = rate
    assert after_a_step() == [20, 0.75]
    rate[...] = 0.25
    assert after_a_step() == [60, 0.25] and len(traces) == 1
    optimizer.learning_rate = lambda _: 0.125
    assert after_a_step() == after_a_step() == [70, 0] and len(traces) == 2


def test_function_takes_a_snapshot_of_a_closed_over_array_as_jit_does(strategy):
    array = np.ones(4096, np.float32)
    step = strategy.function(lambda: jnp.sum(array))
    assert called(strategy, step) == 4096
    array[:] = 0
    assert called(strategy, step) == 4096


def test_function_follows_the_autocast_scope_and_jaxs_settings(strategy):
    w = fs.create_autocast_variable(variable(strategy, 1.0))
    read, draw = strategy.function(w.value), strategy.function(lambda: jax.random.key_data(jax.random.key(0)))
    for dtype in "bfloat16", None, "float16", "bfloat16":
        with fs.enable_auto_cast_variables(dtype):
            assert read().dtype == strategy.run(w.value).dtype == (dtype or "float32")
    assert draw().shape == (2,)
    with jax.default_prng_impl("rbg"):
        assert draw().shape == (4,)


def test_a_jitted_helper_follows_each_autocast_scope_within_one_run(strategy):
    helper = jax.jit(fs.create_autocast_variable(variable(strategy, 1.0)).value)
    results = strategy.run(lambda: [fs.enable_auto_cast_variables(x)(helper)() for x in ("float16", None)])
    assert [result.dtype for result in results] == ["float16", "float32"]


class Scaling:
    scale = 1.0

    def apply_gradients(self, pairs):
        for _, v in pairs:
            v.assign(jnp.full(v.shape, self.scale))


def test_an_example_model_follows_the_users_own_optimizer(strategy):
    optimizer = Scaling()
    step, layer = examples.single_loss_example(lambda: optimizer, strategy)
    for optimizer.scale in 2.0, 3.0:
        step()
        assert layer.kernel.numpy().item() == optimizer.scale


def test_neither_run_nor_a_function_keeps_a_variable_alive(strategy):
    step = strategy.function(lambda optimizer, v: optimizer.apply_gradients([(1.0, v)]))
    optimizer = fs.AdamWeightDecay()

    def train():
        v, w = variable(strategy, 1.0), variable(strategy, 1.0)
        strategy.run(lambda: optimizer.apply_gradients([(1.0, v)]))
        step(optimizer, w)
        return [weakref.ref(x) for x in (v, w, optimizer.get_slot(v, "m"))]

    references = train()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_host_variables_are_never_written(strategy):
    host, optimizer, accumulator = fs.Variable(2.0), fs.AdamWeightDecay(), fs.GradientAccumulator()
    accumulator([np.ones(1)])
    for change in (
        lambda: host.assign_add(1.0),
        lambda: optimizer.apply_gradients([(1.0, host)]),
        lambda: accumulator([np.ones(1)]),
        lambda: optimizer.load("nowhere", [host]),
        accumulator.reset,
    ):
        with pytest.raises(RuntimeError, match=r"scope|inside run"):
            strategy.run(change)
    assert (host.numpy(), optimizer.iterations.numpy(), accumulator.step) == (2, 0, 1)


def test_variables_and_accumulators_made_inside_a_function(strategy):
    made = []

    @strategy.function
    def kept():
        if not made:
            made.append(fs.Variable(10.0))
            made[0].assign_add(100.0)
        return made[0].assign_add(1.0)

    @strategy.function
    def fresh():
        made.append(accumulator := fs.GradientAccumulator())
        accumulator([jnp.ones(1)])
        return fs.Variable(0.0).assign_add(1.0) + accumulator.step

    assert [called(strategy, kept) for _ in range(3)] == [111, 112, 113]
    assert [called(strategy, fresh) for _ in range(2)] == [2, 2]
