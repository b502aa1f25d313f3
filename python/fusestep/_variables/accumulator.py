"""Private module: GradientAccumulator."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np

from .. import _arrays
from .._arrays.structure import is_array
from .._engine.engine import Engine
from .._engine.locks import new_lock
from ..kernels.tables import Array, Tally
from . import replicas, values
from .reads import Reads, read_if_variable
from .slices import IndexedSlices, densify, with_float_rows
from .values import Shape


class Sums(Protocol):
    """An accumulator's state, on the host or on a strategy's replicas."""

    def add(self, grads: Sequence[Any]) -> None:
        """Each is None, IndexedSlices or a float array. Their number is the same at every call."""

    def read(self) -> list[Any]: ...

    def count(self) -> Any: ...

    def clear(self) -> None: ...


def dense_shape(label: str, grad: Any, earlier: Shape | None) -> Shape:
    """The shape of a gradient's sum, which must be that of the `earlier` gradients at its position."""
    shape: Shape | None = (grad.dense_shape or earlier) if isinstance(grad, IndexedSlices) else grad.shape
    if shape is None:
        raise ValueError(f"{label} needs a dense_shape, since its sum is dense")
    if earlier not in (None, shape):
        raise ValueError(f"{label} has shape {shape}, but earlier ones had shape {earlier}")
    return shape


class _HostSums:
    """Only the tally says which sums count, so the engine's one call makes `add` all or nothing."""

    def __init__(self, length: int, backend: str | None) -> None:
        self._backend, self._engine = backend, Engine(backend)
        self._memory: list[Array | None] = [None] * length
        self._tally = Tally(length)
        self._used_before_reset = np.zeros(length, bool)

    def _sums(self) -> list[Array | None]:
        used = self._used_before_reset | (self._tally.terms > 0)
        return [total if is_used else None for total, is_used in zip(self._memory, used, strict=True)]

    def add(self, grads: Sequence[Any]) -> None:
        sums, dense = self._sums(), list(grads)
        for position, (grad, total) in enumerate(zip(grads, sums, strict=True)):
            if grad is None:
                continue
            label = f"gradients[{position}]"
            shape = dense_shape(label, values.on_host(label, grad), None if total is None else total.shape)
            if total is None:
                total = sums[position] = np.empty(shape, values.full_precision(grad.dtype))
            if isinstance(grad, IndexedSlices):
                dense[position] = densify(label, grad, shape, total.dtype, self._backend)
        self._memory = sums
        self._engine.accumulate(
            _arrays.read_present("sums", sums), _arrays.read("gradients", dense), tally=self._tally
        )

    def _snapshot(self, total: Array, terms: int) -> Any:
        return values.copy_as(total, total.dtype, self._backend) if terms else np.zeros_like(total)

    def read(self) -> list[Any]:
        return [
            None if total is None else self._snapshot(total, terms)
            for total, terms in zip(self._sums(), self._tally.terms, strict=True)
        ]

    def count(self) -> Any:
        return self._tally.batches[0]

    def clear(self) -> None:
        self._used_before_reset |= self._tally.terms > 0
        self._tally.clear()


def _as_term(label: str, grad: Any, backend: str | None) -> Any:
    if isinstance(grad := with_float_rows(grad), IndexedSlices):
        values.as_gradient(label, grad.values)
    if grad is None or isinstance(grad, IndexedSlices):
        return grad
    if isinstance(grad, tuple) and any(isinstance(entry, Reads) for entry in grad):
        raise TypeError(f"{label} is a pair with a variable; the accumulator takes only the gradients")
    array = values.as_gradient(label, read_if_variable(grad))
    return values.convert(label, array, values.default_dtype(grad, array), backend)


class GradientAccumulator:
    """Sums lists of gradients, in float32 or for float64 gradients in float64. It does not average."""

    __slots__ = ("__weakref__", "_backend", "_length", "_lock", "_strategy", "_sums")

    def __init__(self, *, backend: str | None = None) -> None:
        Engine(backend)  # refuses a wrong name now, and not at the first call
        self._backend = backend
        self._lock = new_lock(self)
        self._strategy = replicas.current.strategy
        self._sums: Sums | None = None
        self._length = 0
        if replicas.current.trace is not None:
            replicas.current.trace.made_variables = True

    def _is_unused(self) -> bool:
        return self._sums is None

    def _state(self) -> Sums | None:
        if self._sums is None:
            replicas.watch(self, GradientAccumulator._is_unused)
        elif isinstance(self._sums, _HostSums):
            replicas.refuse_in_run("this accumulator's sums are on the host; make it in the strategy's scope")
        return self._sums

    @property
    def step(self) -> Any:
        """The number of calls since the last `reset`."""
        with self._lock:
            return np.int64(0) if (sums := self._state()) is None else sums.count()

    @property
    def gradients(self) -> list[Any]:
        """Snapshots of the sums, which are dense. None stands where only None was seen."""
        with self._lock:
            if (sums := self._state()) is None:
                raise ValueError("the accumulator has no gradients until it has been called with some")
            return sums.read()

    def __call__(self, gradients: Iterable[Any]) -> None:
        """Adds arrays, IndexedSlices or None. The first call fixes their number, and each one its shape."""
        if is_array(gradients) or isinstance(gradients, Mapping | set | Reads | IndexedSlices):
            raise TypeError(f"gradients must be a list, not {type(gradients).__name__}")
        grads = [_as_term(f"gradients[{at}]", grad, self._backend) for at, grad in enumerate(gradients)]
        with self._lock:
            if self._sums is not None and (sums := self._state()):
                if len(grads) != self._length:
                    raise ValueError(
                        f"there are {len(grads)} gradients, but earlier there were {self._length}"
                    )
                sums.add(grads)
            elif grads:
                strategy = replicas.current.strategy or self._strategy
                sums = strategy._new_sums(self._backend) if strategy else _HostSums(len(grads), self._backend)
                sums.add(grads)
                self._length, self._sums = len(grads), sums
                if replicas.current.trace is not None:
                    replicas.current.trace.on_failure(lambda: setattr(self, "_sums", None))

    def reset(self) -> None:
        """Zeroes the sums and `step`. The number and shapes of the gradients stay fixed."""
        with self._lock:
            if (sums := self._state()) is not None:
                sums.clear()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a fusestep.GradientAccumulator cannot be pickled or copied; keep its gradients")
