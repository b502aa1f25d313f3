"""Private: one list of variables as the engine's table, which serves for as long as the list repeats."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _arrays
from .._arrays.structure import Structure
from .._engine import options as _options
from .._engine.engine import StepColumns
from ..kernels.tables import Array, Rows
from . import values
from .reads import read_if_variable
from .settings import Settings
from .slices import IndexedSlices, rows_in, with_float_rows
from .slots import Slots
from .variable import Variable


class _Pairs(Structure):
    def label(self, name: str, index: int) -> str:
        return f"the {name} of {self.entry_names()[index]}"


class Table:
    """A variable's storage never moves, so only the gradients are read at each step."""

    def __init__(
        self, slots: Sequence[Slots], positions: Sequence[int], settings: Settings, count: Variable
    ) -> None:
        self._variables = [entry.variable for entry in slots]
        names = (f"pair {at} ({v.name!r})" for at, v in zip(positions, self._variables, strict=True))
        self._structure = _Pairs("grads_and_vars", len(slots), tuple(names))
        state = zip(*(entry.state() for entry in slots), strict=True)
        m, v, v_max, master = map(self._storage, ("m", "v", "vhat", "master"), state)
        self._columns = StepColumns(self._storage("variable", self._variables), None, m, v, v_max, master)
        decays = [settings.selection.rate_for(variable.name) for variable in self._variables]
        groups, _ = _options.make_groups(settings.group, [1.0] * len(slots), decays)
        self.rows = Rows(groups, count._array.reshape(1), np.zeros(len(slots), np.int64))

    def _column(self, name: str, arrays: Sequence[Any]) -> _arrays.Column:
        return _arrays.read_entries(name, self._structure, tuple(arrays))

    def _storage(self, name: str, variables: Sequence[Variable | None]) -> _arrays.Column:
        return self._column(name, [None if variable is None else variable._array for variable in variables])

    def with_gradients(self, grads: Sequence[Any]) -> tuple[StepColumns, dict[int, Array]]:
        """The columns of a step, and the indices of its sparse rows."""
        arrays, indices = list(grads), {}
        for row, grad in enumerate(grads):
            if type(grad) is np.ndarray:
                continue
            label, variable = self._structure.label("gradient", row), self._variables[row]
            if isinstance(grad, IndexedSlices):
                coordinates, grad = rows_in(variable._label, with_float_rows(grad), variable.shape)
                indices[row] = values.on_host(label, coordinates)[:, 0]
            arrays[row] = values.on_host(label, values.as_gradient(label, read_if_variable(grad)))
        return self._columns._replace(grads=self._column("gradient", arrays)), indices
