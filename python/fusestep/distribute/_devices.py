"""Private: a strategy's devices, and the arrays on them, which have a leading axis of replicas."""

import contextlib
import functools
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._variables import jitted, storage, values
from .._variables.enums import VariableAggregation
from .._variables.replicas import Write
from .._variables.variable import Variable
from . import _collectives, _indexing
from ._collectives import AXIS, is_slices
from ._signals import uninterrupted

# An operand has a share for EACH replica along its leading axis, or is the SAME on all.
EACH, SAME = jax.P(AXIS), jax.P()

# Covers every variable's array, which a launch may donate. All strategies share it, since collectives hang
# if two threads' programs reach shared devices in different orders.
lock = threading.RLock()


@contextlib.contextmanager
def all_or_nothing() -> Iterator[None]:
    """For several accesses outside `run`, with no other thread's run and no signal handler between them."""
    with lock, uninterrupted():
        yield


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """A block whose JAX operations run at once, even if JAX is tracing the caller.

    JAX's context is entered only if need be. A signal as it exits would leave it to end in some later trace.
    """
    return jax.core.eval_context() if jitted.is_under_jax() else contextlib.nullcontext()


def check_storable(label: str, dtype: values.DType) -> None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"{label} is {dtype}, which JAX would narrow to 32 bits; choose another dtype, or set "
            "jax_enable_x64"
        )


def narrowed(label: str, array: Any) -> Any:
    """A copy of a NumPy array in the dtype that JAX would give it, if its integers fit."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    return array.copy() if dtype == array.dtype else values.convert(label, array, dtype, None)


def as_jax_array(label: str, value: Any) -> jax.Array:
    """By itself, JAX would wrap NumPy's 64-bit integers around."""
    is_numpy = isinstance(value, np.ndarray | np.generic)
    return jnp.asarray(narrowed(label, np.asarray(value)) if is_numpy else value)


