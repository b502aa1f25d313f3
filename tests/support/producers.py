"""The same memory as another library's array."""

import numpy as np
import torch

from fusestep.testing._floats import BF16


def as_torch(x):
    if x.dtype == BF16:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


class LegacyExporter:
    """An array that offers nothing but DLPack as it was before 1.0."""

    def __init__(self, x):
        # NumPy cannot export bfloat16.
        self._array = as_torch(x) if x.dtype == BF16 else x

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class Exporter(LegacyExporter):
    """An array that offers nothing but versioned DLPack."""

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if np.__version__.startswith("2.0."):  # Its arrays export no versions.
            return super().__dlpack__()
        return self._array.__dlpack__(max_version=max_version, copy=copy)


PRODUCERS = {"torch": as_torch, "dlpack": Exporter, "legacy dlpack": LegacyExporter}
