"""Private: the state that AdamWeightDecay keeps for each variable."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .._optim.state import zeros_in_one_allocation
from .._slots.schema import state_arrays
from ..kernels.rules import Slot, adamw_slots
from ..kernels.tables import DTYPE_CODES, Descriptor, numpy_dtype
from .values import DType
from .variable import Variable

# One variable's slots, by name.
NamedSlots = dict[str, Variable]

# Keras's names, in `get_slot` and in checkpoints, where they differ from the schema's.
_KERAS_NAMES = {"v_max": "vhat"}


def moments(amsgrad: bool) -> dict[str, Slot]:
    return {_KERAS_NAMES.get(slot.name, slot.name): slot for slot in adamw_slots(amsgrad)}


def slot_dtypes(variable: Variable, amsgrad: bool) -> dict[str, DType]:
    """The dtypes of a float variable's state, under the names that `AdamWeightDecay` gives its arrays."""
    arrays = state_arrays(adamw_slots(amsgrad), DTYPE_CODES[variable.dtype.name])
    return {_KERAS_NAMES.get(array.name, array.name): numpy_dtype(array.dtype) for array in arrays}


def kernel_operands(variable: Variable, slots: NamedSlots) -> tuple[Any, ...]:
    """The variable, each of the rule's slots and the master, in the kernels' order. Absent ones are None."""
    master = slots.get("master", slots.get("residual"))
    return variable, *map(slots.get, moments(amsgrad=True)), master


def _forget(store: "weakref.ref[SlotStore]", serial: int, _: object) -> None:
    if (living := store()) is not None:
        living._entries.pop(serial, None)


class SlotStore:
    """An optimizer's count, and each unwrapped variable's slots, which go when the program drops it."""

    def __init__(self, iterations: Variable, amsgrad: bool) -> None:
        self.iterations, self.amsgrad = iterations, amsgrad
        self._entries: dict[int, tuple[weakref.ref[Variable], NamedSlots]] = {}

    def get(self, variable: Variable) -> NamedSlots | None:
        entry = self._entries.get(variable._serial)
        return None if entry is None else entry[1]

    def trained(self) -> list[Variable]:
        """The variables that have slots, and are still alive."""
        variables = (reference() for reference, _ in list(self._entries.values()))
        return [variable for variable in variables if variable is not None]

    def unseen(self, variables: Sequence[Variable]) -> list[Variable]:
        return [variable for variable in variables if variable._serial not in self._entries]

    def new(self, variables: Sequence[Variable]) -> list[NamedSlots]:
        """Zeros for each variable, which the store does not yet keep."""
        made: list[NamedSlots] = [{} for _ in variables]
        on_host: dict[str, list[tuple[Variable, NamedSlots, DType]]] = {}
        for variable, slots in zip(variables, made, strict=True):
            for name, dtype in slot_dtypes(variable, self.amsgrad).items():
                if variable._placement is None:
                    on_host.setdefault(name, []).append((variable, slots, dtype))
                else:
                    label = f"{variable.name}/{name}"
                    slots[name] = variable._placement.new_state(label, variable.shape, dtype)
        for name, wanted in on_host.items():
            layouts = [Descriptor(0, 0, v.shape, v._array.strides, False) for v, _, _ in wanted]
            arrays = zeros_in_one_allocation(layouts, [dtype for _, _, dtype in wanted])
            for (variable, slots, _), array in zip(wanted, arrays, strict=True):
                assert array is not None, "each has a dtype"
                slots[name] = Variable._over(array, f"{variable.name}/{name}", variable._backend)
                slots[name]._lock = variable._lock  # so that a step takes one lock for all
        return made

    def keeping(self, variables: Sequence[Variable], made: Sequence[NamedSlots]) -> Callable[[], object]:
        """A call that keeps slots from `new`. It runs in C, so no signal handler can split it."""
        store = weakref.ref(self)
        entries = {
            v._serial: (weakref.ref(v, functools.partial(_forget, store, v._serial)), slots)
            for v, slots in zip(variables, made, strict=True)
        }
        return functools.partial(self._entries.update, entries)

    def get_or_make(self, variables: Sequence[Variable]) -> list[NamedSlots]:
        unseen = self.unseen(variables)
        self.keeping(unseen, self.new(unseen))()
        return [self._entries[variable._serial][1] for variable in variables]

    def drop(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            self._entries.pop(variable._serial, None)
