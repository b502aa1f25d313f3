"""Private module: distributed variables, and what they do outside `run`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._variables import replicas, storage, values
from .._variables.enums import VariableAggregation, VariableSynchronization
from .._variables.values import DType, Shape
from .._variables.variable import Variable
from .._variables.writes import Write
from ..kernels.tables import Array
from . import _devices
from ._rules import CROSS, Rows, Rule, rule_for

if TYPE_CHECKING:
    from ._strategy import Strategy


def check_backend(label: str, backend: str | None) -> None:
    if backend not in (None, "c"):
        raise ValueError(f"{label} has backend={backend!r}, but replicas run on XLA; leave the backend out")


def _shares(total: Array, count: int) -> Array:
    """`count` rows that add up to `total`. The first takes the remainder of integers."""
    if total.dtype.kind not in "iu":
        return np.broadcast_to((total / count).astype(total.dtype), (count, *total.shape))
    wide = total.astype(f"{total.dtype.kind}8")
    remainder = np.fmod(wide, count)
    shares = np.repeat(np.asarray((wide - remainder) // count)[None], count, 0)
    shares[0] += remainder
    return shares.astype(total.dtype)


class DistributedVariable(Variable):
    """A variable with a copy on each replica. `Variable(...)` makes one in a strategy's scope.

    This class itself is the one of `use_var_policy`: it is mirrored or synchronized on read, as it was asked.
    """

    # `_array` holds the copies, or until they are made the initial value.
    __slots__ = ()
    _strategy: "Strategy"
    _on_write = Rows.ON_WRITE

    @property
    def _rows(self) -> Rows:
        return Rows.ON_READ if self._synchronization == VariableSynchronization.ON_READ else self._on_write

    def _initialize(self, array: Array) -> None:
        strategy: Any = replicas.current.strategy
        if strategy is None:
            raise TypeError("a distributed variable is made by fusestep.Variable(...) in a strategy's scope")
        check_backend(self._label, self._backend)
        _devices.check_storable(self._label, self._dtype)
        if self._synchronization == VariableSynchronization.NONE:
            raise ValueError(f'{self._label} is distributed, so its synchronization cannot be "none"')
        if self._dtype.kind in {"mean": "biu", "sum": "b"}.get(self._aggregation, ""):
            raise ValueError(f"{self._label} is {self._dtype}, which cannot hold a {self._aggregation}")
        if self._synchronization == VariableSynchronization.AUTO:
            self._synchronization = VariableSynchronization.ON_WRITE
        self._strategy, self._array = strategy, array
        strategy._admit(self)

    @property
    def _is_pending(self) -> bool:
        return isinstance(self._array, np.ndarray)

    @property
    def _copies(self) -> Any:
        """Good only while `_devices.lock` is held."""
        _devices.check_storable(self._label, self._dtype)
        if self._is_pending:
            self._strategy._devices.initialize_pending()
        return self._array

    def _host_view(self) -> Any:
        """The value across replicas. On a CPU it may be a copy's own memory."""
        if rule_for(self, CROSS) is Rule.JOIN:
            return np.asarray(self._strategy._devices.reduce(self._aggregation, self._copies))
        first = min(self._copies.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        return np.asarray(first.data).reshape(self._shape)

    def _read(self, dtype: DType) -> Any:
        return self._read_slice(..., dtype)

    def _read_slice(self, key: Any, dtype: DType) -> Any:
        if (traced := replicas.traced(self)) is not None:
            return traced.read(dtype) if key is ... else traced.read_slice(key, dtype)
        with _devices.lock:
            return values.copy_as(np.asarray(self._host_view()[key]), dtype, self._backend)

    def _gather(self, coordinates: Any, dtype: DType) -> Any:
        if (traced := replicas.traced(self)) is not None:
            return traced.gather(coordinates, dtype)
        with _devices.lock:
            return storage.gather(
                self._host_view(), values.on_host("an index", coordinates), dtype, self._backend
            )

    def _write(self, write: Write) -> None:
        if (traced := replicas.traced(self)) is not None:
            return traced.write(write)
        rule, devices = rule_for(self, CROSS, write), self._strategy._devices
        updates = values.on_host(f"the value for {self._label}", write.updates)
        coordinates = values.on_host("an index", write.coordinates)
        with _devices.lock:
            copies: jax.Array = self._copies
            with _devices.uninterrupted():
                if rule is Rule.SPLIT:
                    (copies,) = devices.place([_shares(updates, devices.count)])
                elif write.op == "update" and coordinates is None:
                    (copies,) = devices.mirror([updates.copy()])
                else:
                    copies = devices.write_all(write.op, copies, updates, coordinates)
                self._array = copies  # type: ignore[assignment]

    @property
    def device(self) -> Any:
        """The JAX device of this process's first copy."""
        self._strategy._allow_single_copies(self)
        return next(iter(self._strategy._devices.local.values()))

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__.lstrip('_')} {self._name!r} shape={self._shape} dtype={self._dtype} "
            f"synchronization={self._synchronization} aggregation={self._aggregation} "
            f"replicas={self._strategy.num_replicas_in_sync}>"
        )


