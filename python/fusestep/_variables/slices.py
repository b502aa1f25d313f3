"""Private module: IndexedSlices, and the checks on indices."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._arrays.sparse import Sparse, SparseRows, is_sparse, sparse_rows
from .._engine.indices import check_range
from . import narrow, storage, values
from .replicas import Write
from .values import DType, Shape, is_python


class IndexedSlices(Sparse):
    """Some rows of a tensor that is zero elsewhere, such as the gradient of an embedding table.

    Args:
        values: The rows, of shape `indices.shape + dense_shape[1:]`. They are not copied.
        indices: Their positions along axis 0, in any order. Duplicates add up.
        dense_shape: The shape of the whole tensor.
    """

    __module__ = "fusestep"  # what pickles name, so that this file may move
    __slots__ = ("_dense_shape", "_from_python", "_indices", "_values")

    def __init__(self, values: Any, indices: Any, dense_shape: Any = None) -> None:
        self._values, self._indices, self._dense_shape = _parts(values, indices, dense_shape)
        self._from_python = is_python(values)

    @property
    def values(self) -> Any:
        """The rows."""
        return self._values

    @property
    def indices(self) -> Any:
        """The rows' positions along axis 0."""
        return self._indices

    @property
    def dense_shape(self) -> Shape | None:
        """The shape of the whole tensor, if it was given."""
        return self._dense_shape

    @property
    def dtype(self) -> DType:
        """The dtype of `values`."""
        dtype: DType = self._values.dtype
        return dtype

    def _listed_rows(self, label: str) -> SparseRows:
        rows, indices = (
            values.on_host(label, part) for part in (with_float_rows(self)._values, self._indices)
        )
        if indices.ndim != 1:
            rows, indices = one_row_each(rows, indices), indices.reshape(-1)
        return SparseRows(rows, indices, self._dense_shape)

    def __neg__(self) -> "IndexedSlices":
        negated = IndexedSlices(-self._values, self._indices, self._dense_shape)
        negated._from_python = self._from_python
        return negated

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if self._dense_shape is None or copy is False:
            raise ValueError("IndexedSlices become dense only as a copy, and only with a dense_shape")
        return np.asarray(densify("IndexedSlices", self, self._dense_shape, self.dtype, None), dtype)

    def __repr__(self) -> str:
        return f"IndexedSlices({self._values!r}, {self._indices!r}, dense_shape={self._dense_shape})"


def _parts(rows: Any, indices: Any, dense_shape: Any) -> tuple[Any, Any, Shape | None]:
    shape = None if dense_shape is None else tuple(map(operator.index, dense_shape))
    if shape is not None and (not shape or min(shape) < 0):
        raise ValueError(f"dense_shape must have an axis, and no negative length, but is {shape}")
    # A scatter must be able to tell that the rows hold a variable's rounded values.
    rows = rows if isinstance(rows, narrow.CastArray) else values.as_array("values", rows)
    return rows, values.as_indices(indices), shape


def unchecked_slices(dense_shape: Shape | None, parts: Iterable[Any]) -> IndexedSlices:
    """IndexedSlices from values and indices that may be any objects, as JAX needs of a pytree."""
    slices = object.__new__(IndexedSlices)
    slices._values, slices._indices = parts
    slices._dense_shape, slices._from_python = dense_shape, False
    return slices


def with_float_rows(grad: Any) -> Any:
    """Python's ints stand for floats in a gradient, sparse as dense. Anything else is left as it is."""
    if isinstance(grad, IndexedSlices) and grad.dtype.kind in "iu" and grad._from_python:
        return IndexedSlices(grad.values.astype(np.float64), grad.indices, grad.dense_shape)
    return grad


def as_slices(label: str, grad: Any) -> Any:
    """Makes IndexedSlices of SciPy's and PyTorch's sparse gradients. Anything else is left as it is."""
    if type(grad) is np.ndarray or isinstance(grad, IndexedSlices) or not is_sparse(grad):
        return grad
    rows = sparse_rows(label, grad)
    return IndexedSlices(rows.values, rows.indices, rows.shape)


def one_row_each(rows: Any, indices: Any) -> Any:
    """The values of IndexedSlices, with one leading axis for indices of any shape."""
    if rows.shape[: indices.ndim] != indices.shape:
        raise ValueError(f"IndexedSlices have values of shape {rows.shape} for indices of {indices.shape}")
    return rows.reshape(indices.size, *rows.shape[indices.ndim :])


def coordinates_in(label: str, indices: Any, shape: Shape) -> Any:
    """`indices`, whose last axis holds leading coordinates in `shape`, as a matrix with one entry a row.

    Traced indices cannot be checked here, and are left to the variable that uses them.
    """
    if not indices.ndim:
        raise ValueError(f"the indices into {label} need a last axis, which holds the coordinates")
    if (depth := indices.shape[-1]) > len(shape):
        raise ValueError(f"{label} has shape {shape}, with too few axes to be indexed along {depth}")
    coordinates = indices.reshape(math.prod(indices.shape[:-1]), depth)
    if values.is_traced(coordinates):
        return coordinates
    for axis in range(depth):
        check_range(label, coordinates[:, axis], shape, axis)
    return np.ascontiguousarray(coordinates, np.int64)


def entries_in(label: str, indices: Any, updates: Any, shape: Shape) -> tuple[Any, Any]:
    """The coordinates, and one update for each."""
    coordinates = coordinates_in(label, indices, shape)
    part = shape[coordinates.shape[1] :]
    if updates.shape != (expected := indices.shape[:-1] + part):
        raise ValueError(
            f"the values have shape {updates.shape}, but these indices into {label}, which has shape "
            f"{shape}, need {expected}"
        )
    return coordinates, updates.reshape(len(coordinates), *part)


def check_sparse_delta(label: str, slices: object, shape: Shape) -> None:
    if not isinstance(slices, IndexedSlices):
        raise TypeError(f"sparse_delta must be a fusestep.IndexedSlices, not {type(slices).__name__}")
    if slices.dense_shape not in (None, shape):
        raise ValueError(f"the dense_shape is {slices.dense_shape}, but {label} has shape {shape}")


def rows_in(label: str, slices: IndexedSlices, shape: Shape) -> tuple[Any, Any]:
    """The coordinates and the rows of a gradient for a tensor of `shape`."""
    check_sparse_delta(label, slices, shape)
    return entries_in(label, slices.indices[..., None], slices.values, shape)


def densify(label: str, slices: IndexedSlices, shape: Shape, dtype: DType, backend: str | None) -> Any:
    coordinates, rows = (values.on_host(label, part) for part in rows_in(label, slices, shape))
    dense = np.zeros(shape, dtype)
    storage.apply(dense, Write("add", values.convert(label, rows, dtype, backend), coordinates), backend)
    return dense
