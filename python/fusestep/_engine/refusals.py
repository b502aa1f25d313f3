"""Private: turns a back end's refusal, which is a status, a field and an index, into the user's error."""

import os
from collections.abc import Mapping

from .._arrays import Column
from .._arrays.errors import missing, read_only
from ..kernels.protocol import Refusal, Status
from ..kernels.tables import BFLOAT16, BLOCK, DTYPE_NAMES


def _explain_master(refusal: Refusal, params: Column) -> TypeError:
    param, residual = params.label(refusal.index), params.structure.label("residual", refusal.index)
    dtype = params.descriptor(refusal.index).dtype
    if dtype == BFLOAT16:
        return TypeError(
            f"{param} is bfloat16, so {residual} must be an int16 array (zeros at first), or small updates "
            "would be lost"
        )
    return TypeError(f"{residual} must be None, as {param} is {DTYPE_NAMES[dtype]} and not bfloat16")


def _explain_tensor(refusal: Refusal, columns: Mapping[str, Column | None], column: Column) -> Exception:
    label = column.label(refusal.index)
    other = columns.get(refusal.other_field) or column
    other_label = other.label(refusal.other_index) if refusal.other_field else label
    match refusal.status:
        case Status.MISSING_TENSOR:
            return missing(label)
        case Status.BAD_DTYPE:
            allowed = " or ".join(name for code, name in DTYPE_NAMES.items() if refusal.dtypes >> code & 1)
            return TypeError(
                f"{label} has dtype {DTYPE_NAMES[column.descriptor(refusal.index).dtype]}, but must be "
                f"{allowed or 'None, since the rule keeps no such state here'}"
            )
        case Status.SHAPE_MISMATCH:
            shape, expected = column.shape(refusal.index), other.shape(refusal.index)
            return ValueError(f"{label} has shape {shape}, but {other_label} has shape {expected}")
        case Status.BAD_VALUE if refusal.field == "updates":
            return ValueError(f"{label} holds a zero, which cannot be a divisor")
        case Status.READ_ONLY:
            return read_only(label)
        case Status.OVERLAP if label == other_label:
            return ValueError(f"{label} overlaps itself (is it broadcast?), but is written in place")
        case Status.OVERLAP:
            hint = "; list a tied tensor once" if other is column else ""
            return ValueError(f"{label} overlaps {other_label} in memory, but is written in place{hint}")
        case Status.MAY_OVERLAP:
            return ValueError(
                f"{label} may overlap {other_label}: the strides are too intricate to tell; pass a copy"
            )
        case _:
            return ValueError(f"{label} has no memory, or an impossible shape or strides")


def explain_setting(refusal: Refusal) -> Exception:
    setting = f"{refusal.field}={os.environ.get(refusal.field)!r}"
    match refusal.status:
        case Status.BAD_ENVIRONMENT if refusal.field == "FUSESTEP_ISA":
            return ValueError(f"{setting} is not one of scalar, avx2, avx512 and neon")
        case Status.BAD_ENVIRONMENT:
            return ValueError(f"{setting} is not a whole number from 1 to 1024")
        case Status.UNSUPPORTED_ISA:
            return RuntimeError(f"{setting} asks for an instruction set that this CPU does not have")
        case Status.THREADS_FAILED:
            return RuntimeError(
                "the system refused to start a thread; lower the count with fusestep.set_num_threads"
            )
        case Status.SMALL_STACK:
            return RuntimeError(
                "this thread has less than the 64 KiB of free stack that a call needs; start it after "
                "threading.stack_size(256 * 1024), or with more"
            )
        case Status.DEVICE_FAILED | Status.NO_DEVICE:
            return RuntimeError(
                f"{refusal.field} failed with CUDA error {refusal.index}: {refusal.other_field}"
            )
        case Status.BAD_VALUE if refusal.field == "eps":
            return ValueError(
                "eps (epsilon) must be from 1e-15 to 3e38, or 1e-150 or more for float64 parameters: with "
                "less, tiny gradients would take steps that are far too long. 0 is allowed, but not with "
                "8-bit moments"
            )
        case Status.BAD_VALUE:
            return ValueError(f"{refusal.field} is out of range for the precision of the arithmetic")
        case _:
            return RuntimeError(
                f"fusestep's C library refused a call: {refusal.status.name} in {refusal.field}"
            )


def explain(refusal: Refusal, columns: Mapping[str, Column | None]) -> Exception:
    """`columns` has the call's tensor arguments, under their names in fusestep.h."""
    params = columns.get("params")
    if params and refusal.field == "masters" and refusal.status in (Status.MISSING_TENSOR, Status.BAD_DTYPE):
        return _explain_master(refusal, params)
    if params and refusal.field == "lazy_rows":
        label, shape = params.label(refusal.index), params.shape(refusal.index)
        return ValueError(
            f"lazy_rows with moment_bits=8 needs rows whose length is a multiple of {BLOCK}, but {label} has "
            f"shape {shape}; use moment_bits=16, or pad the rows"
        )
    column = columns.get(refusal.field)
    return explain_setting(refusal) if column is None else _explain_tensor(refusal, columns, column)
