"""Private: the checkpoints of AdamWeightDecay. docs/variables.md gives the format."""

import collections
import operator
from collections.abc import Mapping, Sequence

import numpy as np

from .._arrays.structure import describe_key_mismatch
from .._checkpoints import file as _checkpoint
from .._checkpoints.entries import Format, Unread, read_array, read_count
from ..kernels.tables import Array
from . import values
from .slots import SlotStore, slot_dtypes
from .values import DType, Shape
from .variable import Variable

_FORMAT = Format(
    "fusestep.AdamWeightDecay",
    1,
    frozenset(["BOOL", "F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"]),
)


def _value_key(position: int, variable: Variable) -> str:
    return f"value/{position}/{variable.dtype}"


def _form_in_file(dtype: DType, shape: Shape) -> tuple[DType, Shape]:
    """safetensors.numpy can load neither bfloat16 nor every complex dtype."""
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}"), (*shape, 2)
    return np.dtype(np.uint16) if dtype.name == "bfloat16" else dtype, shape


def _encode(variable: Variable) -> Array:
    array: Array = variable._array if variable._placement is None else variable.numpy()
    dtype, shape = _form_in_file(variable.dtype, variable.shape)
    return array.reshape(-1).view(dtype).reshape(shape)


def _decode(entries: Mapping[str, Unread], key: str, dtype: DType, shape: Shape) -> Array:
    return read_array(entries, key, *_form_in_file(dtype, shape)).reshape(-1).view(dtype).reshape(shape)


def save(path: str, variables: Sequence[Variable], slots: SlotStore, iterations: Variable) -> None:
    entries = {"iterations": np.asarray(iterations, np.int64)}
    for position, variable in enumerate(variables):
        entries[_value_key(position, variable)] = _encode(variable)
        entries |= {f"{name}/{position}": _encode(x) for name, x in (slots.get(variable) or {}).items()}
    with _checkpoint.errors_naming("save", path):
        _checkpoint.write(path, entries, _FORMAT)


def _read(path: str, variables: Sequence[Variable], amsgrad: bool) -> dict[str, Array]:
    forms: dict[str, tuple[DType, Shape]] = {"iterations": (np.dtype(np.int64), ())}

    def restore(contents: _checkpoint.Contents) -> dict[str, Array]:
        entries = contents.entries
        for position, variable in enumerate(variables):
            forms[_value_key(position, variable)] = variable.dtype, variable.shape
            if f"m/{position}" in entries and values.is_float(variable.dtype):
                for name, dtype in slot_dtypes(variable, amsgrad).items():
                    forms[f"{name}/{position}"] = dtype, variable.shape
        if mismatch := describe_key_mismatch(forms, entries):
            raise ValueError(
                f"it {mismatch}; the variables' number, order and dtypes, and amsgrad, must be as when it "
                "was saved"
            )
        read_count(entries, "iterations")  # refuses a negative one
        return {key: _decode(entries, key, *form) for key, form in forms.items()}

    return _checkpoint.read(path, _FORMAT, [variable.name for variable in variables], restore)


def load(path: str, variables: Sequence[Variable], slots: SlotStore, iterations: Variable) -> None:
    """Writes in place, once the whole file has been verified, so that every reference stays good."""
    with _checkpoint.errors_naming("load", path):
        entries = _read(path, variables, slots.amsgrad)
        count = values.convert("its 'iterations'", entries["iterations"], iterations.dtype, None)
    unseen = slots.unseen([v for at, v in enumerate(variables) if f"m/{at}" in entries])
    made = dict(zip(map(id, unseen), slots.new(unseen), strict=True))
    writes = [slots.keeping(unseen, list(made.values())), iterations._staged(count)]
    for position, variable in enumerate(variables):
        writes.append(variable._staged(entries[_value_key(position, variable)]))
        for name, slot in (slots.get(variable) or made.get(id(variable), {})).items():
            zeros = np.broadcast_to(np.zeros((), slot.dtype), slot.shape)
            writes.append(slot._staged(entries.get(f"{name}/{position}", zeros)))
    collections.deque(map(operator.call, writes), 0)  # one C call, which no signal handler can split
