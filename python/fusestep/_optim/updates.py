"""Private module: `adamw_update` and `update`, the steps whose state the caller keeps."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _arrays
from .._arrays.errors import needs_master
from .._engine import options as _options
from .._engine.arguments import KeptArguments, Signature
from .._engine.results import StepResult
from .._engine.table import BoundTable
from ..kernels.protocol import Scalar, StepOptions
from ..kernels.tables import FLOAT16, Rows
from ..rules import adamw
from ..rules._rule import Rule, checked_rule
from .grouping import groups_for

_LAST_STEP = 2**63 - 1


@functools.cache
def _signature(rule: Rule, states: int) -> Signature[BoundTable]:
    names = [slot.name for slot in rule._slots[:states]]
    return Signature("params", "grads", *names, "residual", "cast_out", optional=states + 2, sparse=1)


_UPDATE = Signature[BoundTable](
    "params", "grads", "m", "v", "v_max", "residual", "cast_out", optional=3, sparse=1
)


def _step_number(name: str, value: Any) -> int:
    return _options.integer(name, value, 1, _LAST_STEP)


def _rows(
    params: _arrays.Column, rule: Rule, hyper: Mapping[str, Any], step: Any, lr: Any, lazy_rows: bool
) -> Rows:
    """With one `step` for all the tensors, they share one count."""
    like, device = params.structure, params.tensors.device
    if _arrays.device_of(lr) and math.prod(lr.shape) == 1:
        lr = lr.reshape(())  # or it would count as one rate for each tensor, and be read on the host
    rates = _options.per_tensor(
        "lr", lr, like, lambda name, x: _options.scalar(name, x, device, _options.scheduled)
    )
    groups, group_rates = groups_for(rule, hyper, rates, like, lazy_rows)
    groups.set_rates(group_rates, device)
    if type(step) is int:
        return Rows(groups, np.array([_step_number("step", step) - 1]), np.zeros(like.length, np.int64))
    return Rows(groups, np.array(_options.per_tensor("step", step, like, _step_number), np.int64) - 1)


def _bind(
    call: KeptArguments[BoundTable],
    rule: Rule,
    hyper: Mapping[str, Any],
    options: tuple[Any, ...],
    step: Any,
    lr: Any,
) -> BoundTable:
    params, grads, *given, masters, cast_out = call.columns
    *clips, skip_nonfinite, zero_grads, lazy_rows = options
    checked = StepOptions(
        _options.clipping(*clips),
        _options.flag("skip_nonfinite", skip_nonfinite),
        _options.flag("zero_grads", zero_grads),
    )
    rows = _rows(params, rule, hyper, step, lr, _options.flag("lazy_rows", lazy_rows))
    kept = [slot for slot in rule._slots if any(slot in group.slots for group in rows.groups.groups)]
    slots = rule._slots if len(given) == len(rule._slots) else kept
    state = {slot.name: column for slot, column in zip(slots, given, strict=False)}
    if len(given) != len(slots) or any(state[slot.name] is None for slot in kept):
        names = ", ".join(slot.name for slot in kept) or "no state"
        raise TypeError(f"with these hyper-parameters {rule.__name__} takes, after grads: {names}")
    state |= {"masters": masters, "cast_out": cast_out}
    return BoundTable(call.engine, params, state, rows, checked, grads=grads)


def _update(
    signature: Signature[BoundTable],
    rule: Rule,
    arrays: tuple[Any, ...],
    hyper: tuple[tuple[str, Any], ...],
    options: tuple[Any, ...],
    step: Any,
    lr: Any,
    grad_multiplier: Scalar,
    known_norm: Scalar | None,
    backend: str | None,
) -> StepResult:
    """`options` are the three clips, `skip_nonfinite`, `zero_grads` and `lazy_rows`."""
    # The last call's table serves again if only these two numbers, the multiplier and the norm differ.
    is_plain = type(lr) is float and type(step) is int and 0 <= lr < math.inf and 0 < step <= _LAST_STEP
    lazy = options[-1] is not False and _options.flag("lazy_rows", options[-1])
    with signature.read(backend, arrays, (is_plain, hyper, options), lazy) as call:
        first, table = call.columns[0], call.bound
        if first.dtypes & 1 << FLOAT16:
            raise needs_master(first.label(first.tensors.rows["dtype"].tolist().index(FLOAT16)))
        if table is not None and is_plain:
            table.rows.restart(step - 1, lr)
        else:
            table = call.bound = _bind(call, rule, dict(hyper), options, step, lr)
        device = first.tensors.device
        if known_norm is not None:
            known_norm = _options.known_norm(known_norm, table.options.clipping, device)
        table.sparse = call.sparse
        return table.step(_options.multiplier("grad_multiplier", grad_multiplier, device), known_norm)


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
    lazy_rows: bool = False,
    backend: str | None = None,
) -> StepResult:
    """Unscales, clips and applies one AdamW step to `params`, `m` and `v`, in place.

    On a GPU, `lr`, `grad_multiplier` and `known_norm` may be there too, and the call does not wait for it.
    Each tensor argument is one array, an iterable, or nested dicts, lists and tuples of arrays. A None
    gradient leaves its parameter and moments alone. Moments are float32, or float64 for float64 parameters.
    On the CPU a gradient may be sparse: `IndexedSlices`, a SciPy sparse array or a PyTorch COO tensor.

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
        lazy_rows: A sparse gradient steps only the rows that it lists. The others neither decay nor move.
        backend: "c", "numba" or "reference", which runs or raises. None is C.
    """
    hyper = (
        ("betas", betas),
        ("eps", eps),
        ("weight_decay", weight_decay),
        ("eps_style", eps_style),
        ("amsgrad", v_max is not None),
    )
    options = clip_value, clip_tensor_norm, clip_global_norm, skip_nonfinite, zero_grads, lazy_rows
    arrays = params, grads, m, v, v_max, residual, cast_out
    return _update(_UPDATE, adamw, arrays, hyper, options, step, lr, grad_multiplier, known_norm, backend)


def update(
    rule: Rule,
    params: Any,
    grads: Any,
    *state: Any,
    step: Any = 1,
    lr: Any = 1e-3,
    grad_multiplier: Scalar = 1.0,
    clip_value: float | None = None,
    clip_tensor_norm: float | None = None,
    clip_global_norm: float | None = None,
    skip_nonfinite: bool = False,
    known_norm: Scalar | None = None,
    residual: Any = None,
    cast_out: Any = None,
    zero_grads: bool = False,
    lazy_rows: bool = False,
    backend: str | None = None,
    **hyper: Any,
) -> StepResult:
    """Unscales, clips and applies one step of any rule to `params` and `state`, in place.

    Args:
        state: The rule's states, in order, each structured like `params`. One that the hyper-parameters make
            needless is None, or is left out.
        hyper: The rule's hyper-parameters. One that is a number may also be given for each tensor.

    The other arguments are as in `adamw_update`, except that only `rules.adamw` has C and CUDA kernels.
    """
    if len(state) > len(checked_rule(rule, at_each_step=True)._slots):
        raise TypeError(f"{rule.__name__} has {len(rule._slots)} states, but {len(state)} were given")
    options = clip_value, clip_tensor_norm, clip_global_norm, skip_nonfinite, zero_grads, lazy_rows
    signature, arrays = _signature(rule, len(state)), (params, grads, *state, residual, cast_out)
    return _update(
        signature, rule, arrays, tuple(hyper.items()), options, step, lr, grad_multiplier, known_norm, backend
    )
