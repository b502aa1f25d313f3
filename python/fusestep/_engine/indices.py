"""Private: indices along a tensor's first axis, as the back ends want them."""

from typing import Any

import numpy as np

from .._arrays import Column
from .._arrays.numpy_arrays import is_masked
from ..kernels.tables import Array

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


def sliceable_shape(column: Column) -> tuple[int, ...]:
    """The shape of the column's one tensor, which must have an axis."""
    if not (shape := column.descriptor(0).shape):
        raise ValueError(f"{column.label(0)} has no axis to index")
    return shape


def check_range(label: str, indices: Array, shape: tuple[int, ...], axis: int = 0) -> None:
    """Checks that `indices` lie along `axis` of the tensor `label`. A negative one does not wrap around."""
    if indices.size and (indices.min() < 0 or indices.max() >= shape[axis]):
        index = indices[(indices < 0) | (indices >= shape[axis])][0]
        raise IndexError(
            f"index {index} is out of range for {label}, whose axis {axis} has length {shape[axis]}"
        )


def check_slices(slices: Column, indices: Array, whole: Column) -> None:
    """Checks that `slices` has a slice of `whole` for each index. A back end cannot count the indices."""
    shape, given = sliceable_shape(whole), slices.descriptor(0).shape
    if given != (expected := indices.shape + shape[1:]):
        raise ValueError(
            f"{slices.label(0)} has shape {given}, but indices of shape {indices.shape} into "
            f"{whole.label(0)} need {expected}"
        )
    check_range(whole.label(0), indices, shape)
