"""Private: fills in the C ABI's structs and makes its calls, for the CPU's library and for CUDA's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..library import ffi, load
from ..protocol import Clipping, Context, Refusal, Status, Step
from ..tables import GROUP, ROW, TENSOR, Array, Tensors


def new_struct(name: str, **fields: object) -> Any:
    return ffi.new(f"{name} *", {"size": ffi.sizeof(name), **fields})


def refusal(status: int, fault: Any) -> Refusal:
    field, other_field = (
        ffi.string(name).decode() if name else "" for name in (fault.field, fault.other_field)
    )
    return Refusal(Status(status), field, fault.index, other_field, fault.other_index, fault.dtypes)


def buffer_of(ctype: str, array: Array) -> Any:
    return ffi.from_buffer(f"{ctype}[]", array)


def table(name: str, **columns: Tensors | None) -> Any:
    """The arguments of a call, with its columns set. They must outlive it."""
    args = new_struct(name, stride=TENSOR.itemsize, count=len(next(iter(columns.values())) or ()))
    for field, column in columns.items():
        if column is not None:
            setattr(args, field, buffer_of("fusestep_tensor", column.rows))
    return args


def _clip_flags(clipping: Clipping) -> int:
    lib = load()
    flags = lib.FUSESTEP_CLIP_VALUE, lib.FUSESTEP_CLIP_TENSOR_NORM, lib.FUSESTEP_CLIP_GLOBAL_NORM
    return sum(flag for flag, threshold in zip(flags, clipping, strict=True) if threshold is not None)


def threshold(value: float | None) -> float:
    """A clip's threshold as C takes it. C refuses the 0 that the variable API allows, so 0 is rounded up."""
    return 0.0 if value is None else value or math.ulp(0)


def step_args(step: Step) -> Any:
    """All but the scalars, the result and the measures, which lie wherever the tensors do."""
    lib, groups = load(), step.rows.groups
    args = table(
        "fusestep_adamw_args",
        params=step.params,
        grads=step.grads,
        m=step.m,
        v=step.v,
        v_max=step.v_max,
        masters=step.masters,
        cast_out=step.cast_out,
        m_scales=step.m_scales,
        v_scales=step.v_scales,
        v_max_scales=step.v_max_scales,
    )
    args.flags = (
        _clip_flags(step.clipping)
        | lib.FUSESTEP_SKIP_NONFINITE * step.skip_nonfinite
        | lib.FUSESTEP_ZERO_GRADS * step.zero_grads
        | lib.FUSESTEP_FLOAT_STEPS * step.rows.float_counts
        | lib.FUSESTEP_COMPACT * step.compact
    )
    args.rows, args.row_stride = buffer_of("fusestep_row", step.rows.records), ROW.itemsize
    args.groups, args.group_stride = buffer_of("fusestep_group", groups.records), GROUP.itemsize
    args.group_count = len(groups.records)
    args.max_value, args.max_norm = map(threshold, (step.clipping.value, step.clipping.max_norm))
    return args


def step_phases(step: Step) -> tuple[int, int]:
    """Those before `step.reduce`, and those after."""
    lib = load()
    before = lib.FUSESTEP_PLAN | (0 if step.is_measured else lib.FUSESTEP_MEASURE)
    after = lib.FUSESTEP_DECIDE | lib.FUSESTEP_APPLY
    return before, after


def clip_args(tensors: Tensors, clipping: Clipping) -> Any:
    args = table("fusestep_clip_args", tensors=tensors)
    args.flags = _clip_flags(clipping)
    args.threshold = threshold(clipping.max_norm if clipping.value is None else clipping.value)
    return args


def cast_args(*columns: Tensors | None) -> Any:
    fields = "sources", "targets", "source_masters", "target_masters", "source_scales", "target_scales"
    return table("fusestep_cast_args", **dict(zip(fields, columns, strict=True)))


def call(
    lib: Any,
    context: Context,
    native: Any,
    function: Callable[..., int],
    first: Tensors,
    arguments: tuple[object, ...],
) -> None:
    """Gives the fusestep_context `native` its fault and a workspace that is large enough."""
    native.fault = fault = new_struct("fusestep_fault")

    def attempt() -> int:
        native.workspace, native.workspace_bytes = ffi.from_buffer(context.workspace), len(context.workspace)
        return function(*arguments, native)

    status = attempt() if len(context.workspace) else Status.SMALL_WORKSPACE
    if status == Status.SMALL_WORKSPACE:
        size = lib.fusestep_workspace_bytes(
            buffer_of("fusestep_tensor", first.rows), len(first), TENSOR.itemsize
        )
        # A malformed table has no size; any that holds its rows lets the call say what is wrong.
        context.workspace = np.empty(size or 1024 * (len(first) + 1), np.uint8)
        status = attempt()
    if status:
        raise refusal(status, fault)
