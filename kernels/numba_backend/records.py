"""Private: the structs that Python and the compiled code share. Addresses are signed integers."""

import ctypes
from typing import Any

import numpy as np

from ..tables import BLOCK

GROUP_LENGTH = BLOCK  # elements that a loop takes at once, and the lanes of a norm
MAX_OPERANDS = 10
MAX_NDIM = 64
MAX_COUNT = 2**63 - 1  # one that has come this far is refused, as it would wrap
READ, WRITE, READ_WRITE = 1, 2, 3
CLIP_VALUE, CLIP_TENSOR_NORM, CLIP_GLOBAL_NORM, SKIP_NONFINITE, FLOAT_STEPS = 1, 2, 4, 8, 16
NORM_CLIPS = CLIP_TENSOR_NORM | CLIP_GLOBAL_NORM
# Beside the dtypes that a tensor may have: its first axis may have any length.
SLICES = 1 << 32


def fields(integers: str, floats: str = "") -> list[tuple[str, Any]]:
    return [
        *((name, ctypes.c_int64) for name in integers.split()),
        *((name, ctypes.c_double) for name in floats.split()),
    ]


class Operand(ctypes.Structure):
    """A column. `dtypes` points to a set of bits for each row: those that the checks allow.

    A column of scales has one element `per_block` of the others.
    """

    _fields_ = fields("rows access dtypes per_block")


class Plan(ctypes.Structure):
    """What is worked out for one row. An element becomes clamp(x * multiplier, limit) * factor.

    An `indexed` row has one operand of slices, which the loop `combine` adds up if they are a gradient.
    """

    _fields_ = fields(
        "elements first_chunk idle updates step moves_weights zeroes_grad cast_dtype "
        "in_c_order seed position offset indexed indices slice_elements combine",
        "multiplier limit factor decay beta1 gain1 beta2 gain2 step_size eps",
    )


class Extent(ctypes.Structure):
    """The bytes [low, high) that a tensor may touch. A `tangled` output may overlap itself."""

    _fields_ = fields("low high tangled")


class Partial(ctypes.Structure):
    """The measures of one chunk."""

    _fields_ = fields("", "sum_squares largest")


class Span(ctypes.Structure):
    """A dense run of whole groups. `arrays` points to the operands' addresses, `squares` to the lanes."""

    _fields_ = fields("first length arrays streams squares", "largest")


class Sweep(ctypes.Structure):
    """One pass over the table. `loops` points to an address for each row, or zero to leave it out.

    In indexed rows, the operand `produced` is not read from memory but made by `fill`, a block at a time.
    """

    _fields_ = fields("job operands operand_count loops measures chunks_per_task fill produced")


class JobRecord(ctypes.Structure):
    """A `Job` as compiled code sees it. Fields that fusestep_adamw_args has too mean what they do there."""

    _fields_ = fields(
        "count chunks elements operands operand_count plans extents partials "
        "status fault_field fault_row "
        "threads parallel_for pool run_task run_chunks run_sweep measure apply owners "
        "flags rows groups skip knows_norm needs_measure sum_squares largest terms batches result",
        "multiplier limit max_norm known_norm norm",
    )


def signed(dtype: np.dtype[np.void]) -> np.dtype[np.void]:
    """The same layout with signed addresses, as Numba takes int64 + uint64 for a float."""
    names = dtype.names or ()
    return np.dtype([(name, "i8" if dtype[name] == "u8" else dtype[name]) for name in names], align=True)
