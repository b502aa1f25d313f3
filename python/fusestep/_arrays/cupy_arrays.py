"""Private: the reader for CuPy arrays, and a GPU through CuPy. Whoever has such an array has imported it."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from ..kernels.devices import Device, Vector
from ..kernels.tables import DTYPE_CODES, Array, Descriptor
from .errors import unsupported_dtype

# CuPy's pool would hand out again what each replay of a graph writes, and nothing says when a graph dies.
_IN_GRAPHS: list[Vector] = []


def _cupy() -> Any:
    return sys.modules.get("cupy")


def device_of(value: object) -> Device | None:
    array_type = getattr(_cupy(), "ndarray", None)
    if array_type is None or not isinstance(value, array_type) or _cupy().cuda.runtime.is_hip:
        return None
    return CupyDevice(value.device.id)


def describe(array: Any, label: str) -> Descriptor:
    """Reads the array's attributes, since an export through DLPack would make another stream wait."""
    if (code := DTYPE_CODES.get(array.dtype.name)) is None:
        raise unsupported_dtype(label, array.dtype)
    return Descriptor(code, array.data.ptr, array.shape, array.strides, False)


class CupyDevice(Device):
    framework = "CuPy"

    def _current(self) -> Any:
        return _cupy().cuda.Device(self.ordinal)

    def _stream(self) -> Any:
        with self._current():
            return _cupy().cuda.get_current_stream()

    def _made(self, make: Callable[[], Vector]) -> Vector:
        with self._current():
            vector = make()
        if self.capturing():
            _IN_GRAPHS.append(vector)
        return vector

    def stream(self) -> int:
        return int(self._stream().ptr)

    def capturing(self) -> bool:
        with self._current():
            stream = _cupy().cuda.get_current_stream()
            # The default stream never captures, and asking it is an error while another does.
            return bool(stream.ptr and stream.is_capturing())

    def empty(self, length: int, dtype: str) -> Vector:
        return self._made(lambda: _cupy().empty(length, dtype))

    def address(self, vector: Vector) -> int:
        return int(vector.data.ptr)

    def fill(self, vector: Vector, value: float) -> None:
        with self._current():
            vector.fill(value)

    def converted(self, array: Any, dtype: str) -> Vector:
        return self._made(lambda: array.astype(dtype).reshape(-1))

    def product(self, a: Vector, b: Vector) -> Vector:
        return self._made(lambda: a * b)

    def synchronize(self) -> None:
        self._current().synchronize()

    def download(self, vector: Vector, into: Array) -> None:
        with self._current():
            vector.get(out=into)

    def upload(self, vector: Vector, values: Array) -> None:
        with self._current():
            vector.set(values)
            self._stream().synchronize()

    def download_later(self, vector: Vector) -> Callable[[], Array | None]:
        import cupyx

        with self._current():
            pinned: Array = cupyx.empty_pinned(vector.shape, vector.dtype)
            vector.get(out=pinned, blocking=False)
            event = self._stream().record()

        def fetch() -> Array | None:
            return pinned if event.done else None

        # Dropped early, `pinned` would go back to CuPy's pool, and the copy would overwrite its next user.
        weakref.finalize(fetch, event.synchronize)
        return fetch
