"""Private: a GPU through PyTorch, whose allocator knows about streams and graphs."""

import sys
from collections.abc import Callable
from typing import Any

from ..kernels.devices import Device, Vector
from ..kernels.tables import Array


def _torch() -> Any:
    return sys.modules["torch"]


class TorchDevice(Device):
    framework = "PyTorch"
    kind = "cuda"

    def stream(self) -> int:
        return int(_torch().cuda.current_stream(self.ordinal).cuda_stream)

    def capturing(self) -> bool:
        with _torch().cuda.device(self.ordinal):
            return bool(_torch().cuda.is_current_stream_capturing())

    def empty(self, length: int, dtype: str) -> Vector:
        torch = _torch()
        return torch.empty(length, dtype=getattr(torch, dtype), device=torch.device(self.kind, self.ordinal))

    def address(self, vector: Vector) -> int:
        return int(vector.data_ptr())

    def fill(self, vector: Vector, value: float) -> None:
        # Only inference mode may write both ordinary tensors and those made in inference mode.
        with _torch().inference_mode():
            vector.fill_(value)

    def converted(self, array: Any, dtype: str) -> Vector:
        return array.detach().reshape(-1).to(getattr(_torch(), dtype), copy=True)

    def product(self, a: Vector, b: Vector) -> Vector:
        return a * b

    def synchronize(self) -> None:
        _torch().cuda.synchronize(self.ordinal)

    def download(self, vector: Vector, into: Array) -> None:
        _torch().from_numpy(into).copy_(vector)

    def upload(self, vector: Vector, values: Array) -> None:
        with _torch().inference_mode():
            vector.copy_(_torch().from_numpy(values))

    def download_later(self, vector: Vector) -> Callable[[], Array | None]:
        pinned = vector.to("cpu", non_blocking=True)
        event = _torch().cuda.current_stream(self.ordinal).record_event()
        return lambda: pinned.numpy() if event.query() else None
