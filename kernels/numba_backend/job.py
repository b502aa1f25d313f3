"""Private: one call over a table: its checks, its scratch memory, its threads and its sweeps."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import thread_count
from ..protocol import Refusal, Status, Threads
from ..tables import ABSENT, Array, Measures, Tensors, address_of
from . import calls, pool, walk
from .admit import admit
from .compiling import compiled
from .overlap import find_overlap, overlaps_itself
from .records import SLICES, WRITE, Extent, JobRecord, Operand, Partial, Plan, Sweep

_ELEMENTS_PER_THREAD = 1 << 16  # take about as long to update as a thread does to wake
_PLAN, _EXTENT, _PARTIAL = map(np.dtype, (Plan, Extent, Partial))


class Column(NamedTuple):
    """`dtypes` has the bits `1 << dtype` that are allowed, for all rows or for each."""

    name: str
    tensors: Tensors | None
    access: int
    dtypes: int | Array
    # The name of the column whose scales these are.
    owner: str = ""


def require(holds: Any, field: str, index: int = -1) -> None:
    if not holds:
        raise Refusal(Status.BAD_VALUE, field, index, "", -1, 0)


def require_all(holds: Array, field: str) -> None:
    require(holds.all(), field, int(holds.argmin()) if len(holds) else -1)


def dtypes_in(tensors: Tensors | None, count: int) -> Array:
    return np.full(count, ABSENT) if tensors is None else tensors.rows["dtype"]


class Job:
    """Making one checks the tensors. The first column's shapes cut the table into chunks."""

    def __init__(self, *columns: Column) -> None:
        assert columns[0].tensors is not None
        self.columns, self.count = columns, len(columns[0].tensors)
        self._owners: list[object] = []
        self._plans = np.zeros(self.count + 1, _PLAN)
        self.plans = self._plans[:-1]
        allowed = np.empty((len(columns), self.count), np.int64)
        extents = np.zeros(allowed.size, _EXTENT)
        self._operands = (Operand * len(columns))()
        for i, (_, tensors, access, dtypes, owner) in enumerate(columns):
            allowed[i] = dtypes
            self._operands[i] = Operand(
                tensors.address if tensors else 0, access, address_of(allowed[i]), bool(owner)
            )
        self.record = record = JobRecord(
            count=self.count, operand_count=len(columns), multiplier=1.0, limit=np.inf
        )
        record.operands, record.plans = ctypes.addressof(self._operands), address_of(self._plans)
        record.extents = address_of(extents)
        compiled(admit).call(ctypes.addressof(record))
        if record.status:
            raise self._refusal(Status(record.status), record.fault_field, record.fault_row, allowed)
        self._check_overlap(extents)

    def _refusal(self, status: Status, column: int, row: int, allowed: Array) -> Refusal:
        other = (
            (self.columns[column].owner or self.columns[0].name, row)
            if status == Status.SHAPE_MISMATCH
            else ("", -1)
        )
        dtypes = (
            int(allowed[column, row]) % SLICES if status in (Status.BAD_DTYPE, Status.MISSING_TENSOR) else 0
        )
        return Refusal(status, self.columns[column].name, row, *other, dtypes)

    def _check_overlap(self, extents: Array) -> None:
        """Tensors are numbered column by column."""

        def view(number: int) -> Array:
            tensors = self.columns[number // self.count].tensors
            array = tensors.view(number % self.count) if tensors else None
            assert array is not None, "it has an extent"
            return array

        def place(number: int) -> tuple[str, int]:
            return self.columns[number // self.count].name, number % self.count

        outputs = [column.access & WRITE != 0 for column in self.columns]
        if not any(outputs):
            return
        written = np.array(outputs).repeat(self.count)
        for number in (extents["tangled"] & written).nonzero()[0].tolist():
            if status := overlaps_itself(view(number)):
                raise Refusal(status, *place(number), *place(number), 0)
        if clash := find_overlap(extents["low"], extents["high"], written, view):
            raise Refusal(clash.status, *place(clash.output), *place(clash.other), 0)

    def keep(self, array: Array) -> int:
        """The address of an array, which now lives as long as the job."""
        self._owners.append(array)
        return address_of(array)

    def index(self, row: int, indices: Array, slices: Tensors, whole: Tensors, field: str) -> None:
        """Checks the indices that tie `slices` to those of `whole`. A gradient's must be sorted."""
        part, tensor = slices[row], whole[row]
        assert part is not None and tensor is not None and indices.shape == part.shape[:1], (
            "they were checked"
        )
        bad = (indices < 0) | (indices >= tensor.shape[0])
        if field == "grad_indices":
            bad[1:] |= indices[1:] < indices[:-1]
        if bad.any():
            raise Refusal(Status.BAD_INDEX, field, row, "", int(bad.argmax()), 0)
        plan = self.plans[row]
        plan["indexed"] = plan["in_c_order"] = 1
        plan["indices"], plan["slice_elements"] = self.keep(indices), math.prod(part.shape)

    def use_threads(self, threads: Threads, task: Callable[[int, int], None] = walk.run_task) -> None:
        """Starts them, so that a refusal comes before anything is written."""
        record, count = self.record, threads.num_threads
        require(0 <= count <= thread_count.MAX_THREADS, "num_threads")
        if threads.parallel_for and count < 2:
            # For a host's pool the count only sizes the tasks.
            count = thread_count.MAX_THREADS
        record.threads = min(count or thread_count.current(), record.elements // _ELEMENTS_PER_THREAD)
        if record.threads < 2:
            return
        record.run_task = compiled(task).address
        if threads.parallel_for:
            record.parallel_for, record.pool = threads.parallel_for, threads.pool
        else:
            record.parallel_for, crew = pool.reserve(record.threads)
            record.pool = ctypes.addressof(crew)
            self._owners.append(crew)

    def measure_into(self, measures: Measures | None) -> None:
        measures = measures or Measures(self.count)
        self.record.sum_squares, self.record.largest = (
            self.keep(measures.sum_squares),
            self.keep(measures.largest),
        )
        self.record.partials = self.keep(np.empty(self.record.chunks, _PARTIAL))

    def sweep(
        self,
        loops: Sequence[int],
        *,
        columns: Sequence[str] | None = None,
        measures: bool = False,
        fill: Callable[..., None] | None = None,
    ) -> int:
        """The address of a pass with a loop for each row, which gets the named columns or else all.

        In indexed rows, `fill` makes what the loop gets for the job's second column.
        """
        self.record.run_sweep = compiled(walk.run_sweep).address
        self.record.run_chunks = compiled(walk.run_chunks).address
        operands, names = self._operands, [column.name for column in self.columns]
        if columns is not None:
            operands = (Operand * len(columns))(*(operands[names.index(name)] for name in columns))
            self._owners.append(operands)
        sweep = Sweep(
            job=ctypes.addressof(self.record),
            operands=ctypes.addressof(operands),
            operand_count=len(operands),
            loops=self.keep(np.array(loops, np.int64)),
            measures=measures,
        )
        if fill is not None:
            sweep.fill, sweep.produced = compiled(fill).address, (columns or names).index(names[1])
        self._owners.append(sweep)
        return ctypes.addressof(sweep)

    def run(self, body: Callable[[int], None]) -> None:
        compiled(calls.enter).call(compiled(body).address, ctypes.addressof(self.record))

    def run_sweep(self, sweep: int) -> None:
        compiled(calls.enter).call(self.record.run_sweep, sweep)
