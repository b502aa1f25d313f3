"""The key of `run`'s programs changes with whatever a function can read, and not with what it cannot."""

import argparse
import collections
import contextvars
import copy
import ctypes
import dataclasses
import enum
import functools
import importlib
import operator
import os
import sys
import threading
import types
import typing
import weakref

import cffi
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
import torch

import fusestep as fs
from fusestep.distribute._fingerprint import fingerprint
from fusestep.distribute._uses import CALLED, uses_in

SCALE = 1.0


class Indirect:
    def __init__(self):
        self.made_with = SCALE

    def __rmul__(self, other):
        return other * SCALE

    @functools.cached_property
    def cached(self):
        return SCALE

    def __str__(self):
        return str(SCALE)

    @classmethod
    def of_class(cls):
        return cls().made_with


class Record(typing.NamedTuple):
    base: float

    def scaled(self):
        return self.base * SCALE


class Table(dict):
    def scaled(self):
        return SCALE


@jax.custom_vjp
def scaled_backward(x):
    return x


scaled_backward.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent * SCALE,))


class Layer(nn.Module):
    def setup(self):
        self.scale = SCALE

    def __call__(self):
        return self.scale


class Mode(enum.IntEnum):
    TRAIN = 1

    def scaled(self):
        return SCALE


class Metaclass(type):
    def scaled(cls):
        return SCALE


class ScaledVariable(fs.Variable):
    def scaled(self):
        return SCALE


def test_this_pythons_bytecode_is_understood():
    def function(called, passed, entered, indexed, method, captured):
        with entered:
            called(passed, key=Table(passed))
        return indexed[0](), method.inner.get(1), lambda: captured.a.b, SCALE.real

    uses = uses_in(function.__code__)
    assert uses.globals == {"Table": CALLED, "SCALE": {"real": None}}
    assert uses.variables == {
        **dict.fromkeys(["passed", "entered", "indexed"]),
        "called": CALLED,
        "method": {"inner": {"get": CALLED}},
        "captured": {"a": {"b": None}},
    }


def assert_followed(function, change):
    """The key is stable until `change`, which must alter both it and the function's result."""
    result, before = function(), fingerprint(function)
    assert before.blind_spot is None and fingerprint(function).parts == before.parts
    change()
    # Before the call, which may have effects of its own.
    assert fingerprint(function).parts != before.parts
    assert function() != result


THROUGH_CODE = {
    "constructor": (Indirect, lambda kind: kind().made_with),
    "constructor by type": (Indirect(), lambda x: type(x)().made_with),
    "constructor by __class__": (Indirect(), lambda x: x.__class__().made_with),
    "class method": (Indirect(), lambda x: x.of_class()),
    "operator": (Indirect(), lambda x: 1 * x),
    "__str__": (Indirect(), lambda x: f"{x}"),
    "cached_property": (Indirect(), lambda x: copy.copy(x).cached),
    "named tuple": (Record(1.0), lambda x: x.scaled()),
    "dict subclass": (Table(), lambda x: x.scaled()),
    "int subclass": (Mode.TRAIN, lambda x: x.scaled()),
    "metaclass": (Metaclass("Made", (), {}), lambda x: x.scaled()),
    "defaultdict": (collections.defaultdict(lambda: SCALE), lambda x: x.copy()[0]),
    "variable subclass": (ScaledVariable(1.0), lambda x: x.scaled()),
    "wrapped variable subclass": (fs.AutoCastVariable(ScaledVariable(1.0)), lambda x: x.scaled()),
    "custom_vjp": (scaled_backward, lambda f: jax.grad(f)(1.0)),
    "jit": (jax.jit(lambda: SCALE), lambda f: f.__wrapped__()),
    "flax setup": (Layer(), lambda layer: layer.apply({})),
    "library closure": (optax.join_schedules([lambda _: SCALE], []), lambda schedule: schedule(0)),
    "schedule": (fs.WarmUp(1.0, lambda _: SCALE, 0), lambda schedule: schedule(0)),
    **{
        kind.__name__: (kind({"get": lambda: SCALE}), lambda x: x["get"]())
        for kind in (collections.UserDict, collections.ChainMap, types.MappingProxyType)
    },
}


@pytest.mark.parametrize(("held", "use"), THROUGH_CODE.values(), ids=THROUGH_CODE)
def test_a_global_of_code_that_is_reached_indirectly_counts(monkeypatch, held, use):
    assert_followed(lambda: use(held), lambda: monkeypatch.setitem(globals(), "SCALE", 2.0))


@dataclasses.dataclass
class Config:
    scale: float = 1.0

    def as_dict(self):
        return self.__dict__

    def itself(self):
        return self

    def later(self):
        return (lambda: self.scale)()


class Derived(Config):
    def later(self):
        return super().later()

    def __getattr__(self, name):
        return (
            getattr(self, name.removeprefix("old_"))
            if name.startswith("old_")
            else super().__getattribute__(name)
        )


def readers(config, name="scale"):
    return {
        "attribute": lambda: config.scale,
        "vars": lambda: vars(config)["scale"],
        "asdict": lambda: dataclasses.asdict(config),
        "astuple": lambda: dataclasses.astuple(config),
        "__dict__": lambda: config.__dict__["scale"],
        "__dict__ in a method": lambda: dict(config.as_dict()),
        "a computed name": lambda: getattr(config, name),
        "attrgetter": lambda: operator.attrgetter(name)(config),
        "__eq__": lambda: config == Derived(),
        "repr": lambda: f"{config!r}",
        "a format string": lambda: "{0.scale}".format(config),  # noqa: UP030, UP032
        "a method that returns self": lambda: repr(config.itself()),
        "super and a nested function": lambda: config.later(),
        "a bound method": config.later,
        "__getattr__": lambda: config.old_scale,
        "a conditional": lambda: (config if name else None).scale,
        "a comprehension": lambda: [repr(x) for x in [config]],
    }


