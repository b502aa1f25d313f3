"""Private: the Keras variables that hold the optimizer's state, in the formats of `_slots.schema`."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np

from .._slots.bits import Bits
from .._slots.saved_values import check_loaded
from .._slots.schema import StateArray, shardable_scales_shape, state_arrays
from ..kernels.rules import adamw_slots
from ..kernels.tables import DTYPE_CODES, numpy_dtype

NARROW = ("bfloat16", "float16")
# What Keras calls each slot.
SLOT_NAMES = {"m": "momentum", "v": "velocity", "v_max": "velocity_hat"}


def wide_dtype(variable: Any) -> str:
    return "float32" if variable.dtype in NARROW else str(variable.dtype)


def arrays_of(variable: Any, bits: Bits, amsgrad: bool) -> dict[str, StateArray]:
    """By the name of the Keras variable for each."""
    if not keras.backend.is_float_dtype(variable.dtype) or variable.dtype not in DTYPE_CODES:
        raise TypeError(f"{variable.path} is {variable.dtype}, which cannot be trained")
    bits.check(DTYPE_CODES[variable.dtype], variable.path)
    arrays = state_arrays(adamw_slots(amsgrad=amsgrad), DTYPE_CODES[variable.dtype], bits)
    return {SLOT_NAMES.get(array.name, array.name): array for array in arrays}


def reference(variable: Any, array: StateArray | None) -> SimpleNamespace:
    """Stands for a model's variable in `add_variable_from_reference`, with the dtype and shape of `array`.

    None is for a sum or an average, which needs at least float32.
    """
    shape, layout = tuple(variable.shape), getattr(variable, "_layout", None)
    if array is not None and array.is_scales:
        is_split_alike = bool(shape) and shardable_scales_shape(shape)[:-1] == shape[:-1]
        shape = shardable_scales_shape(shape)
        if layout is not None and not is_split_alike:
            layout = keras.distribution.TensorLayout([None], keras.distribution.distribution().device_mesh)
    dtype = wide_dtype(variable) if array is None else numpy_dtype(array.dtype).name
    return SimpleNamespace(path=variable.path, shape=shape, dtype=dtype, _layout=layout)


def _check_format(variable: Any, value: Any) -> None:
    found = str(getattr(value, "dtype", variable.dtype)).removeprefix("torch.")
    if found != variable.dtype and "int" in found + variable.dtype:
        raise ValueError(
            f"{variable.path} is {variable.dtype}, but was stored as {found}: give the optimizer the "
            "master_bits and moment_bits that it was saved with"
        )


def _assign_checked(variable: Any, value: Any) -> Any:
    _check_format(variable, value)
    return type(variable).assign(variable, value)


def guard_format(variable: Any) -> None:
    """`set_state_tree` and Orbax checkpoints bypass the optimizer, and would cast 8-bit codes to moments."""
    variable.assign = functools.partial(_assign_checked, variable)


def check_stored(row: dict[str, Any], arrays: dict[str, StateArray], stored: Callable[[Any], Any]) -> None:
    """`stored` gives the value for a variable in `row`, which Keras would cast from any dtype."""
    values = {array.column: np.asarray(stored(row[array.column])) for array in arrays.values()}
    for array in arrays.values():
        _check_format(row[array.column], values[array.column])
    for array in arrays.values():
        if array.slot is not None:
            scales = values.get(f"{array.column}_scales")
            check_loaded(row[array.column].path, array.slot, values[array.column], scales)
