"""Private: what variables are while JAX traces a function that uses them.

Inside `run` each is a `jax.Ref`, made at its first use. So the function is traced once, although nobody knows
beforehand which variables it will touch, and it may touch them inside JAX's own loops and conditionals.
"""

import contextlib
import functools
import itertools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from .._variables import jitted, replicas, storage, values
from .._variables.replicas import Write
from .._variables.values import DType, Shape
from .._variables.variable import Variable
from . import _collectives, _devices, _indexing
from ._devices import own_share
from ._placement import ReplicaPlacement, negative_count
from ._rules import REPLICA, Access

# JAX would reuse its trace of a jitted helper or a loop body, with the stand-ins of an earlier trace in it.
# Its caches are keyed by this context, so each new epoch starts them empty.
_cache_epoch = jax.make_user_context()
_epochs = itertools.count()


def refuse_under_jax(what: str) -> None:
    if jitted.is_under_jax():
        raise RuntimeError(
            f"{what} cannot be called inside run(), jax.jit or another JAX transformation, which would keep "
            "the variables' present values for good"
        )


@functools.cache
def _one_check() -> Any:
    """JAX numbers each check that it traces, which would make every trace's lowered text another."""
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        trace = jax.make_jaxpr(
            lambda wrong, position: checkify.check(~wrong, "<fusestep error {}>", position)
        )
        return trace(np.False_, np.int32(0))


def error_position(error: checkify.Error) -> int | None:
    """Which of a trace's `errors` came first on any replica, or None if only the user's own checks failed."""
    return min(map(int, re.findall(r"<fusestep error (\d+)>", error.get() or "")), default=None)


class _Reusable(threading.local):
    """Outside `run` each operation compiles anew in each epoch, so one serves until a trace may be stale."""

    def __init__(self) -> None:
        self.epoch = next(_epochs)


_reusable = _Reusable()


class VariableTrace:
    """This base serves `value_and_grad` outside `run`, which traces only the differentiated variables."""

    is_run = False

    def __init__(self) -> None:
        # What the variables that are being differentiated read as. Here and below, keys are serials.
        self.substitutes: dict[int, jax.Array] = {}
        # The narrower dtypes in which an autocast scope has read each variable.
        self.rounded_reads: dict[int, set[DType]] = {}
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

    def stands_in_for(self, variable: Variable) -> bool:
        if not self.is_run and self._is_nested:
            _reusable.epoch = next(_epochs)
        return self.is_run or variable._serial in self.substitutes

    def value(self, variable: Variable) -> jax.Array:
        return self.substitutes[variable._serial]

    def read(self, variable: Variable, dtype: DType, key: Any, coordinates: Any) -> jax.Array:
        array, label, shape = self.value(variable), variable._label, variable.shape
        if coordinates is not None:
            self.check_range(label, coordinates, shape)
            array = _indexing.gathered(array, coordinates)
        elif key is not ...:
            parts, out_of_range = _indexing.checked_key(key, shape)
            for wrong in out_of_range:
                self.flag(wrong, _bad_index(label, shape))
            array = array[parts]
        if dtype == variable.dtype:
            return array
        _devices.check_storable(f"a read of {label}", dtype)
        if values.is_rounding(variable.dtype, dtype):
            self.rounded_reads.setdefault(variable._serial, set()).add(dtype)
        return array.astype(dtype)

    def write(self, variable: Variable, write: Write) -> None:
        raise _differentiated(variable)

    def flag(self, wrong: jax.Array, error: Exception) -> None:
        raise TypeError("outside run(), an index that JAX is tracing cannot be checked; use a strategy")

    def check_range(self, label: str, coordinates: Any, shape: Shape) -> None:
        if values.is_traced(coordinates):
            self.flag(_indexing.is_out_of_range(coordinates, shape), _bad_index(label, shape))


def _bad_index(label: str, shape: Shape) -> IndexError:
    return IndexError(f"an index is out of range for {label}, which has shape {shape}")


class Input(NamedTuple):
    """What the program is given anew at each run: a variable, or `get(owner)` from the host."""

    owner: Any
    get: Callable[[Any], Any]
    ref: Any
    is_setting: bool  # such as a learning rate, as against a variable


class Watch(NamedTuple):
    """A kept program holds only while `get(owner)` equals `seen`."""

    owner: Any
    get: Callable[[Any], Any]
    seen: Any
    nested: bool


def _host_value(variable: Variable) -> Any:
    return _devices.narrowed(variable._label, variable.numpy())


@functools.cache
def _as_float_array(get: Callable[[Any], float]) -> Callable[[Any], Any]:
    return lambda owner: _devices.narrowed("a rate", np.asarray(get(owner), np.float64))


