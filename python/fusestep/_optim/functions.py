"""Private module: the stateless public functions."""

import dataclasses
import math
from typing import Any

import numpy as np

from .. import _arrays
from .._arrays.errors import needs_master
from .._arrays.structure import Structure
from .._engine import options as _options
from .._engine.arguments import Signature
from .._engine.engine import Engine
from .._engine.indices import check_slices, read_indices, sliceable
from .._engine.results import StepResult
from .._engine.table import BoundTable
from ..kernels.protocol import Clipping, Scalar, StepOptions
from ..kernels.tables import DTYPE_NAMES, FLOAT16, Group, Rows, numpy_dtype

_ONE = Structure("x", 1, single=True)
_LAST_STEP = 2**63 - 1
_UPDATE = Signature[BoundTable]("params", "grads", "m", "v", "v_max", "residual", "cast_out", optional=3)
_GRADS = Signature[None]("grads", none_is_empty=True)
_SUMS = Signature[None]("sums", "grads")
_CAST = Signature[None]("x", "out", structure=_ONE)


def _step_number(name: str, value: Any) -> int:
    return _options.integer(name, value, 1, _LAST_STEP)


def _rows(params: _arrays.Column, base: Group, step: Any, lr: Any, weight_decay: Any) -> Rows:
    """With one `step` for all the tensors, they share one count."""
    like, device = params.structure, params.tensors.device
    if _arrays.device_of(lr) and math.prod(lr.shape) == 1:
        lr = lr.reshape(())  # or it would count as one rate for each tensor, and be read on the host
    groups, rates = _options.make_groups(
        base,
        _options.per_tensor(
            "lr", lr, like, lambda name, x: _options.scalar(name, x, device, _options.scheduled)
        ),
        _options.per_tensor("weight_decay", weight_decay, like, _options.scheduled),
    )
    groups.set_rates(rates, device)
    if type(step) is int:
        return Rows(groups, np.array([_step_number("step", step) - 1]), np.zeros(like.length, np.int64))
    return Rows(groups, np.array(_options.per_tensor("step", step, like, _step_number), np.int64) - 1)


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
    Each tensor argument is one array, an iterable, or nested dicts, lists and tuples of arrays. A None
    gradient leaves its parameter and moments alone. Moments are float32, or float64 for float64 parameters.

    Args:
        step: This step's number, from 1. Like `lr` and `weight_decay`, one value or one for each tensor.
        weight_decay: Decoupled: a weight is first multiplied by `1 - lr * weight_decay`.
        eps_style: "torch" adds `eps` to the bias-corrected root, "keras" to the uncorrected one.
        v_max: The running maxima of `v`; turns AMSGrad on.
        grad_multiplier: Applied first: a loss scale's inverse, 1 / micro-batches, or both.
        clip_value: Clamps each element, before any clip by norm.
        clip_tensor_norm: Limits each tensor's norm. A norm that is not finite skips the step.
        clip_global_norm: Limits the norm of all the tensors together, and skips in the same way. `inf`
            measures without clipping.
        skip_nonfinite: Skips the step if any gradient is infinite or NaN.
        known_norm: The global norm of the gradients as stored. It is trusted, and saves a pass.
        residual: The int16 low halves of bfloat16 parameters, zeros at first; None for other parameters.
        cast_out: 16-bit arrays that receive the parameters, even when the step is skipped.
        zero_grads: Zeroes the gradients, even when the step is skipped.
        backend: "c", "numba" or "reference", which runs or raises. None is C.
    """
    # The last call's table serves again if only these two numbers, the multiplier and the norm differ.
    is_plain = type(lr) is float and type(step) is int and 0 <= lr < math.inf and 0 < step <= _LAST_STEP
    clips = clip_value, clip_tensor_norm, clip_global_norm
    settings = is_plain, betas, eps, weight_decay, eps_style, clips, skip_nonfinite, zero_grads
    with _UPDATE.read(backend, (params, grads, m, v, v_max, residual, cast_out), settings) as call:
        first, table = call.columns[0], call.bound
        if first.dtypes & 1 << FLOAT16:
            raise needs_master(first.label(first.tensors.rows["dtype"].tolist().index(FLOAT16)))
        if table is not None and is_plain:
            table.rows.restart(step - 1, lr)
        else:
            options = StepOptions(
                _options.clipping(*clips),
                _options.flag("skip_nonfinite", skip_nonfinite),
                _options.flag("zero_grads", zero_grads),
            )
            base = _options.base_group(betas, eps, eps_style, amsgrad=v_max is not None)
            state = dict(zip(("m", "v", "v_max", "masters", "cast_out"), call.columns[2:], strict=True))
            rows = _rows(first, base, step, lr, weight_decay)
            table = call.bound = BoundTable(call.engine, first, state, rows, options, grads=call.columns[1])
        device = first.tensors.device
        if known_norm is not None:
            known_norm = _options.known_norm(known_norm, table.options.clipping, device)
        return table.step(_options.multiplier("grad_multiplier", grad_multiplier, device), known_norm)


def global_norm(grads: Any, *, backend: str | None = None) -> Scalar:
    """The 2-norm of all the tensors together, with squares summed in float64. None entries are left out."""
    with _GRADS.read(backend, (grads,)) as call:
        return call.engine.norm(call.columns[0])


def accumulate(
    sums: Any, grads: Any, *, scale: Scalar = 1.0, overwrite: bool = False, backend: str | None = None
) -> Scalar:
    """Does `sums += scale * grads`, and returns the global norm of all the sums from the same pass.

    Sums are float32 or float64. With `overwrite` they count as zero first. A None gradient counts as zero.
    """
    with _SUMS.read(backend, (sums, grads)) as call:
        totals, terms = call.columns
        scale = _options.multiplier("scale", scale, totals.tensors.device)
        return call.engine.accumulate(totals, terms, scale, _options.flag("overwrite", overwrite))


def _clip(grads: Any, kind: str, c: float | None, backend: str | None) -> Scalar:
    clipping = Clipping(**{kind: _options.threshold("c", c) or math.inf})
    with _GRADS.read(backend, (grads,)) as call:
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
    """Only then can a function make its own output."""
    if not isinstance(x, (np.ndarray, np.generic)):
        _arrays.read_entries("x", _ONE, (x,))  # refuses what is no array at all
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
    engine, source = Engine(backend), _arrays.read_entries("x", _ONE, (x,))
    indices, row_shape = read_indices("indices", indices), sliceable(source, 0).shape[1:]
    if dtype is None:
        code = _dtype_code(source if out is None else _arrays.read_entries("out", _ONE, (out,)))
    else:
        code = _arrays.float_dtype_code(dtype)
    if out is None:
        _require_numpy(x)
        out = np.empty(indices.shape + row_shape, numpy_dtype(code))
    if _dtype_code(target := _arrays.read_entries("out", _ONE, (out,))) != code:
        raise _wrong_output(target, code)
    if indices.ndim == 1:
        engine.gather(source, indices, target)
        return out

    check_slices(target, indices, source)
    view = target.tensors.view(0)
    assert view is not None, "it was checked"
    # The indices' axes become one, which other strides may allow only in a copy.
    dense = view if view.flags.c_contiguous else np.empty(view.shape, view.dtype)
    rows = _arrays.read_entries("out", _ONE, (dense.reshape(indices.size, *row_shape),))
    if dense is view:
        engine.gather(source, indices.ravel(), dataclasses.replace(target, tensors=rows.tensors))
    else:
        engine.gather(source, indices.ravel(), rows)
        engine.cast(_arrays.read_entries("out", _ONE, (dense,)), target)
    return out
