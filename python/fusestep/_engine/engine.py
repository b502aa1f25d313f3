"""Private: the one engine. Every front end reads its arrays into columns and hands them over here."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._arrays import Column
from .._arrays.errors import mixed_devices
from ..kernels import select_backend
from ..kernels.devices import Twins
from ..kernels.native.cuda import CudaBackend
from ..kernels.protocol import Clipping, Context, Refusal, Scalar, Step, Threads
from ..kernels.tables import Array, Measures, Tally, Tensors
from .indices import check_slices, sort_sparse_grads
from .refusals import explain
from .results import DeviceStepResult, StepResult

T = TypeVar("T")


class StepColumns(NamedTuple):
    params: Column
    grads: Column | None
    m: Column
    v: Column
    v_max: Column | None = None
    masters: Column | None = None
    cast_out: Column | None = None
    m_scales: Column | None = None
    v_scales: Column | None = None
    v_max_scales: Column | None = None


def _tensors(column: Column | None) -> Tensors | None:
    return None if column is None else column.tensors


def _rows_with_gradient(grads: Column | None, tally: Tally | None = None) -> Array | None:
    """A mask, or None for all."""
    if grads is None:
        return None
    present = grads.tensors.rows["dtype"] if tally is None else tally.terms
    return None if np.count_nonzero(present) == len(present) else present != 0


def _first_with_memory(column: Column) -> int | None:
    rows = np.flatnonzero(column.tensors.rows["dtype"]).tolist()
    return next((row for row in rows if (tensor := column.tensors[row]) and 0 not in tensor.shape), None)


def _refuse_other_devices(columns: Iterable[Column | None], witness: Column) -> None:
    device = witness.tensors.device
    for column in filter(None, columns):
        if column.tensors.device != device and (row := _first_with_memory(column)) is not None:
            witness_label = witness.label(_first_with_memory(witness) or 0)
            raise mixed_devices(column.label(row), column.tensors.device, witness_label, device)


def _require_cpu(what: str, *columns: Column) -> None:
    for column in columns:
        if column.tensors.device is not None:
            raise ValueError(f"{what} runs on the CPU only, but {column.name} is on {column.tensors.device}")


class Engine:
    """Runs calls on one back end. Calls share a workspace, so one engine serves one thread at a time."""

    def __init__(self, backend: str | None) -> None:
        self._name, self._backend = backend, select_backend(backend)
        self._context = Context()

    def use_threads(self, threads: Threads) -> None:
        self._context.threads = threads

    def use_twins(self, twins: Twins | None) -> None:
        """Steps on a GPU then keep their result, counts and tally in these twins of their own arrays."""
        self._context.twins = twins

    def _backend_for(self, columns: Mapping[str, Column | None]) -> Any:
        for column in columns.values():
            if column is not None and (device := column.tensors.device) is not None:
                break
        else:
            return self._backend
        _refuse_other_devices(columns.values(), column)
        if self._name not in (None, "c"):
            _require_cpu(f"backend {self._name!r}", column)
        return CudaBackend(device)

    def _run(
        self,
        call: Callable[[Any], T],
        columns: Mapping[str, Column | None],
        *written: tuple[Column | None, Array | None],
    ) -> T:
        """Words a refusal, or else marks the given rows of the outputs as written."""

        def mark() -> None:
            for column, rows in written:
                if column is not None:
                    column.mark_written(rows)

        backend = self._backend_for(columns)
        try:
            result = call(backend)
            mark()
        except Refusal as refusal:
            raise explain(refusal, columns) from None
        except BaseException:
            # An interrupt may have come just after the write. Marking too often does no harm.
            mark()
            raise
        return result

    def _describe_step(
        self, columns: StepColumns, options: Mapping[str, Any]
    ) -> tuple[Step, dict[str, Column | None]]:
        if indices := options.get("grad_indices"):
            assert columns.grads is not None, "indices come with gradients"
            _require_cpu("a sparse step", columns.params, columns.grads)
            grads, indices = sort_sparse_grads(columns.params, columns.grads, indices)
            columns, options = columns._replace(grads=grads), {**options, "grad_indices": indices}
        named = columns._asdict()
        tensors: dict[str, Any] = {name: _tensors(column) for name, column in named.items()}
        return Step(**tensors, **options), named

    def check_step(self, columns: StepColumns, **options: Any) -> None:
        """Raises what `step` would about the tensors, and writes nothing."""
        step, named = self._describe_step(columns, options)
        self._run(lambda backend: backend.check(self._context, step), named)

    def step(self, columns: StepColumns, **options: Any) -> StepResult:
        """`options` are the fields of `Step` that are not tensors. `grad_indices` need not be sorted."""
        step, named = self._describe_step(columns, options)
        rows = _rows_with_gradient(columns.grads, step.tally)
        updated = (
            (column, rows)
            for column in (columns.params, columns.m, columns.v, columns.v_max, columns.masters)
        )
        zeroed = columns.grads if step.zero_grads else None
        receipt = self._run(
            lambda backend: backend.step(self._context, step),
            named,
            *updated,
            (columns.cast_out, None),
            (zeroed, None),
        )
        return StepResult(step.result) if receipt is None else DeviceStepResult(receipt)

    def norm(self, tensors: Column, measures: Measures | None = None) -> Scalar:
        return self._run(
            lambda backend: backend.norm(self._context, tensors.tensors, measures), {"tensors": tensors}
        )

    def accumulate(
        self,
        sums: Column,
        grads: Column,
        *,
        scale: Scalar = 1.0,
        overwrite: bool = False,
        tally: Tally | None = None,
    ) -> Scalar:
        return self._run(
            lambda backend: backend.accumulate(
                self._context, sums.tensors, grads.tensors, scale, overwrite, tally
            ),
            {"sums": sums, "grads": grads},
            (sums, None if overwrite else _rows_with_gradient(grads)),
        )

    def clip(self, tensors: Column, clipping: Clipping) -> Scalar:
        return self._run(
            lambda backend: backend.clip(self._context, tensors.tensors, clipping),
            {"tensors": tensors},
            (tensors, None),
        )

    def scale(self, tensors: Column, factor: Scalar) -> None:
        self._run(
            lambda backend: backend.scale(self._context, tensors.tensors, factor),
            {"tensors": tensors},
            (tensors, None),
        )

    def cast(
        self,
        sources: Column,
        targets: Column,
        *,
        source_masters: Column | None = None,
        target_masters: Column | None = None,
        source_scales: Column | None = None,
        target_scales: Column | None = None,
    ) -> None:
        companions = {
            "source_masters": source_masters,
            "target_masters": target_masters,
            "source_scales": source_scales,
            "target_scales": target_scales,
        }
        self._run(
            lambda backend: backend.cast(
                self._context, sources.tensors, targets.tensors, *map(_tensors, companions.values())
            ),
            {"sources": sources, "targets": targets, **companions},
            (targets, None),
            (target_masters, None),
        )

    def gather(self, source: Column, indices: Array, target: Column) -> None:
        """`indices` is a vector from `read_indices`, here and in `scatter` and `step`."""
        _require_cpu("gather", source, target)
        check_slices(target, indices, source)
        self._run(
            lambda backend: backend.gather(self._context, source.tensors, indices, target.tensors),
            {"sources": source, "targets": target},
            (target, None),
        )

    def scatter(self, target: Column, indices: Array, updates: Column, op: str) -> None:
        _require_cpu("scatter", target, updates)
        check_slices(updates, indices, target)
        self._run(
            lambda backend: backend.scatter(self._context, target.tensors, indices, updates.tensors, op),
            {"targets": target, "updates": updates},
            (target, None),
        )
