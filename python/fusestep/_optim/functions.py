"""Private module: the stateless public functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _arrays
from .._arrays.errors import needs_master
from .._arrays.structure import Structure
from .._engine import options as _options
from .._engine.engine import Engine, StepColumns
from .._engine.indices import check_slices, read_indices, sliceable
from .._engine.results import StepResult
from ..kernels.protocol import Clipping, Scalar
from ..kernels.tables import DTYPE_NAMES, FLOAT16, RESULT, Array, Rows, new_records, numpy_dtype

_ONE = Structure("x", 1, single=True)


def _step_number(name: str, value: Any) -> int:
    return _options.integer(name, value, 1, 2**63 - 1)


def adamw_update(
    params: Any,
    grads: Any,
    m: Any,
    v: Any,
    *,
    step: Any,
    lr: Any = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Any = 0.01,
    eps_style: str = "torch",
    v_max: Any = None,
    grad_multiplier: Scalar = 1.0,
    clip_value: float | None = None,
    clip_tensor_norm: float | None = None,
    clip_global_norm: float | None = None,
    skip_nonfinite: bool = False,
    known_norm: Scalar | None = None,
    residual: Any = None,
    cast_out: Any = None,
    zero_grads: bool = False,
    backend: str | None = None,
) -> StepResult:
    """Unscales, clips and applies one AdamW step to `params`, `m` and `v`, in place.

    On a GPU, `lr`, `grad_multiplier` and `known_norm` may be there too, and the call does not wait for it.
    Each tensor argument is one array, an iterable or a flat dict of arrays. A None gradient leaves its
    parameter and moments alone. Moments are float32, or float64 for float64 parameters.

    Args:
        step: This step's number, from 1. Like `lr` and `weight_decay`, one value or one for each tensor.
        weight_decay: Decoupled: a weight is first multiplied by `1 - lr * weight_decay`.
        eps_style: "torch" adds `eps` to the bias-corrected root, "keras" to the uncorrected one.
        v_max: The running maxima of `v`; turns AMSGrad on.
        grad_multiplier: Applied first: a loss scale's inverse, 1 / micro-batches, or both.
        clip_value: Clamps each element, before any clip by norm.
        clip_tensor_norm: Limits each tensor's norm. A norm that is not finite skips the step.
        clip_global_norm: Likewise for the norm of all tensors; `inf` measures without clipping.
        skip_nonfinite: Skips the step if any gradient is infinite or NaN.
        known_norm: The global norm of the gradients as stored. It is trusted, and saves a pass.
        residual: The int16 low halves of bfloat16 parameters, zeros at first; None for other parameters.
        cast_out: 16-bit arrays that receive the parameters, even when the step is skipped.
        zero_grads: Zeroes the gradients, even when the step is skipped.
        backend: "c", "numba" or "reference", which runs or raises. None is C.
    """
    engine = Engine(backend)
    params_column = _arrays.read("params", params)
    like, device = params_column.structure, params_column.tensors.device
    if FLOAT16 in (dtypes := params_column.tensors.rows["dtype"].tolist()):
        raise needs_master(params_column.label(dtypes.index(FLOAT16)))
    clipping = _options.clipping(clip_value, clip_tensor_norm, clip_global_norm)
    if _arrays.device_of(lr) and math.prod(lr.shape) == 1:
        lr = lr.reshape(())  # or it would count as one rate for each tensor, and be read on the host
    groups, rates = _options.make_groups(
        _options.base_group(betas, eps, eps_style, amsgrad=v_max is not None),
        _options.per_tensor(
            "lr", lr, like, lambda name, x: _options.scalar(name, x, device, _options.scheduled)
        ),
        _options.per_tensor("weight_decay", weight_decay, like, _options.scheduled),
    )
    groups.set_rates(rates, device)
    steps_taken = np.array(_options.per_tensor("step", step, like, _step_number), np.int64) - 1
    columns = StepColumns(
        params_column,
        _arrays.read("grads", grads, like),
        _arrays.read("m", m, like),
        _arrays.read("v", v, like),
        _arrays.read_optional("v_max", v_max, like),
        _arrays.read_optional("residual", residual, like),
        _arrays.read_optional("cast_out", cast_out, like),
    )
    return engine.step(
        columns,
        rows=Rows(groups, steps_taken),
        result=new_records(RESULT, 1),
        clipping=clipping,
        skip_nonfinite=_options.flag("skip_nonfinite", skip_nonfinite),
        zero_grads=_options.flag("zero_grads", zero_grads),
        grad_multiplier=_options.scalar("grad_multiplier", grad_multiplier, device, _options.finite),
        known_norm=_options.known_norm(known_norm, clipping, device),
    )


def global_norm(grads: Any, *, backend: str | None = None) -> Scalar:
    """The 2-norm of all the tensors together, with squares summed in float64. None entries are left out."""
    return Engine(backend).norm(_arrays.read_present("grads", grads))


def accumulate(
    sums: Any, grads: Any, *, scale: Scalar = 1.0, overwrite: bool = False, backend: str | None = None
) -> Scalar:
    """Does `sums += scale * grads`, and returns the global norm of all the sums from the same pass.

    Sums are float32 or float64. With `overwrite` they count as zero first. A None gradient counts as zero.
    """
    engine = Engine(backend)
    overwrite, sums_column = _options.flag("overwrite", overwrite), _arrays.read("sums", sums)
    scale = _options.scalar("scale", scale, sums_column.tensors.device, _options.finite)
    return engine.accumulate(
        sums_column, _arrays.read("grads", grads, sums_column.structure), scale=scale, overwrite=overwrite
    )


def _clip(grads: Any, kind: str, c: float | None, backend: str | None) -> Scalar:
    clipping = Clipping(**{kind: _options.threshold("c", c) or math.inf})
    return Engine(backend).clip(_arrays.read_present("grads", grads), clipping)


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


def _output(x: Any, out: Any, code: int, allocate: Callable[[np.dtype[Any]], Array]) -> _arrays.Column:
    if out is None:
        if not isinstance(x, np.ndarray | np.generic):
            raise TypeError(f"x is a {type(x).__name__}, not a NumPy array, so out must be given")
        out = allocate(numpy_dtype(code))
    target = _arrays.read_entries("out", _ONE, (out,))
    if (found := _dtype_code(target)) != code:
        raise TypeError(f"out has dtype {DTYPE_NAMES[found]}, but dtype is {DTYPE_NAMES[code]}")
    return target


def _dtype_code(column: _arrays.Column) -> int:
    return int(column.tensors.rows["dtype"][0])


def cast(x: Any, dtype: Any, *, out: Any = None, backend: str | None = None) -> Any:
    """Copies one array into `dtype`, rounding once to nearest even.

    Returns `out`, or else a new array; input that is not NumPy's needs `out`.
    """
    engine, code = Engine(backend), _arrays.float_dtype_code(dtype)
    source = _arrays.read_entries("x", _ONE, (x,))
    target = _output(x, out, code, lambda dtype: np.empty_like(x, dtype, subok=False))
    engine.cast(source, target)
    return target.arrays[0]


def gather(x: Any, indices: Any, *, dtype: Any = None, out: Any = None, backend: str | None = None) -> Any:
    """Copies the rows `x[indices]` of one array and casts them, in one pass.

    `indices` are integers from 0, in any shape. `dtype` defaults to that of `out`, or else of `x`.
    Returns `out`, or else a new array; input that is not NumPy's needs `out`.
    """
    engine, source = Engine(backend), _arrays.read_entries("x", _ONE, (x,))
    indices, row_shape = read_indices("indices", indices), sliceable(source, 0).shape[1:]
    if dtype is None:
        code = _dtype_code(source if out is None else _arrays.read_entries("out", _ONE, (out,)))
    else:
        code = _arrays.float_dtype_code(dtype)
    target = _output(x, out, code, lambda dtype: np.empty(indices.shape + row_shape, dtype))
    if indices.ndim == 1:
        engine.gather(source, indices, target)
        return target.arrays[0]

    check_slices(target, indices, source)
    view = target.tensors.view(0)
    assert view is not None, "it was checked"
    # The indices' axes become one, which other strides may allow only in a copy.
    dense = view if view.flags.c_contiguous else np.empty(view.shape, view.dtype)
    rows = _arrays.read_entries("out", _ONE, (dense.reshape(indices.size, *row_shape),))
    if dense is view:
        engine.gather(source, indices.ravel(), target._replace(tensors=rows.tensors))
    else:
        engine.gather(source, indices.ravel(), rows)
        engine.cast(_arrays.read_entries("out", _ONE, (dense,)), target)
    return target.arrays[0]