@pytest.mark.parametrize("way", readers(Derived()))
def test_an_attribute_counts_however_it_is_read(way):
    config = Derived()
    assert_followed(readers(config)[way], lambda: setattr(config, "scale", 2.0))


def test_a_method_that_was_seen_before_still_counts_by_its_owner():
    one, two = Config(1.0), Config(2.0)
    methods = [one.later, two.later, one.later]
    assert_followed(lambda: methods[-1](), lambda: operator.setitem(methods, -1, two.later))


def by_import():
    import settings_of_a_test

    return settings_of_a_test.inner.scale


def by_import_as():
    import settings_of_a_test.inner as inner

    return (lambda: inner.scale)()


def by_import_from():
    from settings_of_a_test.inner import other, scale

    return other, scale


def by_relative_import():
    from ..inner import scale

    return scale


@pytest.mark.parametrize("function", [by_import, by_import_as, by_import_from, by_relative_import])
def test_a_module_that_the_function_imports_counts_by_what_it_takes(monkeypatch, function):
    package, inner = map(types.ModuleType, ["settings_of_a_test", "settings_of_a_test.inner"])
    package.inner, inner.scale, inner.other = inner, 1.0, 0
    for module in package, inner:
        monkeypatch.setitem(sys.modules, module.__name__, module)
    function = types.FunctionType(function.__code__, {"__package__": package.__name__})
    assert_followed(function, lambda: setattr(inner, "scale", 2.0))
    before, inner.unused = fingerprint(function), 1
    assert fingerprint(function).parts == before.parts


def test_state_outside_attributes_counts(monkeypatch):
    tensor, linear, leaf = torch.ones(1), torch.nn.Linear(1, 1), torch.ones(1, requires_grad=True)
    assert_followed(lambda: tensor.item(), lambda: tensor.numpy().fill(2))
    assert_followed(lambda: linear.bias.item(), lambda: linear.bias.data.add_(1))
    assert_followed(lambda: leaf.grad is None, lambda: leaf.sum().backward())
    buffer, number = bytearray(1), ctypes.c_double()
    assert_followed(lambda: buffer[0], lambda: buffer.insert(0, 1))
    assert_followed(lambda: number.value, lambda: setattr(number, "value", 1.0))
    context, local = contextvars.ContextVar("scale"), threading.local()
    assert_followed(lambda: context.get(1), lambda: context.set(2))
    assert_followed(lambda: hasattr(local, "scale"), lambda: setattr(local, "scale", 2))
    config = Config()
    reference, get_config = weakref.ref(config), functools.cache(lambda: Config())
    assert_followed(lambda: reference().scale, lambda: setattr(config, "scale", 2.0))
    assert_followed(lambda: get_config().scale, lambda: setattr(get_config(), "scale", 2.0))
    assert_followed(lambda: os.getenv("A_SCALE"), lambda: monkeypatch.setenv("A_SCALE", "1"))
    assert_followed(lambda: os.environ["A_SCALE"], lambda: monkeypatch.setenv("A_SCALE", "2"))


class Base:
    steps_of_all = 0
    width = 2

    def loss(self, x):
        return self.model(x) * self.options.scale * Base.width


@dataclasses.dataclass
class Trainer(Base):
    model: typing.Any
    options: argparse.Namespace
    history: list
    steps: int = 0

    def __call__(self, x):
        return self.step(x) if self.enabled else None

    @property
    def enabled(self):
        return self.options.scale > 0

    def step(self, x):
        return (lambda: self.loss(x))()


def test_what_a_training_loop_keeps_beside_the_model_does_not_count(monkeypatch):
    trainer = Trainer(jnp.sin, argparse.Namespace(scale=1.0, epoch=0), [])
    functions = [trainer, trainer.step, lambda x: trainer(x), lambda x: trainer.step(x)]
    before = [fingerprint(function).parts for function in functions]
    trainer.steps, trainer.options.epoch, trainer.logger = 1, 1, object()
    trainer.history.append(0.5)
    monkeypatch.setattr(Base, "steps_of_all", 1)
    assert [fingerprint(function).parts for function in functions] == before
    monkeypatch.setattr(Base, "width", 3)
    assert all(
        fingerprint(function).parts != parts for function, parts in zip(functions, before, strict=True)
    )


def test_where_the_walk_cannot_see_it_says_so_and_its_key_matches_nothing():
    proxy = weakref.proxy(Config)
    sparse, extension = torch.ones(1).to_sparse(), cffi.FFI().new("double *")
    for function, words in [
        (lambda: globals()["SCALE"], "globals"),
        (lambda: eval("SCALE"), "eval"),
        (lambda: vars(), "vars()"),
        (lambda: sys.modules[__name__].SCALE, "sys.modules"),
        (lambda: importlib.import_module(__name__).SCALE, "import_module"),
        (lambda: proxy.scale, "proxy"),
        (lambda: sparse.sum(), "PyTorch tensor"),
        (lambda: extension[0], "extension type _cffi_backend"),
    ]:
        seen = fingerprint(function)
        assert words in seen.blind_spot and seen.parts != fingerprint(function).parts
