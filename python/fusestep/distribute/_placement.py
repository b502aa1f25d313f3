"""Private module: distributed variables, what they do outside `run`, and what puts them on the replicas."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from .._variables import jitted, replicas, storage
from .._variables.enums import VariableSynchronization
from .._variables.replicas import Write, current
from .._variables.values import Shape
from .._variables.variable import Variable
from ..kernels.tables import Array
from . import _devices, _rules
from ._rules import CROSS, Access, ReplicaMode
from ._signals import uninterrupted


def negative_count(variable: Variable) -> ValueError:
    return ValueError(f"{variable._label} counts an optimizer's iterations, and must not be negative")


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
    _placement: "ReplicaPlacement"
    _mirrored_mode = ReplicaMode.ON_WRITE

    @property
    def _is_mirrored(self) -> bool:
        return self._synchronization != VariableSynchronization.ON_READ

    @property
    def _mode(self) -> ReplicaMode:
        return self._mirrored_mode if self._is_mirrored else ReplicaMode.ON_READ

    def _access(self, context: bool, write: Write | None = None) -> Access:
        return _rules.look_up(self._label, self._mode, self._aggregation, context, write)

    def _initialize(self, array: Array) -> None:
        if not isinstance(placement := current.placement, ReplicaPlacement):
            raise TypeError("a distributed variable is made by fusestep.Variable(...) in a strategy's scope")
        replicas.check_backend(self._label, self._backend)
        _devices.check_storable(self._label, self._dtype)
        if self._synchronization == VariableSynchronization.NONE:
            raise ValueError(f'{self._label} is distributed, so its synchronization cannot be "none"')
        if self._dtype.kind in {"mean": "biu", "sum": "b"}.get(self._aggregation, ""):
            raise ValueError(f"{self._label} is {self._dtype}, which cannot hold a {self._aggregation}")
        if self._synchronization == VariableSynchronization.AUTO:
            self._synchronization = VariableSynchronization.ON_WRITE
        self._placement, self._lock, self._array = placement, _devices.lock, array
        replicas.note_new_state()
        if current.lazy or replicas.replica() is not None:
            placement.devices.defer(self)
        else:
            placement.devices.initialize([self])

    @property
    def _is_pending(self) -> bool:
        return isinstance(self._array, np.ndarray)

    @property
    def _copies(self) -> Any:
        """All the copies as one array, which is good only while `_devices.lock` is held."""
        _devices.check_storable(self._label, self._dtype)
        if self._is_pending:
            self._placement.devices.initialize_pending()
        return self._array

    def _host_array(self) -> Array:
        if self._access(CROSS) is Access.JOIN:
            return np.asarray(self._placement.devices.reduce(self._aggregation, self._copies))
        first = min(self._copies.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        # An accelerator's array would keep the fetched values for as long as it lives, so fetch from a copy.
        with _devices.eagerly():
            share = first.data if first.device.platform == "cpu" else first.data.copy()
        return np.asarray(share).reshape(self._shape)

    def _after(self, write: Write) -> Any:
        """The copies after a write outside `run`. Any write but `assign` donates the old ones."""
        access, devices, copies = self._access(CROSS, write), self._placement.devices, self._copies
        if self._is_count:
            storage.write(self._label, count := self._host_array().copy(), write, None)
            if count < 0:
                raise negative_count(self)
        if access is Access.SPLIT:
            (copies,) = devices.place([_shares(write.updates, devices.count)])
        elif write.op == "update" and write.coordinates is None:
            (copies,) = devices.mirror([write.updates.copy()])
        else:
            copies = devices.write_all(self._label, copies, write)
        devices.note_write(self, write)
        return copies

    def _store(self, write: Write) -> None:
        with uninterrupted():
            self._array = self._after(write)

    def _staged(self, value: Array) -> Callable[[], object]:
        jitted.before_write([self])
        with self._lock:
            return functools.partial(setattr, self, "_array", self._after(Write("update", value)))

    @property
    def device(self) -> Any:
        """The JAX device of this process's first copy."""
        self._placement.allow_single_copies(self)
        return next(iter(self._placement.devices.local.values()))

    def __copy__(self) -> Variable:
        """A new variable with the same copies. In another strategy's scope, one of that strategy."""
        replicas.refuse_in_run(f"{self._label} cannot be copied inside run(), where its value is traced")
        if current.placement not in (None, self._placement):
            make, arguments, total = self.__reduce__()
            elsewhere: Variable = make(*arguments)
            if total is not None:
                elsewhere.load(total)
            return elsewhere
        twin = Variable._over(np.zeros((), self._dtype), self._name, self._backend)
        for name in ("__class__", "_aggregation", "_lock", "_placement", "_shape", "_synchronization"):
            setattr(twin, name, getattr(self, name))
        with self._lock, _devices.eagerly():
            twin._array, twin._trainable = self._copies.copy(), self._trainable
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Variable:
        return copy.copy(self)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__.lstrip('_')} {self._name!r} shape={self._shape} dtype={self._dtype} "
            f"synchronization={self._synchronization} aggregation={self._aggregation} "
            f"replicas={self._placement.devices.count}>"
        )


