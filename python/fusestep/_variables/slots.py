"""Private: the state that AdamWeightDecay keeps for each variable."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._optim.state import zeros_in_one_block
from ..kernels.tables import Descriptor
from . import values
from .values import DType
from .variable import Variable

_MASTERS: dict[str, dict[str, DType]] = {
    "bfloat16": {"residual": np.dtype(np.int16)},
    "float16": {"master": np.dtype(np.float32)},
}


class Slots(NamedTuple):
    # Held so that its id, by which this is found, cannot pass to another variable.
    variable: Variable
    by_name: dict[str, Variable]

    def state(self) -> tuple[Variable | None, ...]:
        """The two moments, AMSGrad's maximum and the master, as the kernels take them."""
        named = self.by_name
        return named["m"], named["v"], named.get("vhat"), named.get("master", named.get("residual"))


def moment_names(amsgrad: bool) -> tuple[str, ...]:
    return ("m", "v", "vhat") if amsgrad else ("m", "v")


def slot_dtypes(variable: Variable, amsgrad: bool) -> dict[str, DType]:
    dtypes = dict.fromkeys(moment_names(amsgrad), values.full_precision(variable.dtype))
    return dtypes | _MASTERS.get(variable.dtype.name, {})


def new_slots(variables: Sequence[Variable], amsgrad: bool) -> dict[int, Slots]:
    """Zeros for unwrapped variables, by their ids."""
    made = {id(variable): Slots(variable, {}) for variable in variables}
    on_host: dict[str, list[tuple[Variable, DType]]] = {}
    for variable in variables:
        for name, dtype in slot_dtypes(variable, amsgrad).items():
            if variable._strategy is None:
                on_host.setdefault(name, []).append((variable, dtype))
            else:
                slot = variable._strategy._new_slot(variable, f"{variable.name}/{name}", dtype)
                made[id(variable)].by_name[name] = slot
    for name, wanted in on_host.items():
        layouts = [Descriptor(0, 0, v.shape, v._array.strides, False) for v, _ in wanted]
        for (variable, _), array in zip(
            wanted, zeros_in_one_block(layouts, [dtype for _, dtype in wanted]), strict=True
        ):
            assert array is not None, "each has a dtype"
            made[id(variable)].by_name[name] = Variable._over(
                array, f"{variable.name}/{name}", variable._backend
            )
    return made
