"""Private: the one engine. Every front end reads its arrays into columns and hands them over here."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ._arrays import Column
from ._errors import explain
from ._indices import check_slices, sort_sparse_grads
from .kernels import select_backend
from .kernels.protocol import Clipping, Context, Refusal, Step, Threads
from .kernels.tables import Array, Measures, Tally, Tensors

T = TypeVar("T")

_SKIPS_BEFORE_WARNING = 32


class StepResult:
    """What one step did. It stays valid after later steps."""

    __slots__ = ("_grad_norm", "_skipped")

    def __init__(self, _record: Array) -> None:
        _, skipped, has_norm, grad_norm, *_ = _record.item()
        self._grad_norm: float | None = grad_norm if has_norm else None
        self._skipped = bool(skipped)

    @property
    def grad_norm(self) -> float | None:
        """The global norm after the multiplier and `clip_value`, or None without a clip by norm."""
        return self._grad_norm

    @property
    def skipped(self) -> bool:
        """Whether the step left every weight, moment and step count as it was."""
        return self._skipped

    def __repr__(self) -> str:
        return f"StepResult(grad_norm={self.grad_norm}, skipped={self.skipped})"


def warn_of_endless_skips(record: Array, stacklevel: int) -> None:
    """Call it after a skipped step. It warns once in a run of them."""
    if record["skips_in_a_row"][0] == _SKIPS_BEFORE_WARNING:
        warnings.warn(
            f"AdamW skipped {_SKIPS_BEFORE_WARNING} steps in a row: the gradients are not finite, and "
            "nothing is being learned",
            RuntimeWarning,
            stacklevel=stacklevel + 1,
        )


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


def _run(
    call: Callable[[], T], columns: Mapping[str, Column | None], *written: tuple[Column | None, Array | None]
) -> T:
    """Words a refusal, or else marks the given rows of the outputs as written."""

    def mark() -> None:
        for column, rows in written:
            if column is not None:
                column.mark_written(rows)

    try:
        result = call()
        mark()
    except Refusal as refusal:
        raise explain(refusal, columns) from None
    except BaseException:
        # An interrupt may have come just after the write. Marking too often does no harm.
        mark()
        raise
    return result


class Engine:
    """Runs calls on one back end. Calls share a workspace, so one engine serves one thread at a time."""

    def __init__(self, backend: str | None) -> None:
        self._backend = select_backend(backend)
        self._context = Context()

    def use_threads(self, threads: Threads) -> None:
        self._context.threads = threads

    def _describe_step(
        self, columns: StepColumns, options: Mapping[str, Any]
    ) -> tuple[Step, dict[str, Column | None]]:
        if indices := options.get("grad_indices"):
            assert columns.grads is not None, "indices come with gradients"
            grads, indices = sort_sparse_grads(columns.params, columns.grads, indices)
            columns, options = columns._replace(grads=grads), {**options, "grad_indices": indices}
        named = columns._asdict()
        tensors: dict[str, Any] = {name: _tensors(column) for name, column in named.items()}
        return Step(**tensors, **options), named

    def check_step(self, columns: StepColumns, **options: Any) -> None:
        """Raises what `step` would about the tensors, and writes nothing."""
        step, named = self._describe_step(columns, options)
        _run(lambda: self._backend.check(self._context, step), named)

    def step(self, columns: StepColumns, **options: Any) -> StepResult:
        """`options` are the fields of `Step` that are not tensors. `grad_indices` need not be sorted."""
        step, named = self._describe_step(columns, options)
        rows = _rows_with_gradient(columns.grads, step.tally)
        updated = (
            (column, rows)
            for column in (columns.params, columns.m, columns.v, columns.v_max, columns.masters)
        )
        zeroed = columns.grads if step.zero_grads else None
        _run(
            lambda: self._backend.step(self._context, step),
            named,
            *updated,
            (columns.cast_out, None),
            (zeroed, None),
        )
        return StepResult(step.result)

    def norm(self, tensors: Column, measures: Measures | None = None) -> float:
        return _run(
            lambda: self._backend.norm(self._context, tensors.tensors, measures), {"tensors": tensors}
        )

    def accumulate(
        self,
        sums: Column,
        grads: Column,
        *,
        scale: float = 1.0,
        overwrite: bool = False,
        tally: Tally | None = None,
    ) -> float:
        return _run(
            lambda: self._backend.accumulate(
                self._context, sums.tensors, grads.tensors, scale, overwrite, tally
            ),
            {"sums": sums, "grads": grads},
            (sums, None if overwrite else _rows_with_gradient(grads)),
        )

    def clip(self, tensors: Column, clipping: Clipping) -> float:
        return _run(
            lambda: self._backend.clip(self._context, tensors.tensors, clipping),
            {"tensors": tensors},
            (tensors, None),
        )

    def scale(self, tensors: Column, factor: float) -> None:
        _run(
            lambda: self._backend.scale(self._context, tensors.tensors, factor),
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
        _run(
            lambda: self._backend.cast(
                self._context, sources.tensors, targets.tensors, *map(_tensors, companions.values())
            ),
            {"sources": sources, "targets": targets, **companions},
            (targets, None),
            (target_masters, None),
        )

    def gather(self, source: Column, indices: Array, target: Column) -> None:
        """`indices` is a vector from `read_indices`, here and in `scatter` and `step`."""
        check_slices(target, indices, source)
        _run(
            lambda: self._backend.gather(self._context, source.tensors, indices, target.tensors),
            {"sources": source, "targets": target},
            (target, None),
        )

    def scatter(self, target: Column, indices: Array, updates: Column, op: str) -> None:
        check_slices(updates, indices, target)
        _run(
            lambda: self._backend.scatter(self._context, target.tensors, indices, updates.tensors, op),
            {"targets": target, "updates": updates},
            (target, None),
        )
