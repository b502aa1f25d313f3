"""Private: a strategy's devices, and the arrays on them, which have a leading axis of replicas."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from .._variables import values
from .._variables.enums import VariableAggregation
from . import _collectives, _indexing
from ._collectives import AXIS

if TYPE_CHECKING:
    from .._variables.variable import Variable

EACH, SAME = jax.P(AXIS), jax.P()

# Covers every variable's array, which a launch may donate. It is one for all strategies, since collectives
# hang if two threads' programs reach shared devices in different orders.
lock = threading.RLock()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts off Ctrl-C, which between a donation and the storing of its results would lose the variables."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


@contextlib.contextmanager
def all_or_nothing() -> Iterator[None]:
    """For several accesses outside `run`, with no other thread's run and no Ctrl-C between them."""
    with lock, uninterrupted():
        yield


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


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _reduced(mesh: jax.sharding.Mesh, aggregation: VariableAggregation, spec: jax.P, stacked: Any) -> Any:
    def reduce(share: Any) -> Any:
        result = _collectives.all_reduce(aggregation, own_share(share))
        return result if spec == SAME else as_share(result)

    return on_each_replica(mesh, reduce, EACH, spec)(stacked)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _written(mesh: jax.sharding.Mesh, op: str, copies: jax.Array, updates: Any, coordinates: Any) -> Any:
    def write(share: jax.Array, updates: jax.Array, coordinates: jax.Array | None) -> Any:
        return _indexing.written(op, share, updates, coordinates)

    return on_each_replica(mesh, write, (EACH, SAME, SAME), EACH)(copies, updates, coordinates)


class Devices:
    """Its methods act at once, even if JAX is tracing their caller."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.count = len(devices)
        self.mesh = jax.sharding.Mesh(np.array(devices), (AXIS,))
        self.each, self.same = jax.NamedSharding(self.mesh, EACH), jax.NamedSharding(self.mesh, SAME)
        here = devices[0].client.process_index()
        # This process's replicas.
        self.local = {at: device for at, device in enumerate(devices) if device.process_index == here}
        # The variables whose array is still their initial value, in NumPy.
        self.pending: list[Variable] = []

    def place(self, stacks: Sequence[Any]) -> list[jax.Array]:
        """Takes over NumPy arrays with a row for each replica, and moves them in one batch."""
        with jax.core.eval_context():
            if len(self.local) == self.count:
                return list(jax.device_put(stacks, self.each))
            return [jax.make_array_from_callback(x.shape, self.each, x.__getitem__) for x in stacks]

    def mirror(self, arrays: Sequence[Any]) -> list[jax.Array]:
        return self.place([np.broadcast_to(array, (self.count, *array.shape)) for array in arrays])

    def initialize(self, variables: Sequence[Any]) -> None:
        """Replaces their initial values by copies."""
        arrays = self.mirror([variable._array for variable in variables])
        if len(self.local) < self.count:
            # Each process has evaluated the initializers for itself.
            with lock, jax.core.eval_context():
                arrays = _reduced(self.mesh, VariableAggregation.ONLY_FIRST_REPLICA, EACH, arrays)
        for variable, array in zip(variables, arrays, strict=True):
            variable._array = array

    def defer(self, variable: "Variable") -> None:
        with lock:
            self.pending.append(variable)

    def initialize_pending(self) -> None:
        with all_or_nothing():
            self.initialize(self.pending)
            self.pending.clear()

    def reduce(self, aggregation: VariableAggregation, stacked: Any) -> Any:
        with lock, jax.core.eval_context():
            return _reduced(self.mesh, aggregation, SAME, stacked)

    def write_all(self, op: str, copies: jax.Array, updates: Any, coordinates: Any) -> Any:
        """Donates `copies`."""
        with jax.core.eval_context():
            return _written(self.mesh, op, copies, updates.copy(), jax.tree.map(np.copy, coordinates))

    def shares(self, stacked: jax.Array) -> list[jax.Array]:
        """A new array on the device of each local replica."""
        with lock, jax.core.eval_context():
            parts = {shard.device: shard.data for shard in stacked.addressable_shards}
            return [own_share(parts[device]) for device in self.local.values()]
