"""Private: indices along a tensor's first axis, as the back ends want them."""

from typing import Any

import numpy as np

from .._arrays import Column
from .._arrays.numpy_arrays import is_masked
from ..kernels.tables import Array, Descriptor

_INT64 = np.dtype(np.int64)


def as_integers(name: str, value: Any, *, any_empty: bool = False) -> Array:
    """An empty list has no dtype of its own. With `any_empty`, that of an empty array is ignored too."""
    if is_masked(value):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored")
    try:
        given = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be an array of integers on the CPU ({error})") from None
    if given.dtype.kind in "iu":
        return given if given.dtype.isnative else given.astype(given.dtype.newbyteorder("="))
    if given.size or (hasattr(value, "dtype") and not any_empty):
        raise TypeError(f"{name} must be integers, not {given.dtype}")
    return given.astype(np.int32)


def read_indices(name: str, value: Any) -> Array:
    """A dense int64 copy, so that nothing can change it between its check and its use."""
    if type(value) is np.ndarray and value.dtype is _INT64:
        return value.copy()
    given = as_integers(name, value)
    if given.dtype.kind == "u" and given.size and (largest := int(given.max())) >= 2**63:
        raise IndexError(f"{name} holds {largest}, which is out of range")
    return np.array(given, np.int64, order="C")


def sliceable(column: Column, row: int) -> Descriptor:
    if (tensor := column.tensors[row]) is None:
        raise TypeError(f"{column.label(row)} must be an array, not None")
    if not tensor.shape:
        raise ValueError(f"{column.label(row)} has no axis to index")
    return tensor


def check_range(label: str, indices: Array, shape: tuple[int, ...], axis: int = 0) -> None:
    """That `indices` all lie along `axis` of the tensor `label`. A negative one does not wrap around."""
    if indices.size and (indices.min() < 0 or indices.max() >= shape[axis]):
        index = indices[(indices < 0) | (indices >= shape[axis])][0]
        raise IndexError(
            f"index {index} is out of range for {label}, whose axis {axis} has length {shape[axis]}"
        )


def check_slices(slices: Column, indices: Array, whole: Column, row: int = 0) -> None:
    """That there is a slice of `whole` for each index. A back end cannot see how many indices there are."""
    shape = sliceable(whole, row).shape
    expected = indices.shape + shape[1:]
    if (tensor := slices.tensors[row]) is None:
        raise TypeError(f"{slices.label(row)} must be an array, not None")
    if tensor.shape != expected:
        raise ValueError(
            f"{slices.label(row)} has shape {tensor.shape}, but indices of shape {indices.shape} into "
            f"{whole.label(row)} need {expected}"
        )
    check_range(whole.label(row), indices, shape)
