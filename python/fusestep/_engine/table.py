"""Private: a step's table, bound once and stepped again and again."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._arrays import Column, blank_column, read
from ..kernels.native.cuda import Receipt
from ..kernels.protocol import Reduce, Scalar, Step, StepOptions
from ..kernels.tables import RESULT, Array, Rows, Tally, Tensors, new_records
from .engine import Engine
from .results import DeviceStepResult, StepResult
from .sparse import Reading, SparseGrads, indices_of, read_grads


class BoundTable:
    """Parameters with their state and settings. The C library checks it again only after a column changes.

    Making one costs little, so a front end makes another when a setting changes. A table over some of a
    model's tensors steps those alone, with the bits of the whole step if its rows keep their positions.

    Args:
        state: The other columns, under their slots' names or else their names in fusestep.h.
        grads: A column that the table starts with. Steps use it until `read_grads` is given others.
        result: A record in which steps keep their totals.
        tally: Says that `grads` are accumulated sums. A step takes their measures from it, and empties it.
        pack_norms: Makes `StepResult.tensor_norms` from a list. The default is the parameters' structure.
        keeps_repeats: The norm and the clips see the rows of a sparse gradient as stored, and not summed.

    Attributes:
        sparse: Which of `grads` are sparse. `read_grads` sets it, and so must whoever else fills the column.
    """

    __slots__ = (
        "_backend",
        "_borrows_grads",
        "_clamps",
        "_columns",
        "_engine",
        "_outputs",
        "_pack_norms",
        "_reading",
        "_state",
        "_step",
        "grads",
        "options",
        "params",
        "result",
        "rows",
        "sparse",
        "tally",
    )

    def __init__(
        self,
        engine: Engine,
        params: Column,
        state: Mapping[str, Column | None],
        rows: Rows,
        options: StepOptions,
        *,
        grads: Column | None = None,
        result: Array | None = None,
        tally: Tally | None = None,
        pack_norms: Callable[[list[float]], Any] | None = None,
        keeps_repeats: bool = False,
    ) -> None:
        self._engine, self._state = engine, state
        self.params, self.rows, self.options, self.tally = params, rows, options, tally
        self.result = new_records(RESULT, 1) if result is None else result
        self._pack_norms = pack_norms or params.structure.pack
        self._clamps = options.clipping.value is not None
        self._borrows_grads = False
        self._reading = Reading(any(group.lazy_rows for group in rows.groups.groups), keeps_repeats)
        self.sparse: SparseGrads | None = None
        self._bind(grads or blank_column("grads", params.structure, params.tensors.device))

    def _tensors(self, name: str) -> Tensors | None:
        column = self._state.get(name)
        return None if column is None else column.tensors

    def _bind(self, grads: Column) -> None:
        columns = {"params": self.params, "grads": grads, **self._state}
        slots, traced = self.rows.groups.slots, self.rows.groups.are_traced
        backend = self._engine.backend_for(columns, traced)
        for k, slot in enumerate(slots if traced else ()):  # the C library knows these columns by number
            columns[f"slots[{k}]"], columns[f"scales[{k}]"] = map(
                columns.get, (slot.name, f"{slot.name}_scales")
            )
        step = Step(
            self.params.tensors,
            grads.tensors,
            tuple(self._tensors(slot.name) for slot in slots),
            tuple(self._tensors(f"{slot.name}_scales") for slot in slots),
            self._tensors("masters"),
            self._tensors("cast_out"),
            self.rows,
            self.result,
            self.options,
            self.tally,
        )
        outputs = [self.params, *self._state.values(), grads if self.options.zero_grads else None]
        self._outputs = [column for column in outputs if column and column.has_versions]
        self._columns, self._backend, self._step, self.grads = columns, backend, step, grads

    def read_grads(self, value: Any) -> None:
        """Takes the gradients of the next step, structured like the parameters. That step lets go of them."""
        self._borrows_grads = True
        grads, self.sparse = read_grads(self._engine, self.grads, value, self.params, self._reading)
        if grads is not self.grads:
            self._bind(grads)

    def check(self) -> None:
        """Raises what `step` would about the tensors and the settings, and writes nothing."""
        self._step.grad_indices = indices_of(self.sparse)
        self._engine.run(self._backend.check, self._columns, (), self._step)

    def _admit_sparse(self, sparse: SparseGrads) -> None:
        if self.options.zero_grads:
            raise ValueError(
                f"zero_grads=True cannot zero {self.grads.label(min(sparse))}, which is sparse; leave it off"
            )
        if self.tally is not None:
            # A sparse sum is added up only now, and so its tally has no measure yet.
            for row, rows in sparse.items():
                self._engine.norm(read("sum", rows.values), self.tally.part(row))

    def _versioned(self) -> Sequence[Any]:
        """The PyTorch tensors that a step may write. A row with no gradient is only copied out."""
        rows = self.grads.present_rows()
        # On a GPU the host's copy of the terms is all zeros unless the front end keeps it up.
        if (tally := self.tally) is not None and (tally.twins is None or tally.terms.any()):
            rows = tally.terms.tolist()
        if len(self._outputs) == 1:
            return self.params.versioned(rows)
        cast_out = self._state.get("cast_out")
        return [x for column in self._outputs for x in column.versioned(None if column is cast_out else rows)]

    def step(
        self,
        grad_multiplier: Scalar = 1.0,
        known_norm: Scalar | None = None,
        *,
        skip: Any = False,
        reduce: Reduce | None = None,
    ) -> StepResult:
        """The arguments are the fields of `Step`."""
        try:
            grad_indices = None
            if self.sparse:
                self._admit_sparse(self.sparse)
                grad_indices = indices_of(self.sparse)
            step, written = self._step, ()
            step.grad_multiplier, step.known_norm, step.skip = grad_multiplier, known_norm, skip
            step.reduce, step.grad_indices = reduce, grad_indices
            for column in self._outputs:
                if column.from_torch:
                    written = self._versioned()  # type: ignore[assignment]
                    break
            measured: Any = self._engine.run(self._backend.step, self._columns, written, step)
        finally:
            self.sparse = self._step.grad_indices = None
            if self._borrows_grads:
                self.grads.release()
        # A clip by value is measured with the multiplier already in.
        factor = 1.0 if self._clamps else grad_multiplier
        if type(measured) is Receipt:
            return DeviceStepResult(measured, factor, self._pack_norms)
        return StepResult(self.result, measured and (measured, factor, self._pack_norms))
