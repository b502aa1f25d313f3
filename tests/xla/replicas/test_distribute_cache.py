"""When `run` reuses a program, and everything that a reused one could get wrong."""

import dataclasses
import functools
import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from replica_helpers import compilations, first, variable

import fusestep as fs
from fusestep.distribute import MirroredStrategy, examples

pytestmark = pytest.mark.usefixtures("quick_compiler")

SCALE = 1.0


@pytest.fixture
def strategy():
    return MirroredStrategy(jax.devices()[:2])


def test_a_repeated_run_is_neither_traced_nor_compiled_even_as_a_new_closure(strategy):
    v, traces, shares = variable(strategy, 0.0, aggregation="sum"), [], strategy.per_replica([1.0, 2.0])

    def add(x, number, array):
        traces.append(x)
        v.assign_add(x * number * array)

    def once(number):
        strategy.run(lambda x, *rest: functools.partial(add, x)(*rest), (shares, number, np.float32(number)))

    with compilations() as compiled:
        once(1.0)
        assert len(compiled) == 1
        with strategy.scope():
            once(2.0)
        once(3.0)
    assert (len(compiled), len(traces), v.numpy()) == (1, 1, 3 * (1 + 4 + 9))


class Model:
    __slots__ = ("__weakref__", "config")
    offset = 0.0

    def __call__(self):
        return self.scale + self.offset

    @property
    def scale(self):
        return self.config.scales["main"][0]


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float


def test_whatever_the_function_refers_to_may_change(strategy, monkeypatch):
    local, array, model = 1.0, np.ones(1), Model()
    model.config = types.SimpleNamespace(scales={"main": [1.0]})

    def helper():
        return SCALE

    def step(flag, options):
        return local * helper() * float(array[0]) * model() * options.scale * (1 if flag else -1)

    assert first(strategy, step, True, Options(1)) == 1
    local = 2.0
    assert first(strategy, step, True, Options(1)) == 2
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert first(strategy, step, True, Options(1)) == 6
    array[0] = 5
    assert first(strategy, step, True, Options(1)) == 30
    with compilations() as compiled:
        model.config.unused = 1
        assert first(strategy, step, True, Options(1)) == 30
    assert not compiled
    model.config.scales["main"][0] = 7.0
    assert first(strategy, step, True, Options(1)) == 210
    monkeypatch.setattr(Model, "offset", 1.0)
    assert first(strategy, step, True, Options(1)) == 240
    assert first(strategy, step, False, Options(1)) == -240
    assert first(strategy, step, False, Options(2)) == -480


def test_a_closed_over_tensor_and_a_pytrees_static_field_may_change(strategy):
    tensor, config = torch.ones(()), Config()

    def step(batch):
        return batch.x * dataclasses.asdict(batch.config)["scale"] * tensor.item()

    assert first(strategy, step, Batch(1.0, config)) == 1
    tensor += 1
    assert first(strategy, step, Batch(1.0, config)) == 2
    config.scale = 3.0
    assert first(strategy, step, Batch(1.0, config)) == 6


@dataclasses.dataclass(eq=False)
class Config:
    scale: float = 1.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    x: float
    config: Config = dataclasses.field(metadata={"static": True})


def test_what_cannot_be_known_is_traced_each_time_and_the_warning_says_why(strategy, monkeypatch):
    with pytest.warns(RuntimeWarning, match="read through globals in .*<lambda>"):
        for scale in range(8):
            monkeypatch.setitem(globals(), "SCALE", scale)
            assert first(strategy, lambda: globals()["SCALE"]) == scale
    assert not strategy._cache._programs


def test_the_warning_names_what_keeps_changing(strategy):
    state = types.SimpleNamespace(before=1, epoch=0, after=2)
    with pytest.warns(RuntimeWarning, match="near 'epoch'"):
        for state.epoch in range(8):
            strategy.run(lambda: len(vars(state)))


def test_jaxs_choice_of_generator_is_part_of_a_program(strategy):
    def draw():
        return jax.random.key_data(jax.random.key(0))

    assert len(first(strategy, draw)) == 2
    with jax.default_prng_impl("rbg"):
        assert len(first(strategy, draw)) == 4


class Scaling:
    def apply_gradients(self, pairs):
        for _, v in pairs:
            v.assign(jnp.full(v.shape, SCALE))


def test_an_example_model_follows_the_users_own_optimizer(strategy, monkeypatch):
    step, layer = examples.single_loss_example(Scaling, strategy)
    for scale in 2.0, 3.0:
        monkeypatch.setitem(globals(), "SCALE", scale)
        step()
        assert layer.kernel.numpy().item() == scale


def test_a_pytorch_argument_counts_by_its_values(strategy):
    tensor = torch.ones(1)
    assert [first(strategy, jnp.asarray, tensor.add_(1)) for _ in range(2)] == [[2], [3]]


def test_an_accumulator_made_inside_run_starts_empty_each_time(strategy):
    made = []

    def step():
        made.append(fs.GradientAccumulator())
        made[-1]([jnp.ones(1)])
        return made[-1].step

    assert [first(strategy, step) for _ in range(2)] == [1, 1]


def test_each_variable_gets_its_own_program_and_endless_compiling_warns(strategy):
    with pytest.warns(RuntimeWarning, match="8 times in a row"):
        for number in range(8):
            v = variable(strategy, number)
            assert first(strategy, lambda: v + 1) == number + 1  # noqa: B023


def test_programs_keep_nothing_alive(strategy):
    def train():
        with strategy.scope():
            v, optimizer = fs.Variable(1.0), fs.AdamWeightDecay(lambda step: v * 0.1)
        strategy.run(lambda: optimizer.apply_gradients([(1.0, v)]))
        assert strategy._cache._programs
        return weakref.ref(v), weakref.ref(optimizer)

    references = train()
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert not strategy._cache._programs


def test_host_variables_are_read_at_each_run_and_never_written(strategy):
    host, optimizer, accumulator = fs.Variable(1.0), fs.AdamWeightDecay(), fs.GradientAccumulator()
    accumulator([np.ones(1)])
    assert first(strategy, host.value) == 1
    host.assign(2.0)
    with compilations() as compiled:
        assert first(strategy, host.value) == 2
    assert not compiled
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


def test_variables_made_inside_run(strategy):
    made = []

    def kept():
        if not made:
            made.append(fs.Variable(10.0))
            made[0].assign_add(100.0)
        return made[0].assign_add(1.0)

    assert [first(strategy, kept) for _ in range(3)] == [111, 112, 113]
    assert [first(strategy, lambda: fs.Variable(0.0).assign_add(1.0)) for _ in range(2)] == [1, 1]
