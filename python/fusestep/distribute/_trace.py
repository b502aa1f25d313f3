"""Private: what variables are while JAX traces a function that uses them.

Inside `run` each is a `jax.Ref`, made at its first use. So the function is traced once, although nobody knows
beforehand which variables it will touch, and it may touch them inside JAX's own loops and conditionals.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.experimental import checkify

from .._variables import replicas, values
from .._variables.values import DType, Shape
from .._variables.variable import Variable
from .._variables.writes import Write
from . import _collectives, _devices, _indexing
from ._devices import own_share
from ._fingerprint import Fingerprint, fingerprint
from ._rules import REPLICA, Rule, rule_for

if TYPE_CHECKING:
    from ._strategy import Strategy

# JAX would reuse its trace of a jitted helper or a loop body, with the stand-ins of an earlier trace in it.
_cache_epoch = jax.make_user_context()
_epochs = itertools.count()

with jax.core.eval_context():
    _UNTRACED = jax.extend.core.get_opaque_trace_state()


def refuse_under_jax(what: str) -> None:
    if jax.extend.core.get_opaque_trace_state() != _UNTRACED:
        raise RuntimeError(
            f"{what} cannot be called inside run(), jax.jit or another JAX transformation, which would keep "
            "the variables' present values for good"
        )


class _Reusable(threading.local):
    """Outside `run` each operation compiles anew in each epoch, so one serves until a trace may be stale."""

    def __init__(self) -> None:
        self.epoch = next(_epochs)


_reusable = _Reusable()


class Trace:
    """By itself it serves `value_and_grad` outside `run`, which traces only the differentiated variables."""

    is_run = False
    made_variables = False

    def __init__(self) -> None:
        # What the variables that are being differentiated read as, by their ids.
        self.substitutes: dict[int, jax.Array] = {}
        # JAX's trace of the outermost function, as against those of its loops and transformations.
        self._own_level: object = None

    @contextlib.contextmanager
    def current(self, substitutes: dict[int, jax.Array]) -> Iterator[None]:
        before = replicas.current.trace, self.substitutes
        if is_outermost := replicas.current.trace is not self:
            self._own_level = jax.extend.core.get_opaque_trace_state()
        try:
            replicas.current.trace, self.substitutes = self, self.substitutes | substitutes
            with _cache_epoch(_reusable.epoch if is_outermost and not self.is_run else next(_epochs)):
                yield
        finally:
            replicas.current.trace, self.substitutes = before

    @property
    def _is_nested(self) -> bool:
        return bool(jax.extend.core.get_opaque_trace_state() != self._own_level)

    def view(self, variable: Variable) -> "View | None":
        if not self.is_run and self._is_nested:
            _reusable.epoch = next(_epochs)
        return View(self, variable) if self.is_run or id(variable) in self.substitutes else None

    def value(self, variable: Variable) -> jax.Array:
        return self.substitutes[id(variable)]

    def flag(self, wrong: jax.Array, error: Exception) -> None:
        raise TypeError("outside run(), an index that JAX is tracing cannot be checked; use a strategy")

    def check_range(self, label: str, coordinates: Any, shape: Shape) -> None:
        if values.is_traced(coordinates):
            self.flag(_indexing.is_out_of_range(coordinates, shape), _bad_index(label, shape))

    def watch(self, owner: Any, get: Callable[[Any], Any]) -> None:
        pass

    def on_failure(self, undo: Callable[[], None]) -> None:
        pass


def _bad_index(label: str, shape: Shape) -> IndexError:
    return IndexError(f"an index is out of range for {label}, which has shape {shape}")


class Input(NamedTuple):
    """What the program is given anew at each run: a variable, or `get(owner)` from the host."""

    owner: Any
    get: Callable[[Any], Any]
    ref: Any


class Watch(NamedTuple):
    owner: Any
    get: Callable[[Any], Any]
    seen: Fingerprint
    nested: bool


def _host_value(variable: Variable) -> Any:
    return _devices.narrowed(variable._label, variable.numpy())


class RunTrace(Trace):
    """Make it inside the `shard_map`, and trace the function one level further in."""

    is_run = True

    def __init__(self, strategy: "Strategy") -> None:
        super().__init__()
        self.strategy = strategy
        with jax.extend.core.take_current_trace() as enclosing:
            self._enclosing = enclosing
        self.inputs: dict[tuple[int, Any], Input] = {}
        self.written: set[int] = set()
        # A failed check's message gives its position here.
        self.errors: list[Exception] = []
        self.watches: list[Watch] = []
        self.undos: list[Callable[[], None]] = []
        self.afterwards: list[Callable[[], None]] = []

    def _new_ref(self, shape: Shape, dtype: Any) -> Any:
        """It belongs to the enclosing trace, and so becomes a constant of the function's jaxpr."""
        with jax.extend.core.set_current_trace(self._enclosing):
            return jax.new_ref(jnp.zeros((1, *shape), jax.dtypes.canonicalize_dtype(dtype)))

    def _input(self, owner: Any, get: Callable[[Any], Any], shape: Shape, dtype: Any) -> Any:
        if (id(owner), get) not in self.inputs:
            self.inputs[id(owner), get] = Input(owner, get, self._new_ref(shape, dtype))
        return self.inputs[id(owner), get].ref

    def _ref(self, variable: Variable) -> Any:
        if variable._strategy not in (None, self.strategy):
            raise ValueError(f"{variable._label} belongs to another strategy than the one that is running")
        # The integers of a host variable, such as an optimizer's count, are checked as they are narrowed.
        if variable._strategy is not None or variable.dtype.kind not in "iu":
            _devices.check_storable(variable._label, variable.dtype)
        return self._input(variable, _host_value, variable.shape, variable.dtype)

    def scalar(self, owner: Any, get: Callable[[Any], Any]) -> jax.Array:
        """The float `get(owner)`, as it will be at each run."""
        value: jax.Array = own_share(self._input(owner, get, (), float)[...])
        return value

    def share(self, variable: Variable) -> jax.Array:
        """This replica's copy as it is stored, with a leading axis of 1. XLA copies what it must reshape."""
        share: jax.Array = self._ref(variable)[...]
        return share

    def value(self, variable: Variable) -> jax.Array:
        found = self.substitutes.get(id(variable))
        return own_share(self.share(variable)) if found is None else found

    def check_writable(self, variable: Variable) -> None:
        if id(variable) in self.substitutes:
            raise _differentiated(variable)
        if variable._strategy is None:
            raise RuntimeError(
                f"{variable._label} was not made in the strategy's scope, so run() can only read it"
            )
        self._ref(variable)

    def store(self, variable: Variable, share: jax.Array) -> None:
        """Sets the `share`, whatever the rules say."""
        self._ref(variable)[...] = jax.lax.stop_gradient(share)
        self.written.add(id(variable))

    def flag(self, wrong: jax.Array, error: Exception) -> None:
        checkify.check(~wrong.any(), f"<fusestep error {len(self.errors)}>")
        self.errors.append(error)

    def watch(self, owner: Any, get: Callable[[Any], Any]) -> None:
        self.watches.append(Watch(owner, get, fingerprint(get(owner)), self._is_nested))

    @property
    def outdated_a_loop(self) -> bool:
        """Whether a loop's first round may have changed what its body depends on, such as an accumulator."""
        return any(x.nested and fingerprint(x.get(x.owner)).parts != x.seen.parts for x in self.watches)

    def on_failure(self, undo: Callable[[], None]) -> None:
        self.undos.append(undo)

    def undo(self) -> None:
        while self.undos:
            self.undos.pop()()

    def write(self, variable: Any, write: Write) -> None:
        self.check_writable(variable)
        old, rule = self.share(variable), rule_for(variable, REPLICA, write)
        updates, coordinates = jax.tree.map(jnp.asarray, (write.updates, write.coordinates))
        self.check_range(variable._label, write.coordinates, variable.shape)
        if write.op == "div" and values.is_traced(write.updates):
            self.flag(
                (updates == 0) & _indexing.is_real(coordinates, updates.ndim),
                ValueError(f"a divisor for {variable._label} is zero in {variable.dtype}"),
            )
        if rule is Rule.JOIN and coordinates is None:
            updates = _collectives.combine(variable.aggregation, updates)
        elif rule is Rule.JOIN:
            coordinates, updates = _collectives.combine_entries(variable.aggregation, coordinates, updates)
        self.store(variable, _indexing.written(write.op, old, updates, coordinates))


