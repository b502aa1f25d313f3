"""Private: a GPU's memory and stream, which come from the framework that owns the caller's arrays."""

import abc
import itertools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

# One of the framework's own dense vectors.
Vector = Any
_ALIGNMENT = 128


@dataclass(frozen=True)
class Device(abc.ABC):
    """One GPU, as one framework sees it. Methods queue their work on its current stream."""

    ordinal: int
    framework: ClassVar[str]

    def __str__(self) -> str:
        return f"cuda:{self.ordinal} ({self.framework})"

    @abc.abstractmethod
    def stream(self) -> int: ...

    @abc.abstractmethod
    def capturing(self) -> bool: ...

    @abc.abstractmethod
    def empty(self, length: int, dtype: str) -> Vector:
        """The new vector may be dropped once the work on it is queued, even in a graph."""

    @abc.abstractmethod
    def address(self, vector: Vector) -> int: ...

    @abc.abstractmethod
    def fill(self, vector: Vector, value: float) -> None: ...

    @abc.abstractmethod
    def converted(self, array: Any, dtype: str) -> Vector:
        """Returns a copy of `array` as a vector of `dtype`."""

    @abc.abstractmethod
    def product(self, a: Vector, b: Vector) -> Vector: ...

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Waits for every stream."""

    @abc.abstractmethod
    def download(self, vector: Vector, into: NDArray[Any]) -> None:
        """Copies `vector` to the host, and waits for the copy."""

    @abc.abstractmethod
    def upload(self, vector: Vector, values: NDArray[Any]) -> None:
        """Copies `values` to the device, and waits until they have been read."""

    @abc.abstractmethod
    def download_later(self, vector: Vector) -> Callable[[], NDArray[Any] | None]:
        """Returns a function that gives the values once they have come, and never waits."""

    def full(self, length: int, dtype: str, value: float = 0) -> Vector:
        self.fill(vector := self.empty(length, dtype), value)
        return vector

    def refuse_capture(self, what: str, remedy: str = "") -> None:
        if self.capturing():
            raise RuntimeError(
                f"{what}, so it cannot be captured in a CUDA graph" + (f"; {remedy}" if remedy else "")
            )

    def wait(self) -> None:
        """Waits for every stream, as a graph may have been replayed on any of them."""
        self.refuse_capture("this waits for the GPU")
        self.synchronize()

    def read(self, vector: Vector, dtype: str) -> NDArray[Any]:
        self.wait()
        self.download(vector, values := np.empty(len(vector), dtype))
        return values

    def written(self, values: NDArray[Any]) -> Vector:
        """Returns a copy of `values` on the device, and waits until that copy is complete."""
        self.upload(vector := self.empty(len(values), values.dtype.name), values)
        self.wait()
        return vector


class DeviceScalar:
    """A number that lies on a GPU, as the norms of CUDA arrays do.

    `float()` waits for it. Passed back as `known_norm`, `grad_multiplier`, `scale` or `lr`, it does not wait.
    """

    __module__ = "fusestep"
    __slots__ = ("_device", "_index", "_vector")

    def __init__(self, _device: Device, _vector: Vector, _index: int = 0) -> None:
        self._device, self._vector, self._index = _device, _vector, _index

    @property
    def _address(self) -> int:
        return self._device.address(self._vector) + 8 * self._index

    def __float__(self) -> float:
        return float(self._device.read(self._vector, "float64")[self._index])

    def __bool__(self) -> bool:
        return bool(float(self))

    def __eq__(self, other: object) -> bool:
        """Compares values. By identity, `norm == math.inf` and `norm != norm` would be silently false."""
        return (
            float(self) == float(other) if isinstance(other, numbers.Real | DeviceScalar) else NotImplemented
        )

    # Rates are grouped in a dict, which must not wait.
    __hash__ = object.__hash__

    def __format__(self, format_spec: str) -> str:
        return format(float(self), format_spec)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        return f"<fusestep.DeviceScalar on {self._device}>"


def _bytes_of(array: NDArray[Any]) -> NDArray[Any]:
    """A view of the bytes of an array, which must be dense in some order of its axes."""
    return array.ravel("K").view(np.uint8)


class Twins:
    """A place on the device for each of some dense host arrays, in one allocation, and at first zeros.

    Calls write only the twins, so the host's arrays are stale until `pull`.
    """

    def __init__(self, device: Device, arrays: Sequence[NDArray[Any] | None]) -> None:
        self.device = device
        self.arrays = [array for array in arrays if array is not None]
        sizes = (-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in self.arrays)
        *offsets, end = itertools.accumulate(sizes, initial=0)
        self._offsets = dict(zip(map(id, self.arrays), offsets, strict=True))
        self._memory = device.full(end, "uint8")
        self._start = device.address(self._memory)

    def address(self, array: NDArray[Any]) -> int:
        return self._start + self._offsets[id(array)]

    def vector(self, array: NDArray[Any]) -> Vector:
        """The bytes of the array's twin."""
        offset = self._offsets[id(array)]
        return self._memory[offset : offset + array.nbytes]

    def clear(self) -> None:
        self.device.fill(self._memory, 0)

    def _pairs(self, hosts: Sequence[NDArray[Any] | None] | None) -> list[tuple[Vector, NDArray[Any]]]:
        present = self.arrays if hosts is None else [host for host in hosts if host is not None]
        return [
            (self.vector(a), _bytes_of(host)) for a, host in zip(self.arrays, present, strict=True) if a.size
        ]

    def pull(self, into: Sequence[NDArray[Any] | None] | None = None) -> None:
        """Waits, and copies the twins to their host arrays, or to others that are laid out alike."""
        self.device.wait()
        for vector, host in self._pairs(into):
            self.device.download(vector, host)

    def push(self, values: Sequence[NDArray[Any] | None] | None = None) -> None:
        """Waits, and fills the twins from their host arrays, or from others that are laid out alike."""
        self.device.wait()
        for vector, host in self._pairs(values):
            self.device.upload(vector, host)
        self.device.wait()
