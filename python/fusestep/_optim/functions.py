"""Private module: the stateless public functions, other than the updates."""

import dataclasses
import math
from typing import Any

import numpy as np

from .. import _arrays
from .._engine import options as _options
from .._engine.arguments import Signature
from .._engine.engine import Engine
from .._engine.indices import check_slices, read_indices, sliceable_shape
from .._engine.sparse import indices_of
from ..kernels.protocol import Clipping, Scalar
from ..kernels.tables import DTYPE_NAMES, numpy_dtype

_NORM = Signature[None]("grads", none_is_empty=True, sparse=0)
_CLIP = Signature[None]("grads", none_is_empty=True)
_SUMS = Signature[None]("sums", "grads", sparse=1)
_CAST = Signature[None]("x", "out", single=True)


def global_norm(grads: Any, *, backend: str | None = None) -> Scalar:
    """The 2-norm of all the tensors together, with squares summed in float64. None entries are left out.

    A sparse gradient has the norm of its dense form, so its repeated rows are summed first.
    """
    with _NORM.read(backend, (grads,)) as call:
        return call.engine.norm(call.columns[0])


def accumulate(
    sums: Any, grads: Any, *, scale: Scalar = 1.0, overwrite: bool = False, backend: str | None = None
) -> Scalar:
    """Does `sums += scale * grads`, and returns the global norm of all the sums from the same pass.

    Sums are float32 or float64. With `overwrite` they count as zero first. A None gradient counts as zero.
    A gradient may be sparse, but its sum is dense, and the call passes over all of it.
    """
    with _SUMS.read(backend, (sums, grads)) as call:
        totals, terms = call.columns
        scale = _options.multiplier("scale", scale, totals.tensors.device)
        overwrite = _options.flag("overwrite", overwrite)
        return call.engine.accumulate(totals, terms, scale, overwrite, None, indices_of(call.sparse))


def _clip(grads: Any, kind: str, c: float | None, backend: str | None) -> Scalar:
    clipping = Clipping(**{kind: _options.threshold("c", c) or math.inf})
    with _CLIP.read(backend, (grads,)) as call:
        return call.engine.clip(call.columns[0], clipping)


def clip_by_value_(grads: Any, c: float | None, *, backend: str | None = None) -> None:
    """Clamps every element to [-c, c], in place. NaN stays."""
    _clip(grads, "value", c, backend)


def clip_by_norm_(grads: Any, c: float | None, *, backend: str | None = None) -> None:
    """Scales each tensor whose norm is above `c` down to it, in place. A non-finite norm leaves NaN."""
    _clip(grads, "tensor_norm", c, backend)


def clip_by_global_norm_(grads: Any, c: float | None, *, backend: str | None = None) -> Scalar:
    """Scales all tensors by one factor, in place, so that their global norm is at most `c`.

    Returns the norm before. If it is not finite, every element becomes NaN.
    """
    return _clip(grads, "global_norm", c, backend)


def _require_numpy(x: Any) -> None:
    """A function can allocate its own output only for NumPy input."""
    if not isinstance(x, (np.ndarray, np.generic)):
        _arrays.read_one("x", x)  # refuses what is no array at all
        raise TypeError(f"x is a {type(x).__name__}, not a NumPy array, so out must be given")


def _dtype_code(column: _arrays.Column) -> int:
    return column.dtypes.bit_length() - 1


def _wrong_output(out: _arrays.Column, code: int) -> TypeError:
    return TypeError(f"out has dtype {DTYPE_NAMES[_dtype_code(out)]}, but dtype is {DTYPE_NAMES[code]}")


def cast(x: Any, dtype: Any, *, out: Any = None, backend: str | None = None) -> Any:
    """Copies one array into `dtype`, rounding once to nearest even.

    Returns `out`, or else a new array; input that is not NumPy's needs `out`.
    """
    code = _arrays.float_dtype_code(dtype)
    if out is None:
        _require_numpy(x)
        out = np.empty_like(x, numpy_dtype(code), subok=False)
    with _CAST.read(backend, (x, out)) as call:
        source, target = call.columns
        if target.dtypes != 1 << code:
            raise _wrong_output(target, code)
        call.engine.cast(source, target)
    return out


def gather(x: Any, indices: Any, *, dtype: Any = None, out: Any = None, backend: str | None = None) -> Any:
    """Copies the rows `x[indices]` of one array and casts them, in one pass.

    `indices` are integers from 0, in any shape. `dtype` defaults to that of `out`, or else of `x`.
    Returns `out`, or else a new array; input that is not NumPy's needs `out`.
    """
    engine, source = Engine(backend), _arrays.read_one("x", x)
    indices, row_shape = read_indices("indices", indices), sliceable_shape(source)[1:]
    if dtype is None:
        code = _dtype_code(source if out is None else _arrays.read_one("out", out))
    else:
        code = _arrays.float_dtype_code(dtype)
    if out is None:
        _require_numpy(x)
        out = np.empty(indices.shape + row_shape, numpy_dtype(code))
    if _dtype_code(target := _arrays.read_one("out", out)) != code:
        raise _wrong_output(target, code)
    if indices.ndim == 1:
        engine.gather(source, indices, target)
        return out

    check_slices(target, indices, source)
    view = target.tensors.view(0)
    assert view is not None, "it was checked"
    # The indices' axes become one, which other strides may allow only in a copy.
    dense = view if view.flags.c_contiguous else np.empty(view.shape, view.dtype)
    rows = _arrays.read_one("out", dense.reshape(indices.size, *row_shape))
    if dense is view:
        engine.gather(source, indices.ravel(), dataclasses.replace(target, tensors=rows.tensors))
    else:
        engine.gather(source, indices.ravel(), rows)
        engine.cast(_arrays.read_one("out", dense), target)
    return out