class RunTrace(VariableTrace):
    """The variables of one `run`. Make it inside the `shard_map`, and trace the function one level deeper.

    With `TrainingTrace`'s methods it is a `replicas.Replica`, which says what the shared ones are for.
    """

    is_run = True

    def __init__(self, placement: ReplicaPlacement, is_kept: bool) -> None:
        super().__init__()
        self.placement, self.is_kept, self.made_state = placement, is_kept, False
        with jax.extend.core.take_current_trace() as enclosing:
            self._enclosing = enclosing
        self.inputs: dict[tuple[int, Any], Input] = {}
        self.written: set[int] = set()
        # Those of the written variables that an assignment or a scatter wrote, as against an optimizer.
        self.assigned: set[int] = set()
        self.errors: list[Exception] = []
        self.watches: list[Watch] = []
        self.launch_checks: list[Callable[[], None]] = []
        self._undos: list[Callable[[], None]] = []

    def _input(self, owner: Any, get: Callable[[Any], Any], shape: Shape, dtype: Any) -> Any:
        if (id(owner), get) not in self.inputs:
            # The reference belongs to the enclosing trace, and so becomes a constant of the function's jaxpr.
            with jax.extend.core.set_current_trace(self._enclosing):
                ref = jax.new_ref(jnp.zeros((1, *shape), jax.dtypes.canonicalize_dtype(dtype)))
            self.inputs[id(owner), get] = Input(owner, get, ref, is_setting=get is not _host_value)
        return self.inputs[id(owner), get].ref

    def _ref(self, variable: Variable) -> Any:
        if variable._placement not in (None, self.placement):
            raise ValueError(f"{variable._label} belongs to another strategy than the one that is running")
        # The integers of a host variable, such as an optimizer's count, are checked as they are narrowed.
        if variable._placement is not None or variable.dtype.kind not in "iu":
            _devices.check_storable(variable._label, variable.dtype)
        return self._input(variable, _host_value, variable.shape, variable.dtype)

    def operand(self, owner: Any, get: Callable[[Any], float]) -> jax.Array:
        value: jax.Array = own_share(self._input(owner, _as_float_array(get), (), float)[...])
        return value

    def share(self, variable: Variable) -> jax.Array:
        """This replica's copy as it is stored, with a leading axis of 1. XLA copies what it must reshape."""
        share: jax.Array = self._ref(variable)[...]
        return share

    def value(self, variable: Variable) -> jax.Array:
        found = self.substitutes.get(variable._serial)
        return own_share(self.share(variable)) if found is None else found

    def check_writable(self, variable: Variable) -> None:
        if variable._serial in self.substitutes:
            raise _differentiated(variable)
        if variable._placement is None:
            raise RuntimeError(
                f"{variable._label} was not made in the strategy's scope, so run() can only read it"
            )
        self._ref(variable)

    def store(self, variable: Variable, share: jax.Array) -> None:
        """Sets this replica's `share`, whatever the variable's aggregation."""
        self._ref(variable)[...] = jax.lax.stop_gradient(share)
        self.written.add(variable._serial)

    def flag(self, wrong: jax.Array, error: Exception) -> None:
        jax.core.eval_jaxpr(_one_check().jaxpr, _one_check().consts, wrong.any(), np.int32(len(self.errors)))
        self.errors.append(error)

    def watch(self, owner: Any, get: Callable[[Any], Any]) -> None:
        self.watches.append(Watch(owner, get, get(owner), self._is_nested))

    @property
    def outdated_a_loop(self) -> bool:
        """Whether a loop's first round may have changed what its body depends on, such as an accumulator."""
        return any(watch.nested and watch.get(watch.owner) != watch.seen for watch in self.watches)

    def on_failure(self, undo: Callable[[], None]) -> None:
        self._undos.append(undo)

    def undo(self) -> None:
        while self._undos:
            self._undos.pop()()

    def write(self, variable: Any, write: Write) -> None:
        self.check_writable(variable)
        old, access, label = self.share(variable), variable._access(REPLICA, write), variable._label
        updates, coordinates = jax.tree.map(jnp.asarray, (write.updates, write.coordinates))
        self.check_range(label, write.coordinates, variable.shape)
        if write.op == "div" and values.is_traced(write.updates):
            self.flag(
                (updates == 0) & _indexing.is_real(coordinates, updates.ndim),
                ValueError(f"a divisor for {label} is zero in {variable.dtype}"),
            )
        if access is Access.JOIN and coordinates is None:
            updates = _collectives.combine(variable.aggregation, updates)
        elif access is Access.JOIN:
            coordinates, updates = _collectives.combine_entries(variable.aggregation, coordinates, updates)
        if storage.may_wrap(variable.dtype, write.op):
            wrapped = _indexing.wraps(write.op, old, updates, coordinates)
            self.flag(wrapped, values.overflow(f"the new value of {label}", variable.dtype))
        new = _indexing.written(write.op, old, updates, coordinates)
        if variable._is_count:
            self.flag(new < 0, negative_count(variable))
            new = jnp.maximum(new, 0)  # a step later in this run must get as far as the verdict
        self.store(variable, new)
        self.assigned.add(variable._serial)


def _differentiated(variable: Variable) -> ValueError:
    return ValueError(f"{variable._label} cannot be written while value_and_grad differentiates by it")


def running() -> RunTrace | None:
    trace = replicas.current.trace
    return trace if isinstance(trace, RunTrace) else None