def _differentiated(variable: Variable) -> ValueError:
    return ValueError(f"{variable._label} cannot be written while value_and_grad differentiates by it")


def running() -> RunTrace | None:
    trace = replicas.current.trace
    return trace if isinstance(trace, RunTrace) else None


class View(NamedTuple):
    """A variable as a trace sees it."""

    trace: Trace
    variable: Variable

    def read(self, dtype: DType) -> Any:
        return self._cast(self.trace.value(self.variable), dtype)

    def read_slice(self, key: Any, dtype: DType) -> Any:
        parts, out_of_range = _indexing.checked_key(key, self.variable.shape)
        for wrong in out_of_range:
            self.trace.flag(wrong, _bad_index(self.variable._label, self.variable.shape))
        return self._cast(self.trace.value(self.variable)[parts], dtype)

    def gather(self, coordinates: Any, dtype: DType) -> Any:
        self.trace.check_range(self.variable._label, coordinates, self.variable.shape)
        return self._cast(_indexing.gathered(self.trace.value(self.variable), coordinates), dtype)

    def write(self, write: Write) -> None:
        if not isinstance(self.trace, RunTrace):
            raise _differentiated(self.variable)
        self.trace.write(self.variable, write)

    def _cast(self, array: jax.Array, dtype: DType) -> jax.Array:
        if dtype == self.variable.dtype:
            return array
        _devices.check_storable(f"a read of {self.variable._label}", dtype)
        return array.astype(dtype)
