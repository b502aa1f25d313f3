"""Private module: GradientAccumulator."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from .._arrays.sparse import is_sparse, remembers_rows, sparse_rows
from .._arrays.structure import is_array
from .._engine.engine import Engine
from .._engine.locks import new_lock
from . import replicas, values
from .reads import Reads, read_if_variable
from .slices import IndexedSlices, as_slices, with_float_rows
from .sums import HostSums, ReplicaSums


def _as_term(label: str, grad: Any, backend: str | None) -> Any:
    if remembers_rows(grad):
        grad = sparse_rows(label, grad)
    if isinstance(grad := with_float_rows(as_slices(label, grad)), IndexedSlices):
        values.as_gradient(label, grad.values)
    if grad is None or isinstance(grad, IndexedSlices):
        return grad
    if isinstance(grad, tuple) and any(isinstance(entry, Reads) for entry in grad):
        raise TypeError(f"{label} is a pair with a variable; the accumulator takes only the gradients")
    array = values.as_gradient(label, read_if_variable(grad))
    return values.convert(label, array, values.default_dtype(grad, array), backend)


class GradientAccumulator:
    """Sums lists of gradients, in float32 or for float64 gradients in float64. It does not average."""

    __slots__ = ("__weakref__", "_backend", "_length", "_lock", "_placement", "_sums")

    def __init__(self, *, backend: str | None = None) -> None:
        Engine(backend)  # refuses a wrong name now, and not at the first call
        self._backend = backend
        self._lock = new_lock(self)
        self._placement = replicas.current.placement
        self._sums: HostSums | ReplicaSums | None = None
        self._length = 0
        replicas.note_new_state()

    def _is_unused(self) -> bool:
        return self._sums is None

    def _state(self) -> HostSums | ReplicaSums | None:
        if self._sums is None:
            replicas.watch(self, GradientAccumulator._is_unused)
        elif isinstance(self._sums, HostSums):
            replicas.refuse_in_run("this accumulator's sums are on the host; make it in the strategy's scope")
        return self._sums

    @property
    def step(self) -> Any:
        """The number of calls since the last `reset`."""
        with self._lock:
            return np.int64(0) if (sums := self._state()) is None else sums.count()

    @property
    def gradients(self) -> list[Any]:
        """Snapshots of the sums, which are dense. None stands where only None was seen.

        A sum of sparse gradients remembers their rows, for an optimizer with `lazy_rows`.
        """
        with self._lock:
            if (sums := self._state()) is None:
                raise ValueError("the accumulator has no gradients until it has been called with some")
            return sums.read()

    def __call__(self, gradients: Iterable[Any]) -> None:
        """Adds arrays, IndexedSlices or None. The first call fixes their number, and each one its shape."""
        if is_array(gradients) or is_sparse(gradients) or isinstance(gradients, Mapping | set | Reads):
            raise TypeError(f"gradients must be a list, not {type(gradients).__name__}")
        listed = values.as_list("gradients", gradients)
        grads = [_as_term(f"gradients[{at}]", grad, self._backend) for at, grad in enumerate(listed)]
        with self._lock:
            if self._sums is not None and (sums := self._state()):
                if len(grads) != self._length:
                    raise ValueError(
                        f"there are {len(grads)} gradients, but earlier there were {self._length}"
                    )
                sums.add(grads)
            elif grads:
                self._start(grads)

    def _start(self, grads: list[Any]) -> None:
        sums: HostSums | ReplicaSums
        if (placement := replicas.current.placement or self._placement) is None:
            sums = HostSums(len(grads), self._backend)
        else:
            replicas.check_backend("the accumulator", self._backend)
            sums = ReplicaSums(placement)
        sums.add(grads)
        self._length, self._sums = len(grads), sums
        if (replica := replicas.replica()) is not None:
            replica.on_failure(lambda: setattr(self, "_sums", None))

    def reset(self) -> None:
        """Zeroes the sums and `step`. The number and shapes of the gradients stay fixed."""
        with self._lock:
            if (sums := self._state()) is not None:
                sums.clear()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a fusestep.GradientAccumulator cannot be pickled or copied; keep its gradients")
