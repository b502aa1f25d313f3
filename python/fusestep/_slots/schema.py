"""Private: which arrays make up a parameter's state. Front ends add only the names that they store."""

import functools
import math
from typing import NamedTuple

from ..kernels.rules import Slot, Slots
from ..kernels.tables import BLOCK, FLOAT16, UINT8, full_precision
from .bits import FULL, Bits, count_blocks


class StateArray(NamedTuple):
    """One array of a parameter's state: a slot's values, their 8-bit scales, or the master.

    Attributes:
        name: A slot's name, that name with "_scales", "residual" for bfloat16 or "master" for float16.
        column: The field of fusestep_adamw_args that takes the array.
        dtype: A code of `kernels.tables`.
        slot: The slot whose values these are. It is None for scales and for the master.
    """

    name: str
    column: str
    dtype: int
    slot: Slot | None = None

    @property
    def is_scales(self) -> bool:
        return self.column.endswith("_scales")

    def shape(self, param_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (count_blocks(math.prod(param_shape)),) if self.is_scales else param_shape


def sum_array(param_dtype: int) -> StateArray:
    """The dense sum of a parameter's gradients."""
    return StateArray("sum", "sum", full_precision(param_dtype))


def shardable_scales_shape(param_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Where blocks end with the last axis, scales can have the parameter's axes, and so be split alike."""
    if param_shape and param_shape[-1] % BLOCK == 0:
        return (*param_shape[:-1], param_shape[-1] // BLOCK)
    return (count_blocks(math.prod(param_shape)),)


@functools.cache
def state_arrays(slots: Slots, param_dtype: int, bits: Bits = FULL) -> tuple[StateArray, ...]:
    """The arrays that a rule with `slots` keeps for one parameter. Scales follow their slot."""
    arrays = []
    for slot in slots:
        own = FULL if slot.kind == "exact" else bits
        dtype = own.moment_dtype(param_dtype, second=slot.kind == "positive")
        arrays.append(StateArray(slot.name, slot.name, dtype, slot))
        if own.moment == 8:
            arrays.append(StateArray(f"{slot.name}_scales", f"{slot.name}_scales", UINT8))
    if master := bits.master_dtype(param_dtype):
        arrays.append(StateArray("master" if param_dtype == FLOAT16 else "residual", "masters", master))
    return tuple(arrays)
