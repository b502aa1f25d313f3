"""Private: the reader for NumPy arrays."""

import sys
from typing import Any

import numpy as np

from ..kernels.tables import DTYPE_CODES, Descriptor
from .errors import unsupported_dtype


def is_masked(value: object) -> bool:
    # NumPy loads numpy.ma on first use, and until then there is no masked array.
    masked = sys.modules.get("numpy.ma")
    return masked is not None and isinstance(value, masked.MaskedArray)


def describe(array: Any, label: str, owners: list[object]) -> Descriptor:
    if is_masked(array):
        raise TypeError(
            f"{label} is a masked array, whose mask would be ignored; pass its .data or .filled()"
        )
    if not array.dtype.isnative:
        raise ValueError(f"{label} has the wrong byte order for this machine; convert it with .astype()")
    if (code := DTYPE_CODES.get(array.dtype.name)) is None:
        raise unsupported_dtype(label, array.dtype)
    # Arithmetic on a 0-d array gives a scalar, which is good for reading.
    is_scalar = isinstance(array, np.generic)
    array = np.asarray(array)
    owners.append(array)
    address, read_only = array.__array_interface__["data"]
    return Descriptor(code, address, array.shape, array.strides, read_only or is_scalar)
