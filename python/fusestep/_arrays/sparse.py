"""Private: the kinds of sparse gradient, and how each gives rows. SciPy and PyTorch are never imported."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..kernels.tables import Array
from .torch_tensors import is_tensor


class Sparse:
    """The base of fusestep's own sparse gradients."""

    __slots__ = ()

    def _listed_rows(self, label: str) -> "SparseRows":
        raise NotImplementedError


@dataclass(slots=True, eq=False)
class SparseRows(Sparse):
    """`values[k]` belongs to row `indices[k]` of a tensor that is zero elsewhere. `shape` may be None."""

    values: Any
    indices: Array
    shape: tuple[int, ...] | None

    def _listed_rows(self, label: str) -> "SparseRows":
        return self


class DenseWithRows(np.ndarray):
    """A dense sum of sparse gradients, which remembers the rows that they listed.

    Copies and the results of arithmetic remember them too, so that an averaged sum can still step lazily.
    """

    _rows: Array | None

    @staticmethod
    def of(dense: Array, rows: Array | None) -> Array:
        marked = dense.view(DenseWithRows)
        marked._rows = rows
        return marked

    def __array_finalize__(self, source: Any) -> None:
        self._rows = (
            source._rows if isinstance(source, DenseWithRows) and source.shape == self.shape else None
        )

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array.shape != self.shape:
            return array[()] if return_scalar else array
        result: Any = super().__array_wrap__(array, context, False)
        operands = context[1] if context else ()
        if rows := [x._rows for x in operands if remembers_rows(x) and x.shape == self.shape]:
            result._rows = functools.reduce(np.union1d, rows)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles hold a plain array, and so name no private class."""
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def remembers_rows(value: object) -> bool:
    return type(value) is DenseWithRows and value._rows is not None


def _remembered_rows(marked: DenseWithRows) -> SparseRows:
    """The caller may have written to other rows, so those that are not zero count as listed too."""
    dense = np.asarray(marked)
    listed = np.asarray(dense.any(axis=tuple(range(1, dense.ndim))))
    listed[marked._rows] = True
    indices = np.flatnonzero(listed)
    return SparseRows(dense[indices], indices, dense.shape)


def _is_scipy(value: object) -> bool:
    return (scipy := sys.modules.get("scipy.sparse")) is not None and bool(scipy.issparse(value))


def _scipy_rows(matrix: Any) -> SparseRows:
    """A row is listed if it has a stored element, even a zero."""
    elements = matrix.tocoo()
    indices, places = np.unique(elements.coords[0], return_inverse=True)
    values = np.zeros((len(indices), *matrix.shape[1:]), matrix.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        np.add.at(values, (places, *elements.coords[1:]), elements.data)
    return SparseRows(values, indices, tuple(matrix.shape))


def _torch_rows(label: str, tensor: Any) -> SparseRows:
    if not tensor.is_cpu:
        raise ValueError(
            f"{label} is a sparse tensor on {tensor.device}, but sparse gradients work on the CPU only; "
            "make the embedding with sparse=False, or pass .to_dense()"
        )
    # The public accessors would need a coalesced tensor, which costs more than the whole step.
    indices = tensor._indices().numpy()
    if len(indices) != 1:
        raise ValueError(
            f"{label} has {len(indices)} sparse axes, but only its rows may be sparse; pass "
            ".to_dense().to_sparse(1)"
        )
    return SparseRows(tensor._values(), indices[0], tuple(tensor.shape))


def is_sparse(value: Any) -> bool:
    return isinstance(value, Sparse) or (value.is_sparse if is_tensor(value) else _is_scipy(value))


def sparse_rows(label: str, grad: Any) -> SparseRows:
    """For a gradient that `is_sparse` or `remembers_rows`. Its rows are in any order, and may repeat."""
    if isinstance(grad, Sparse):
        return grad._listed_rows(label)
    if isinstance(grad, DenseWithRows):
        return _remembered_rows(grad)
    return _torch_rows(label, grad) if is_tensor(grad) else _scipy_rows(grad)
