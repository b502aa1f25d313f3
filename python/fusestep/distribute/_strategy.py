"""Private module: the strategies."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from .._engine import options as _options
from .._variables import replicas
from .._variables.adam import AdamWeightDecay
from .._variables.enums import VariableAggregation, VariableSynchronization
from .._variables.reads import read_if_variable
from .._variables.slices import with_float_rows
from .._variables.values import DType, as_gradient
from .._variables.variable import Variable
from . import _collectives, _devices, _per_replica, _training, _variables
from ._cache import Cache
from ._per_replica import PerReplica
from ._program import Arguments, Traced
from ._rules import CROSS, rule_for
from ._sums import ReplicaSums
from ._trace import RunTrace, refuse_under_jax, running
from ._variables import DistributedVariable


class _Scope(threading.local):
    lazy = False


_scope = _Scope()


def _checked(devices: Iterable[Any]) -> list[Any]:
    listed = list(devices)
    for device in listed:
        if not isinstance(device, jax.Device):
            raise TypeError(f"devices must come from jax.devices(), but one is {device!r}")
    if not listed or len(set(listed)) != len(listed) or len({device.platform for device in listed}) > 1:
        raise ValueError(f"devices must be at least one, distinct and of one platform, but are {listed}")
    return listed


class Strategy:
    """What the two strategies share. Its private methods are those of `replicas.Strategy`."""

    _family = _lazy_family = _variables.PLAIN

    def __init__(self, devices: Iterable[Any] | None = None, *, use_var_policy: bool = False) -> None:
        self._use_var_policy = _options.flag("use_var_policy", use_var_policy)
        self._devices = _devices.Devices(_checked(self._default_devices() if devices is None else devices))
        self._cache = Cache()
        self._skips: weakref.WeakKeyDictionary[AdamWeightDecay, _training.Skips] = weakref.WeakKeyDictionary()

    def _default_devices(self) -> Sequence[Any]:
        return jax.devices()

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of devices, in all processes."""
        return self._devices.count

    def scope(self, *, lazy: bool = False) -> contextlib.AbstractContextManager[None]:
        """Variables, optimizers and accumulators that this thread makes in it are distributed.

        With `lazy`, initial values stay on the host until any of them is needed, and then move in one batch.
        """
        return self._entered(_options.flag("lazy", lazy))

    @contextlib.contextmanager
    def _entered(self, lazy: bool = False) -> Iterator[None]:
        before = replicas.current.strategy, _scope.lazy
        try:
            replicas.current.strategy, _scope.lazy = self, lazy
            yield
        finally:
            replicas.current.strategy, _scope.lazy = before

    def run(self, fn: Callable[..., Any], args: Sequence[Any] = ()) -> Any:
        """Runs `fn(*args)` on every replica, as one compiled program. If it raises, no variable changes.

        Each replica gets its share of the per-replica values in `args`, and all of anything else. The result
        is `fn`'s pytree, with a per-replica value for each array, number or variable.
        """
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {type(fn).__name__}")
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple or a list, not {type(args).__name__}; write args=(x,)")
        refuse_under_jax("run()")
        return self._cache.run(self, fn, Arguments(self._devices, args))

    def per_replica(self, values: Iterable[Any]) -> Any:
        """Gives each replica one of `values`: arrays of one shape, IndexedSlices, or pytrees of them.

        With several processes, each passes the values of its own replicas, or of all.
        """
        refuse_under_jax("per_replica()")
        return _per_replica.stack(self._devices, list(values))

    def local_results(self, value: Any) -> tuple[Any, ...]:
        """Snapshots of what this process's replicas have of a per-replica value, a variable or a pytree."""
        leaves, structure = jax.tree.flatten(value)
        with _devices.lock:
            columns = [self._shares(leaf) for leaf in leaves]
        shares = [
            jax.tree.unflatten(structure, [x[at] for x in columns]) for at in range(len(self._devices.local))
        ]
        return tuple(shares if running() else _per_replica.without_padding(shares))

    def reduce(self, reduce_op: str, value: Any) -> Any:
        """The "sum" or "mean" over all replicas of whatever `local_results` takes, outside `run`.

        A sum of integers keeps their dtype, and wraps around as in JAX.
        """
        aggregation = _collectives.reduction(reduce_op)
        if running():
            raise RuntimeError("reduce() is for use outside run(); use get_replica_context().all_reduce()")

        def stacked(leaf: Any) -> Any:
            found = self._stacked(leaf)
            return self.per_replica([leaf] * self._devices.count)._stacked if found is None else found

        with _devices.lock:
            return _per_replica.without_padding(
                self._devices.reduce(aggregation, jax.tree.map(stacked, value))
            )

    def _lower(self, fn: Callable[..., Any], args: Sequence[Any] = ()) -> jax.stages.Lowered:
        """The program of `run`, for inspection. With lazy variables, the devices need not be present."""
        return Traced(self, fn, Arguments(self._devices, args)).lower()

    def _stacked(self, leaf: Any) -> Any:
        """All the replicas' arrays as one, or None if they share the leaf."""
        if isinstance(leaf, PerReplica):
            return leaf._on(self._devices)
        if not isinstance(leaf, DistributedVariable):
            return None
        if leaf._strategy is not self:
            raise ValueError(f"{leaf._label} belongs to another strategy")
        return leaf._copies

    def _shares(self, leaf: Any) -> Sequence[Any]:
        if isinstance(leaf, DistributedVariable) and (trace := running()):
            self._allow_single_copies(leaf)
            copies = jax.lax.all_gather(trace.value(leaf._unwrapped), _collectives.AXIS)
            return [copies[at] for at in self._devices.local]
        if (stacked := self._stacked(leaf)) is None:
            return [read_if_variable(leaf)] * len(self._devices.local)
        return self._devices.shares(stacked)

    def _allow_single_copies(self, variable: Variable) -> None:
        """Raises where one copy of a variable cannot be fetched."""

    def _variable_class(
        self, synchronization: VariableSynchronization, aggregation: VariableAggregation
    ) -> type[DistributedVariable]:
        by_policy, mirrored, on_read = self._lazy_family if _scope.lazy else self._family
        if self._use_var_policy:
            return by_policy
        return on_read if synchronization == VariableSynchronization.ON_READ else mirrored

    def _admit(self, variable: DistributedVariable) -> None:
        """Takes a new variable of the user's to the devices, now or with the next batch."""
        if trace := running():
            trace.made_variables = True
        if trace or _scope.lazy:
            self._devices.defer(variable)
        else:
            self._devices.initialize([variable])

    def _new_counter(self, name: str) -> Variable:
        if trace := running():
            trace.made_variables = True
        return _variables.zeros(self, name, (), int)

    def _new_slot(self, variable: Variable, name: str, dtype: DType) -> Variable:
        return _variables.zeros(self, name, variable.shape, dtype)

    def _new_sums(self, backend: str | None) -> ReplicaSums:
        _variables.check_backend("the accumulator", backend)
        return ReplicaSums(self)

    def _replica(self, what: str) -> RunTrace:
        if (trace := running()) is None:
            raise RuntimeError(f"{what} works on replicas' gradients: call it inside strategy.run()")
        return trace

    def _apply_gradients(self, optimizer: AdamWeightDecay, pairs: Sequence[tuple[Any, Variable]]) -> Any:
        return _training.apply_gradients(self._replica("apply_gradients"), optimizer, pairs)

    def _all_reduce_sum(self, grads: Sequence[Any]) -> Sequence[Any]:
        self._replica("all_reduce_sum_gradients")
        arrays = [
            with_float_rows(grad)
            if _collectives.is_slices(grad)
            else as_gradient("a gradient", read_if_variable(grad))
            for grad in grads
        ]
        return list(_collectives.all_reduce(VariableAggregation.SUM, arrays))

    def _at_rest(self, variables: Sequence[Variable]) -> contextlib.AbstractContextManager[Any]:
        for variable in variables:
            if isinstance(variable, DistributedVariable):
                rule_for(variable, CROSS)
        return _devices.lock


class MirroredStrategy(Strategy):
    """Synchronous training, with a replica on each device.

    Args:
        devices: JAX devices of one platform; by default all of `jax.devices()`.
        use_var_policy: Makes every variable a plain `DistributedVariable`, with the same rules.
    """


class TPUStrategy(Strategy):
    """Like `MirroredStrategy`, with TensorFlow's rules for TPUs, which it applies on any `devices`.

    Args:
        devices: By default all TPU devices.
        use_var_policy: Makes every variable a `TPUDistributedVariable`, which allows some scatters.
    """

    _family, _lazy_family = _variables.TPU, _variables.LAZY_TPU

    def _default_devices(self) -> Sequence[Any]:
        try:
            return jax.devices("tpu")
        except RuntimeError as error:
            raise RuntimeError(
                "TPUStrategy found no TPU. To apply its rules on other devices, pass devices=jax.devices()"
            ) from error

    def _allow_single_copies(self, variable: Variable) -> None:
        if running():
            raise NotImplementedError(
                f"a single copy of {variable._label} cannot be fetched in a TPU computation"
            )
