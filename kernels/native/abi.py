"""Private: fills in the C ABI's structs and makes its calls, for the CPU's library and for CUDA's."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..library import constant, ffi
from ..protocol import Clipping, Context, Refusal, Status, Step
from ..tables import ROW, TENSOR, Array, Tensors

PLAN, MEASURE, DECIDE, APPLY = (
    constant(f"FUSESTEP_{name}") for name in ("PLAN", "MEASURE", "DECIDE", "APPLY")
)
CHECK_ONLY, OVERWRITE = constant("FUSESTEP_CHECK_ONLY"), constant("FUSESTEP_OVERWRITE")
KEEP_REPEATS = constant("FUSESTEP_KEEP_REPEATS")
NULL = ffi.NULL
_STRIDE, _SMALL_WORKSPACE = TENSOR.itemsize, int(Status.SMALL_WORKSPACE)


@functools.cache
def _struct(name: str) -> tuple[Any, int]:
    return ffi.typeof(f"{name} *"), ffi.sizeof(name)


def new_struct(name: str, **fields: object) -> Any:
    ctype, size = _struct(name)
    return ffi.new(ctype, {"size": size, **fields})


def refusal(status: int, fault: Any) -> Refusal:
    field, other_field = (
        ffi.string(name).decode() if name else "" for name in (fault.field, fault.other_field)
    )
    return Refusal(Status(status), field, fault.index, other_field, fault.other_index, fault.dtypes)


def buffer_of(ctype: str, array: Array) -> Any:
    return ffi.from_buffer(f"{ctype}[]", array)


def pointer(column: Tensors | None) -> Any:
    return NULL if column is None else column.pointer


def table(name: str, flags: int, first: Tensors, *fields: object) -> Any:
    """A call's struct. `fields` follow the first column in the header's order, and must outlive it."""
    ctype, size = _struct(name)
    return ffi.new(ctype, (size, flags, len(first.rows), _STRIDE, first.pointer, *fields))


def _flags(**switches: object) -> int:
    return sum(constant(f"FUSESTEP_{name}") for name, is_on in switches.items() if is_on)


@functools.lru_cache(64)
def _clip_flags(clipping: Clipping) -> int:
    value, tensor_norm, global_norm = (threshold is not None for threshold in clipping)
    return _flags(CLIP_VALUE=value, CLIP_TENSOR_NORM=tensor_norm, CLIP_GLOBAL_NORM=global_norm)


def threshold(value: float | None) -> float:
    """A clip's threshold as C takes it. C refuses the 0 that the variable API allows, so 0 is rounded up."""
    return 0.0 if value is None else value or math.ulp(0)


def describe_step(args: Any, step: Step) -> None:
    """Fills in a fusestep_adamw_args, but for the rule's slots and what lies wherever the tensors do."""
    options, groups = step.options, step.rows.groups
    args.size, args.count, args.stride = ffi.sizeof("fusestep_adamw_args"), len(step.params), _STRIDE
    args.flags = _clip_flags(options.clipping) | _flags(
        SKIP_NONFINITE=options.skip_nonfinite,
        ZERO_GRADS=options.zero_grads,
        FLOAT_STEPS=step.rows.float_counts,
        COMPACT=options.compact,
    )
    args.params, args.grads, args.masters, args.cast_out = map(
        pointer, (step.params, step.grads, step.masters, step.cast_out)
    )
    args.rows, args.row_stride = buffer_of("fusestep_row", step.rows.records), ROW.itemsize
    args.groups, args.group_stride = buffer_of("fusestep_group", groups.records), groups.records.itemsize
    args.group_count = len(groups.records)
    args.max_value, args.max_norm = map(threshold, (options.clipping.value, options.clipping.max_norm))


def adamw_args(step: Step) -> Any:
    describe_step(args := ffi.new("fusestep_adamw_args *"), step)
    args.m, args.v, args.v_max = map(pointer, step.slots)
    args.m_scales, args.v_scales, args.v_max_scales = map(pointer, step.scales)
    return args


def traced_args(step: Step) -> Any:
    describe_step((args := ffi.new("fs_traced_args *")).step, step)
    args.slot_count = len(slots := step.rows.groups.slots)
    args.kinds = [constant(f"FS_{slot.kind.upper()}") for slot in slots]
    args.slots, args.scales = list(map(pointer, step.slots)), list(map(pointer, step.scales))
    return args


def plan_phase(context: Context, step: Step) -> int:
    """PLAN, or no phase if the workspace still has this step's plan. See csrc/runtime/plan.h."""
    if context.planned is not step or step.grad_indices:
        return PLAN
    context.plan.phases = PLAN
    return 0


def clip_args(tensors: Tensors, clipping: Clipping, norm: Any) -> Any:
    limit = threshold(clipping.max_norm if clipping.value is None else clipping.value)
    return table("fusestep_clip_args", _clip_flags(clipping), tensors, limit, norm)


def call(lib: Any, context: Context, function: Callable[..., int], first: Tensors, arguments: Any) -> None:
    """Raises a `Refusal` for any status, unless a larger workspace mends it."""
    context.planned = None
    if (status := function(*arguments, context.native)) == _SMALL_WORKSPACE:
        # A malformed table has no size; any that holds its rows lets the call say what is wrong.
        size = lib.fusestep_workspace_bytes(first.pointer, len(first), _STRIDE) or 1024 * (len(first) + 1)
        context.use_workspace(np.empty(size, np.uint8))
        status = function(*arguments, context.native)
    if status:
        raise refusal(status, context.fault)