class MirroredVariable(DistributedVariable):
    """Its copies are kept together by aggregating what is written."""

    __slots__ = ()


class SyncOnReadVariable(DistributedVariable):
    """Each replica writes its own copy, and reads outside `run` aggregate them."""

    __slots__ = ()


class TPUDistributedVariable(DistributedVariable):
    """The variable of a `TPUStrategy` with `use_var_policy`."""

    __slots__ = ()
    _on_write = Rows.TPU_ON_WRITE


class TPUMirroredVariable(MirroredVariable):
    """The mirrored variable of a `TPUStrategy`. It refuses every scatter."""

    __slots__ = ()
    _on_write = Rows.TPU_MIRRORED


class TPUSyncOnReadVariable(SyncOnReadVariable):
    """The variable of a `TPUStrategy` that is synchronized on read."""

    __slots__ = ()


class TPULazyDistributedVariable(TPUDistributedVariable):
    """Made in a lazy scope of a `TPUStrategy`. It is also of the class it would have had, with its rules."""

    __slots__ = ()


class _TPULazyMirroredVariable(TPUMirroredVariable, TPULazyDistributedVariable):
    __slots__ = ()


class _TPULazySyncOnReadVariable(TPUSyncOnReadVariable, TPULazyDistributedVariable):
    __slots__ = ()


# Each has the class of `use_var_policy`, the mirrored one and the one that is synchronized on read.
Family = tuple[type[DistributedVariable], ...]
PLAIN: Family = DistributedVariable, MirroredVariable, SyncOnReadVariable
TPU: Family = TPUDistributedVariable, TPUMirroredVariable, TPUSyncOnReadVariable
LAZY_TPU: Family = TPULazyDistributedVariable, _TPULazyMirroredVariable, _TPULazySyncOnReadVariable


def _distribute_in_place(variable: Variable, strategy: "Strategy", on_read: bool = False) -> None:
    """Turns a host variable of our own into a pending one, so that references to it stay good."""
    synchronization = VariableSynchronization.ON_READ if on_read else VariableSynchronization.ON_WRITE
    variable._synchronization, variable._aggregation = synchronization, VariableAggregation.ONLY_FIRST_REPLICA
    variable._strategy = strategy
    variable.__class__ = strategy._variable_class(variable._synchronization, variable._aggregation)
    strategy._devices.defer(variable)


def adopt(counter: Variable, strategy: "Strategy") -> Callable[[], None]:
    """Distributes an optimizer's count, in JAX's integers. Returns what takes that back."""
    devices, array = strategy._devices, counter._array
    modes = counter._synchronization, counter._aggregation

    def restore() -> None:
        with _devices.lock:
            devices.pending[:] = [variable for variable in devices.pending if variable is not counter]
        counter.__class__, counter._strategy = Variable, None
        counter._array, counter._dtype = array, array.dtype
        counter._synchronization, counter._aggregation = modes

    counter._array = _devices.narrowed(counter._label, array)
    counter._dtype = counter._array.dtype
    _distribute_in_place(counter, strategy)
    return restore


def zeros(strategy: "Strategy", name: str, shape: Shape, dtype: Any, on_read: bool = False) -> Variable:
    """State of an optimizer or an accumulator."""
    variable = Variable._over(np.zeros(shape, jax.dtypes.canonicalize_dtype(dtype)), name, None)
    _distribute_in_place(variable, strategy, on_read)
    return variable
