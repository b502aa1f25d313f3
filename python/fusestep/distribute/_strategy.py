"""Private module: the strategies."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import jax

from .._engine import options as _options
from .._variables import replicas
from .._variables.reads import read_if_variable
from . import _collectives, _devices, _per_replica
from ._collectives import ReduceOp
from ._per_replica import PerReplica
from ._placement import DistributedVariable, ReplicaPlacement
from ._runner import ProgramRunner, Programs
from ._trace import refuse_under_jax, running


def _checked(devices: Iterable[Any]) -> list[Any]:
    listed = list(devices)
    for device in listed:
        if not isinstance(device, jax.Device):
            raise TypeError(f"devices must come from jax.devices(), but one is {device!r}")
    if not listed or len(set(listed)) != len(listed) or len({device.platform for device in listed}) > 1:
        raise ValueError(f"devices must be at least one, distinct and of one platform, but are {listed}")
    return listed


def _check_callable(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")


def _axes(axis: Any) -> tuple[int, ...]:
    listed = () if axis is None else axis if isinstance(axis, tuple | list) else (axis,)
    if not all(hasattr(each, "__index__") and not isinstance(each, bool) for each in listed):
        raise TypeError(f"axis must be None, an integer or a tuple of integers, not {axis!r}")
    return tuple(map(operator.index, listed))


class BaseStrategy:
    """What the two strategies share."""

    _follows_tpu_rules = False

    def __init__(self, devices: Iterable[Any] | None = None, *, use_var_policy: bool = False) -> None:
        use_var_policy = _options.flag("use_var_policy", use_var_policy)
        self._devices = _devices.Devices(_checked(self._default_devices() if devices is None else devices))
        self._placement = ReplicaPlacement(self, self._devices, use_var_policy, self._follows_tpu_rules)
        self._runner = ProgramRunner(self._placement)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a model that holds its strategy stays on that strategy, as its variables do."""
        return self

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
        return self._placement.entered(_options.flag("lazy", lazy))

    def run(
        self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Runs `fn(*args, **kwargs)` on every replica, as one program. If that raises, no variable changes.

        Each replica gets its share of the per-replica arguments, and all of any other. The result is `fn`'s
        pytree, with a per-replica value for each array, number or variable.

        Every call runs `fn`'s Python, and so sees whatever has changed. For a training loop, use `function`.
        """
        _check_callable(fn)
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple or a list, not {type(args).__name__}; write args=(x,)")
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
        return self._runner.run(fn, args, kwargs or {}, programs=None)

    def function(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """A fast `run` of `fn`, which is traced once for each signature of its arguments, as by `jax.jit`.

        Changes to variables and to an optimizer's learning rate are followed. Any other value that `fn` reads
        from Python stays as it was when `fn` was traced, so pass what changes as an argument.
        """
        _check_callable(fn)
        programs: Programs = {}

        @functools.wraps(fn, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            return self._runner.run(fn, args, kwargs, programs)

        return call

    def per_replica(self, values: Iterable[Any]) -> Any:
        """Gives each replica one of `values`: arrays of one shape, IndexedSlices, or pytrees of them.

        With several processes, each passes the values of its own replicas, or of all.
        """
        refuse_under_jax("per_replica()")
        return _per_replica.stack(self._devices, list(values))

    def local_results(self, value: Any) -> tuple[Any, ...]:
        """Snapshots of what this process's replicas have of a per-replica value, a variable or a pytree."""
        leaves, structure = jax.tree.flatten(value)
        leaves = [x if isinstance(x, DistributedVariable) else read_if_variable(x) for x in leaves]
        with _devices.lock:
            columns = [self._shares(leaf) for leaf in leaves]
        shares = [
            jax.tree.unflatten(structure, [x[at] for x in columns]) for at in range(len(self._devices.local))
        ]
        return tuple(shares if running() else _per_replica.without_padding(shares))

    def reduce(self, reduce_op: ReduceOp | str, value: Any, axis: int | Sequence[int] | None = None) -> Any:
        """The sum or the mean over all replicas of whatever `local_results` takes, outside `run`.

        A sum of integers keeps their dtype, and raises if that cannot hold it.

        Args:
            axis: Axes of each replica's array to reduce as well, such as 0 for the examples of a batch.
        """
        aggregation, axes = _collectives.reduction(reduce_op), _axes(axis)
        if running():
            raise RuntimeError("reduce() is for use outside run(); use get_replica_context().all_reduce()")

        def distributed(leaf: Any) -> Any:
            is_distributed = isinstance(leaf, PerReplica | DistributedVariable)
            return leaf if is_distributed else self.per_replica([leaf] * self._devices.count)

        tree = jax.tree.map(distributed, value)
        with _devices.lock:
            reduced = self._devices.reduce(aggregation, jax.tree.map(self._stacked, tree), axes)
        return _per_replica.without_padding(reduced)

    def _stacked(self, leaf: Any) -> Any:
        """All the replicas' arrays as one, or None if they share the leaf."""
        if isinstance(leaf, PerReplica):
            return leaf._on(self._devices)
        if not isinstance(leaf, DistributedVariable):
            return None
        if leaf._placement is not self._placement:
            raise ValueError(f"{leaf._label} belongs to another strategy")
        return leaf._copies

    def _shares(self, leaf: Any) -> Sequence[Any]:
        if isinstance(leaf, DistributedVariable) and (trace := running()):
            self._placement.allow_single_copies(leaf)
            copies = jax.lax.all_gather(trace.value(leaf._unwrapped), _collectives.AXIS)
            return [copies[at] for at in self._devices.local]
        if (stacked := self._stacked(leaf)) is None:
            return [leaf] * len(self._devices.local)
        return self._devices.shares(stacked)


class MirroredStrategy(BaseStrategy):
    """Synchronous training, with a replica on each device.

    Args:
        devices: JAX devices of one platform; by default all of `jax.devices()`.
        use_var_policy: Makes every variable a plain `DistributedVariable`, with the same rules.
    """


class TPUStrategy(BaseStrategy):
    """Like `MirroredStrategy`, with TensorFlow's rules for TPUs, which it applies on any `devices`.

    Args:
        devices: By default all TPU devices.
        use_var_policy: Makes every variable a `TPUDistributedVariable`, which allows some scatters.
    """

    _follows_tpu_rules = True

    def _default_devices(self) -> Sequence[Any]:
        try:
            return jax.devices("tpu")
        except RuntimeError as error:
            raise RuntimeError(
                "TPUStrategy found no TPU. To apply its rules on other devices, pass devices=jax.devices()"
            ) from error


def get_strategy() -> BaseStrategy | None:
    """The strategy whose `scope` or `run` this thread is in, or None."""
    placement = replicas.current.placement
    return placement.strategy if isinstance(placement, ReplicaPlacement) else None
