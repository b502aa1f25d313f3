"""Private: the checkpoints of AdamWeightDecay. docs/variables.md gives the format."""

import collections
import gc
import json
import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .._arrays.trees import describe_key_mismatch
from .._checkpoints import file as _checkpoint
from .._checkpoints.entries import Format, Unread, read_array, read_count
from .._checkpoints.header import DTYPES
from .._slots.saved_values import check_loaded
from ..kernels.tables import Array
from . import values
from .slots import SlotStore, moments, slot_dtypes
from .values import DType, Shape
from .variable import Variable

_FORMAT = Format("fusestep.AdamWeightDecay", 2, frozenset(DTYPES))


def _value_key(position: int, variable: Variable) -> str:
    return f"value/{position}/{variable.dtype}"


def _form_in_file(variable: Variable) -> tuple[DType, Shape]:
    """safetensors.numpy can load neither bfloat16 nor every complex dtype."""
    dtype, shape = variable.dtype, variable.shape
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}"), (*shape, 2)
    return np.dtype(np.uint16) if dtype.name == "bfloat16" else dtype, shape


def _checked(key: str, array: Array) -> Array:
    """Both ways, so that a save never writes what a load would refuse."""
    if (moment := moments(amsgrad=True).get(key.partition("/")[0])) is not None:
        check_loaded(f"its {key!r}", moment, array)
    return array


def _encode(key: str, variable: Variable) -> dict[str, Unread]:
    """A distributed variable is fetched only when its turn comes."""
    dtype, shape = _form_in_file(variable)

    def read() -> Array:
        return _checked(key, variable._host_array()).reshape(-1).view(dtype).reshape(shape)

    return {key: Unread(dtype, shape, read)}


def _decode(entries: Mapping[str, Unread], key: str, variable: Variable) -> Array:
    stored = read_array(entries, key, *_form_in_file(variable))
    return _checked(key, stored.reshape(-1).view(variable.dtype).reshape(variable.shape))


def _refuse_left_out(variables: Sequence[Variable], slots: SlotStore) -> None:
    def left_out() -> list[str]:
        listed = {variable._serial for variable in variables}
        return sorted(variable.name for variable in slots.trained() if variable._serial not in listed)

    if left_out():
        gc.collect()  # a layer that the program has dropped may linger in a reference cycle
        if names := left_out():
            raise ValueError(
                "list every variable that this optimizer has trained, or drop all references to those that "
                f"are no longer needed. The list leaves out {names}"
            )


def save(path: str, variables: Sequence[Variable], slots: SlotStore) -> None:
    with _checkpoint.errors_naming("save", path):
        _refuse_left_out(variables, slots)
        entries: dict[str, Array | Unread] = {"iterations": np.asarray(slots.iterations, np.int64)}
        read_count(entries, "iterations")  # a load would refuse a negative one
        for position, variable in enumerate(variables):
            entries |= _encode(_value_key(position, variable), variable)
            for name, slot in (slots.get(variable) or {}).items():
                entries |= _encode(f"{name}/{position}", slot)
        _checkpoint.write(path, entries, _FORMAT, json.dumps([variable.name for variable in variables]))


def _saved_names(text: str) -> list[str]:
    """A file of version 1 has none."""
    try:
        names = json.loads(text or "[]")
    except (json.JSONDecodeError, RecursionError):
        names = None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("it is corrupt: its names are not a list of strings")
    return names


def _positions(saved: list[str], names: list[str]) -> list[int]:
    """Where each variable stands in the file. Only a name that has moved changes that."""
    differing = [at for at, (old, new) in enumerate(zip(saved, names, strict=False)) if old != new]
    moved_from, counts = {saved[at]: at for at in differing}, collections.Counter(saved)
    positions = list(range(len(names)))
    if len(saved) != len(names) or not any(names[at] in moved_from for at in differing):
        return positions
    for at in differing:
        if counts[names[at]] != 1 or names[at] not in moved_from:
            raise ValueError(
                f"its variables are in another order, with {saved[at]!r} in the place of {names[at]!r}, and "
                "their names do not tell which is which; list them in the order in which they were saved"
            )
        positions[at] = moved_from.pop(names[at])
    return positions


def _stage(
    contents: _checkpoint.Contents, variables: Sequence[Variable], slots: SlotStore
) -> list[Callable[[], object]]:
    """Reads every entry, and returns the writes that would make the file's state the present one."""
    entries, names = contents.entries, [variable.name for variable in variables]
    placed = list(zip(_positions(_saved_names(contents.names), names), variables, strict=True))
    trained = [(at, v) for at, v in placed if f"m/{at}" in entries and values.is_float(v.dtype)]
    expected = ["iterations", *(_value_key(*each) for each in placed)]
    expected += (f"{name}/{at}" for at, variable in trained for name in slot_dtypes(variable, slots.amsgrad))
    if mismatch := describe_key_mismatch(expected, entries):
        raise ValueError(
            f"it {mismatch}; the variables' number, order and dtypes, and amsgrad, must be as when it "
            "was saved"
        )
    iterations, count = slots.iterations, np.array(read_count(entries, "iterations"))
    writes = [iterations._staged(values.convert("its 'iterations'", count, iterations.dtype, None))]
    unseen = slots.unseen([variable for _, variable in trained])
    made = dict(zip(map(id, unseen), slots.new(unseen), strict=True))
    for position, variable in placed:
        writes.append(variable._staged(_decode(entries, _value_key(position, variable), variable)))
        for name, slot in (slots.get(variable) or made.get(id(variable), {})).items():
            array = np.broadcast_to(np.zeros((), slot.dtype), slot.shape)
            if (key := f"{name}/{position}") in entries:
                array = _decode(entries, key, slot)
            writes.append(slot._staged(array))
            if id(variable) in made:
                writes.pop()()  # nobody sees a new slot yet, so its value need not be held twice
    return [*writes, slots.keeping(unseen, list(made.values()))]


def load(path: str, variables: Sequence[Variable], slots: SlotStore) -> None:
    """Writes in place, once the whole file has been verified, so that every reference stays good."""
    with _checkpoint.errors_naming("load", path):
        _refuse_left_out(variables, slots)
        names = [variable.name for variable in variables]
        writes = _checkpoint.read(path, _FORMAT, names, lambda file: _stage(file, variables, slots))
    collections.deque(map(operator.call, writes), 0)  # one C call, which no signal handler can split
