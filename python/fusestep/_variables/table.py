"""Private: one list of host variables as the engine's table, which serves for as long as the list repeats."""

import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _arrays
from .._arrays.sparse import SparseRows, remembers_rows
from .._arrays.structure import NamedRows
from .._engine import options as _options
from .._engine.engine import Engine
from .._engine.results import StepResult
from .._engine.table import BoundTable
from ..kernels.protocol import StepOptions
from ..kernels.tables import Array, Rows
from . import jitted, locks, values
from .reads import read_if_variable
from .settings import AdamSettings
from .slices import IndexedSlices, rows_in, with_float_rows
from .slots import SlotStore, kernel_operands
from .variable import Variable

_serial_of = operator.attrgetter("_serial")


class _Pairs(NamedRows):
    def label(self, name: str, index: int) -> str:
        return f"the {name} of {self.entry_names()[index]}"


def _norms_by_pair(positions: Sequence[int], pair_count: int, norms: list[float]) -> list[float]:
    by_position = dict(zip(positions, norms, strict=True))
    return [by_position.get(position, 0.0) for position in range(pair_count)]


class VariableTable:
    """A variable's storage never moves, so each step reads only the gradients. It keeps no variable alive.

    Args:
        listed: The variable of each of the caller's pairs. Those without slots get them.
        positions: Which of the pairs have a gradient.
        record: Receives each step's result, and carries the count of skips from one step to the next.
    """

    def __init__(
        self,
        listed: Sequence[Variable],
        positions: list[int],
        settings: AdamSettings,
        store: SlotStore,
        engine: Engine,
        record: Array,
    ) -> None:
        self._serials, self._positions = list(map(_serial_of, listed)), positions
        variables = [listed[position]._unwrapped for position in positions]
        slots, count = store.get_or_make(variables), store.iterations
        self._forms = [(v._label, v.shape) for v in variables]
        names = (f"pair {at} ({v.name!r})" for at, v in zip(positions, variables, strict=True))
        self._structure = _Pairs("grads_and_vars", len(slots), tuple(names))
        operands = zip(*map(kernel_operands, variables, slots), strict=True)
        params, *state = map(self._storage, ("variable", "m", "v", "vhat", "master"), operands)
        decays = [settings.weight_decay_for(variable.name) for variable in variables]
        groups, _ = _options.make_groups([1.0] * len(slots), decays, settings.group)
        self._table = BoundTable(
            engine,
            params,
            dict(zip(("m", "v", "v_max", "masters"), state, strict=True)),
            Rows(groups, count._array.reshape(1), np.zeros(len(slots), np.int64)),
            StepOptions(settings.clipping, settings.skip_nonfinite),
            grads=_arrays.blank_column("gradient", self._structure),
            result=record,
            pack_norms=functools.partial(_norms_by_pair, positions, len(listed)),
            keeps_repeats=True,
        )
        self._locks = locks.locks_of([*variables, count])
        self._written = [weakref.ref(v) for v in (*variables, count, *(x for s in slots for x in s.values()))]

    def fits(self, listed: Sequence[Any], positions: list[int]) -> bool:
        try:
            return self._positions == positions and self._serials == list(map(_serial_of, listed))
        except AttributeError:  # one is not a variable, which the caller goes on to say
            return False

    def _storage(self, name: str, variables: Sequence[Variable | None]) -> _arrays.Column:
        arrays = tuple(None if variable is None else variable._array for variable in variables)
        return _arrays.read_entries(name, self._structure, arrays)

    def _read_gradients(self, grads: Sequence[Any]) -> None:
        arrays = list(grads)
        for row, grad in enumerate(grads):
            if type(grad) is np.ndarray or remembers_rows(grad):
                continue
            label, (variable_label, shape) = self._structure.label("gradient", row), self._forms[row]
            if isinstance(grad, IndexedSlices):
                coordinates, rows = rows_in(variable_label, with_float_rows(grad), shape)
                indices = values.on_host(label, coordinates)[:, 0]
                arrays[row] = SparseRows(
                    values.on_host(label, values.as_gradient(label, rows)), indices, shape
                )
            else:
                arrays[row] = values.on_host(label, values.as_gradient(label, read_if_variable(grad)))
        self._table.read_grads(arrays)

    def step(self, grads: Sequence[Any], rate: float, multiplier: float) -> StepResult:
        self._read_gradients(grads)
        jitted.refuse_if_compiling("apply_gradients")
        jitted.before_write(reference() for reference in self._written)
        self._table.rows.groups.rates.fill(rate)
        return locks.holding(self._locks, lambda: self._table.step(multiplier))