class MirroredVariable(DistributedVariable):
    """A variable whose copies are always the same. A `run` that would make them differ raises."""

    __slots__ = ()


class SyncOnReadVariable(DistributedVariable):
    """Each replica writes its own copy, and reads outside `run` aggregate them."""

    __slots__ = ()


class TPUDistributedVariable(DistributedVariable):
    """The variable of a `TPUStrategy` with `use_var_policy`."""

    __slots__ = ()
    _mirrored_mode = ReplicaMode.TPU_ON_WRITE


class TPUMirroredVariable(MirroredVariable):
    """The mirrored variable of a `TPUStrategy`. It refuses every scatter."""

    __slots__ = ()
    _mirrored_mode = ReplicaMode.TPU_MIRRORED


class TPUSyncOnReadVariable(SyncOnReadVariable):
    """The variable of a `TPUStrategy` that is synchronized on read."""

    __slots__ = ()


class TPULazyDistributedVariable(TPUDistributedVariable):
    """A variable from a lazy scope of a `TPUStrategy`. It keeps the class and rules of an eager one too."""

    __slots__ = ()


class _TPULazyMirroredVariable(TPUMirroredVariable, TPULazyDistributedVariable):
    __slots__ = ()


class _TPULazySyncOnReadVariable(TPUSyncOnReadVariable, TPULazyDistributedVariable):
    __slots__ = ()


# Each family has the class of `use_var_policy`, the mirrored one and the one that is synchronized on read.
_PLAIN = DistributedVariable, MirroredVariable, SyncOnReadVariable
_TPU = TPUDistributedVariable, TPUMirroredVariable, TPUSyncOnReadVariable
_LAZY_TPU = TPULazyDistributedVariable, _TPULazyMirroredVariable, _TPULazySyncOnReadVariable


class ReplicaPlacement:
    """A strategy as its variables see it: the `replicas.Placement` of `fusestep._variables`.

    Args:
        strategy: The public object, which is only ever handed back to the user.
    """

    def __init__(
        self, strategy: Any, devices: _devices.Devices, use_var_policy: bool, tpu_rules: bool
    ) -> None:
        self.strategy, self.devices = strategy, devices
        self._use_var_policy, self._tpu_rules = use_var_policy, tpu_rules

    @contextlib.contextmanager
    def entered(self, lazy: bool = False) -> Iterator[None]:
        before = current.placement, current.lazy
        try:
            current.placement, current.lazy = self, lazy
            yield
        finally:
            current.placement, current.lazy = before

    def all_or_nothing(self) -> contextlib.AbstractContextManager[None]:
        return _devices.all_or_nothing()

    def allow_single_copies(self, variable: Variable) -> None:
        """Raises where one copy of a variable cannot be fetched."""
        if self._tpu_rules and replicas.replica() is not None:
            raise NotImplementedError(
                f"a single copy of {variable._label} cannot be fetched in a TPU computation"
            )

    def variable_class(self, synchronization: VariableSynchronization) -> type[DistributedVariable]:
        by_policy, mirrored, on_read = (_LAZY_TPU if current.lazy else _TPU) if self._tpu_rules else _PLAIN
        if self._use_var_policy:
            return by_policy
        return on_read if synchronization == VariableSynchronization.ON_READ else mirrored

    def _distribute_in_place(self, variable: Variable, on_read: bool) -> None:
        """Turns a host variable of our own into a pending one, so that references to it stay good."""
        synchronization = VariableSynchronization.ON_READ if on_read else VariableSynchronization.ON_WRITE
        variable._synchronization, variable._aggregation = synchronization, _rules.FIRST
        variable._placement, variable._lock = self, _devices.lock
        variable.__class__ = self.variable_class(synchronization)
        self.devices.defer(variable)

    def new_state(self, name: str, shape: Shape, dtype: Any, on_read: bool = False) -> Variable:
        variable = Variable._over(np.zeros(shape, jax.dtypes.canonicalize_dtype(dtype)), name, None)
        self._distribute_in_place(variable, on_read)
        return variable

    def adopt(self, count: Variable) -> Callable[[], None]:
        names = ("__class__", "_aggregation", "_array", "_dtype", "_lock", "_placement", "_synchronization")
        before = {name: getattr(count, name) for name in names}

        def restore() -> None:
            with _devices.lock:
                self.devices.pending[:] = [other for other in self.devices.pending if other is not count]
            for name, value in before.items():
                setattr(count, name, value)

        if count._array < 0:
            raise negative_count(count)
        count._array = _devices.narrowed(count._label, count._array)
        count._dtype = count._array.dtype
        self._distribute_in_place(count, on_read=False)
        return restore