def on_each_replica(mesh: jax.sharding.Mesh, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
    # With check_vma, JAX would sum the gradient of whatever the replicas share, and ask for casts in loops.
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def own_share(tree: Any) -> Any:
    return jax.tree.map(lambda array: jax.lax.squeeze(array, [0]), tree)


def as_share(tree: Any) -> Any:
    return jax.tree.map(lambda array: jax.lax.expand_dims(array, [0]), tree)


def _is_integer_sum(aggregation: VariableAggregation, leaf: Any) -> bool:
    return aggregation == VariableAggregation.SUM and not is_slices(leaf) and leaf.dtype.kind in "iu"


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _reduced(
    mesh: jax.sharding.Mesh,
    aggregation: VariableAggregation,
    axes: tuple[int, ...],
    spec: jax.P,
    stacked: Any,
) -> Any:
    def reduce_leaf(leaf: Any) -> Any:
        if is_slices(leaf):
            return _collectives.all_reduce(aggregation, leaf)
        if _is_integer_sum(aggregation, leaf):
            return jax.lax.all_gather(leaf, AXIS)  # for the host, which can sum them exactly
        return _collectives.combine(aggregation, leaf, axes)

    def reduce(share: Any) -> Any:
        result = jax.tree.map(reduce_leaf, own_share(share), is_leaf=is_slices)
        return result if spec == SAME else as_share(result)

    return on_each_replica(mesh, reduce, EACH, spec)(stacked)


def _exact_sum(stacked: Any, axes: tuple[int, ...]) -> Any:
    """Over the replicas' integers, and over `axes` of each."""
    axes = (0, *(1 + axis for axis in normalize_axis_tuple(axes, stacked.ndim - 1)))
    total = np.asarray(stacked.sum(axes, dtype=np.int64 if stacked.itemsize < 8 else object))
    if not values.fits(total, stacked.dtype):
        raise values.overflow("a sum over replicas", stacked.dtype)
    return total.astype(stacked.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _written(mesh: jax.sharding.Mesh, op: str, copies: jax.Array, updates: Any, coordinates: Any) -> Any:
    return on_each_replica(mesh, functools.partial(_indexing.written, op), (EACH, SAME, SAME), EACH)(
        copies, updates, coordinates
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _wraps(mesh: jax.sharding.Mesh, op: str, copies: jax.Array, updates: Any, coordinates: Any) -> Any:
    def wraps(*operands: Any) -> jax.Array:
        return _indexing.wraps(op, *operands).any()[None]

    return on_each_replica(mesh, wraps, (EACH, SAME, SAME), EACH)(copies, updates, coordinates)


def _digest(arrays: Sequence[Any], start: int = 0) -> int:
    return functools.reduce(lambda digest, x: zlib.crc32(np.asarray(x).tobytes(), digest), arrays, start)


class Devices:
    """Its methods act at once, even if JAX is tracing their caller."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.count = len(devices)
        self.mesh = jax.sharding.Mesh(np.array(devices), (AXIS,))
        self.each, self.same = jax.NamedSharding(self.mesh, EACH), jax.NamedSharding(self.mesh, SAME)
        here = devices[0].client.process_index()
        # This process's replicas.
        self.local = {at: device for at, device in enumerate(devices) if device.process_index == here}
        self.is_one_process = len(self.local) == self.count
        # XLA's collectives on the CPU deadlock, and then end the process, if the host queues many launches.
        self.waits_for_launches = self.count > 1 and devices[0].platform == "cpu"
        # With several processes: a digest of this one's writes to each variable outside `run`, by serial.
        self._write_digests: dict[int, int] = {}
        # The variables whose array is still their initial value, in NumPy.
        self.pending: list[Variable] = []

    def place(self, stacks: Sequence[Any]) -> list[jax.Array]:
        """Takes over NumPy arrays with a row for each replica, and moves them in one batch."""
        with eagerly():
            if self.is_one_process:
                return list(jax.device_put(stacks, self.each))
            return [jax.make_array_from_callback(x.shape, self.each, x.__getitem__) for x in stacks]

    def mirror(self, arrays: Sequence[Any]) -> list[jax.Array]:
        return self.place([np.broadcast_to(array, (self.count, *array.shape)) for array in arrays])

    def replicate(self, array: Any) -> jax.Array:
        """A snapshot of a NumPy or JAX array, whole on every device. No other process need take part."""
        array = array if isinstance(array, jax.Array) else np.array(array)
        with eagerly():
            if self.is_one_process or not getattr(array, "is_fully_addressable", True):
                return jax.device_put(array, self.same)  # type: ignore[no-any-return]
            return jax.make_array_from_callback(array.shape, self.same, lambda _: array)

    def initialize(self, variables: Sequence[Any]) -> None:
        """Replaces the variables' initial values by a copy on each replica."""
        arrays = self.mirror([variable._array for variable in variables])
        if not self.is_one_process:
            # Each process has evaluated the initializers for itself.
            with lock, eagerly():
                arrays = _reduced(self.mesh, VariableAggregation.ONLY_FIRST_REPLICA, (), EACH, arrays)
        for variable, array in zip(variables, arrays, strict=True):
            variable._array = array

    def defer(self, variable: Variable) -> None:
        with lock:
            self.pending.append(variable)

    def initialize_pending(self) -> None:
        with all_or_nothing():
            if self.pending:
                self.initialize(self.pending)
            self.pending.clear()

    def reduce(self, aggregation: VariableAggregation, stacked: Any, axes: tuple[int, ...] = ()) -> Any:
        """Aggregates a pytree over the replicas, and over `axes` of each replica's arrays."""
        for leaf in jax.tree.leaves(stacked, is_slices) if axes else ():
            if is_slices(leaf):
                raise ValueError("IndexedSlices are reduced by joining their rows, so axis must be None")
            normalize_axis_tuple(axes, leaf.ndim - 1, "axis")

        def finished(leaf: Any, result: Any) -> Any:
            is_gathered = _is_integer_sum(aggregation, leaf)
            return self.replicate(_exact_sum(np.asarray(result), axes)) if is_gathered else result

        with lock, eagerly():
            results = _reduced(self.mesh, aggregation, axes, SAME, stacked)
        return jax.tree.map(finished, stacked, results, is_leaf=is_slices)

    def write_all(self, label: str, copies: jax.Array, write: Write) -> Any:
        """The copies after the same write to each. It donates `copies`, unless it raises."""
        operands = (
            self.mesh,
            write.op,
            copies,
            np.array(write.updates),
            jax.tree.map(np.copy, write.coordinates),
        )
        with eagerly():
            if storage.may_wrap(copies.dtype, write.op) and any(
                np.asarray(shard.data).any() for shard in _wraps(*operands).addressable_shards
            ):
                raise values.overflow(f"the new value of {label}", copies.dtype)
            return _written(*operands)

    def note_write(self, variable: Variable, write: Write) -> None:
        """Notes a write outside `run`, which no other process sees, for `require_agreement`."""
        if not self.is_one_process:
            replaces = write.op == "update" and write.coordinates is None
            start = 0 if replaces else self._write_digests.get(variable._serial, 0)
            parts = [part for part in write if part is not None]
            self._write_digests[variable._serial] = _digest(parts, start)

    def require_agreement(self, variables: Sequence[Any], settings: Sequence[Any]) -> None:
        """Raises in every process unless all wrote the same to these variables, and have these settings."""
        writes = [self._write_digests.get(v._serial, 0) for v in variables if v._is_mirrored]
        (own,) = self.mirror([np.array([_digest(writes), _digest(settings)], np.uint32)])
        with eagerly():
            digests = np.asarray(_reduced(self.mesh, VariableAggregation.SUM, (), SAME, own))
        same_writes, same_settings = (digests == digests[0]).all(0)
        if not same_writes:
            raise ValueError(
                "the processes made different writes to a mirrored variable outside run(), so its copies "
                "differ; assign or load the same values in every process"
            )
        if not same_settings:
            raise ValueError("the processes have different learning rates; set the same in every process")

    def shares(self, stacked: jax.Array) -> list[jax.Array]:
        """A new array on the device of each local replica."""
        with lock, eagerly():
            parts = {shard.device: shard.data for shard in stacked.addressable_shards}
            return [own_share(parts[device]) for device in self.local.values()]
