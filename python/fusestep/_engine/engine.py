"""Private: the one engine. The front ends read their arrays into columns, and hand those over here."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from .._arrays import Column, read_one
from .._arrays.errors import mixed_devices
from .._arrays.reader import GAVE_UP, UNCHANGED, visit
from .._arrays.torch_tensors import advance_versions
from ..kernels import select_backend, select_for_traced_rule
from ..kernels.devices import Twins
from ..kernels.native.cuda import CudaBackend
from ..kernels.protocol import Backend, Clipping, Context, Refusal, Scalar, Status, Threads
from ..kernels.tables import Array, Measures, Tally
from .indices import check_slices
from .refusals import explain

T = TypeVar("T")
# A call's tensor arguments, under their names in fusestep.h.
Columns = Mapping[str, Column | None]
_COMPANIONS = ("source_masters", "target_masters", "source_scales", "target_scales")


def _first_with_memory(column: Column) -> int | None:
    rows = np.flatnonzero(column.tensors.rows["dtype"]).tolist()
    return next((row for row in rows if (tensor := column.tensors[row]) and 0 not in tensor.shape), None)


def _refuse_other_devices(columns: Columns, witness: Column) -> None:
    device = witness.tensors.device
    for column in filter(None, columns.values()):
        if column.tensors.device != device and (row := _first_with_memory(column)) is not None:
            witness_label = witness.label(_first_with_memory(witness) or 0)
            raise mixed_devices(column.label(row), column.tensors.device, witness_label, device)


def require_cpu(what: str, *columns: Column) -> None:
    for column in columns:
        if column.tensors.device is not None:
            raise ValueError(f"{what} runs on the CPU only, but {column.name} is on {column.tensors.device}")


class Engine:
    """Runs calls on one back end. Calls share a workspace, so one engine serves one thread at a time.

    Steps go through a `BoundTable`, which runs on an engine.
    """

    __slots__ = ("_backend", "_context", "_name", "_slices", "_threads")

    def __init__(self, backend: str | None) -> None:
        self._name, self._backend = backend, select_backend(backend)
        self._context, self._threads = Context(), Threads()
        # The columns of the last call of `coalesce`.
        self._slices: tuple[Column, ...] | None = None

    def use_threads(self, threads: Threads) -> None:
        if threads != self._threads:
            self._context.use_threads(threads)
            self._threads = threads

    def use_twins(self, twins: Twins | None) -> None:
        """Steps on a GPU then keep their result and their counts in these twins of their own arrays."""
        self._context.twins = twins

    def reread(
        self, columns: tuple[Column | None, ...], values: tuple[Any, ...], left_over: list[int] | None = None
    ) -> bool:
        """Reads new values into old columns, as `reader.visit` describes. False means that some row is stale.

        This is the only way in which a column ever changes, so the engine knows when a step needs checking.
        """
        context = self._context
        planned, context.planned = context.planned, None
        outcome = visit(columns, values, True, left_over)
        if outcome == UNCHANGED:
            context.planned = planned
        return outcome != GAVE_UP and not left_over

    def backend_for(self, columns: Columns, traced: bool = False) -> Backend:
        """`traced` says that the call is a step of a rule other than AdamW."""
        for column in columns.values():
            if column is not None and (device := column.tensors.device) is not None:
                _refuse_other_devices(columns, column)
                if traced:
                    raise ValueError(
                        f"{column.name} is on {device}, where fusestep has kernels for AdamW alone; "
                        "other rules run on the CPU, and through fusestep.jax.optimizer on any device"
                    )
                if self._name not in (None, "c"):
                    require_cpu(f"backend {self._name!r}", column)
                return CudaBackend(device)  # type: ignore[return-value]
        return select_for_traced_rule(self._name) if traced else self._backend

    def run(self, call: Callable[..., T], columns: Columns, written: Sequence[Any], *arguments: object) -> T:
        """Calls a back end's method. Words a refusal, or else advances the versions of `written`."""
        try:
            result = call(self._context, *arguments)
            if written:
                advance_versions(written)
        except Refusal as refusal:
            raise explain(refusal, columns) from None
        except BaseException:
            # An interrupt may have come just after the write. Advancing a version too often does no harm.
            if written:
                advance_versions(written)
            raise
        return result

    def norm(self, tensors: Column, measures: Measures | None = None) -> Scalar:
        columns = {"tensors": tensors}
        return self.run(self.backend_for(columns).norm, columns, (), tensors.tensors, measures)

    def accumulate(
        self,
        sums: Column,
        grads: Column,
        scale: Scalar = 1.0,
        overwrite: bool = False,
        tally: Tally | None = None,
        grad_indices: Mapping[int, Array] | None = None,
    ) -> Scalar:
        columns = {"sums": sums, "grads": grads}
        written = sums.versioned(None if overwrite else grads.present_rows()) if sums.from_torch else ()
        call = self.backend_for(columns).accumulate
        sparse = (grad_indices,) if grad_indices else ()  # CUDA's method has no such argument
        return self.run(call, columns, written, sums.tensors, grads.tensors, scale, overwrite, tally, *sparse)

    def coalesce(self, name: str, values: Any, indices: Array, keeps_repeats: bool) -> tuple[Array, Array]:
        """Sorts a sparse gradient's rows and sums their repeats. Returns the sums and their indices.

        `values` is a NumPy array or a PyTorch tensor, and `indices` is a vector from `read_indices`.
        """
        if (shape := tuple(values.shape))[:1] != indices.shape:
            raise ValueError(f"{name} has values of shape {shape} for {len(indices)} indices")
        sums = np.empty(shape, np.float64 if values.itemsize == 8 else np.float32)
        try:
            if self._slices is None or not self.reread(self._slices, (values, sums)):
                self._slices = read_one(name, values), read_one(name, sums)
            source, target = self._slices
            listed = self._backend.coalesce(
                self._context, source.tensors, indices, target.tensors, keeps_repeats
            )
        except Refusal as refusal:
            if refusal.status == Status.BAD_INDEX:
                raise IndexError(f"index {indices[refusal.other_index]} of {name} is out of range") from None
            raise explain(refusal, {"values": dataclasses.replace(source, name=name)}) from None
        finally:
            for column in self._slices or ():
                column.release()
        return sums[: len(listed)], listed

    def clip(self, tensors: Column, clipping: Clipping) -> Scalar:
        columns = {"tensors": tensors}
        return self.run(
            self.backend_for(columns).clip, columns, tensors.versioned(), tensors.tensors, clipping
        )

    def scale(self, tensors: Column, factor: Scalar) -> None:
        columns = {"tensors": tensors}
        self.run(self.backend_for(columns).scale, columns, tensors.versioned(), tensors.tensors, factor)

    def cast(self, sources: Column, targets: Column, **companions: Column | None) -> None:
        """The `companions` are any of source_masters, target_masters, source_scales and target_scales."""
        columns = {"sources": sources, "targets": targets, **companions}
        written, others = targets.versioned(), []
        if companions:
            others = [column and column.tensors for column in map(companions.get, _COMPANIONS)]
            if masters := companions.get("target_masters"):
                written = [*written, *masters.versioned()]
        self.run(self.backend_for(columns).cast, columns, written, sources.tensors, targets.tensors, *others)

    def gather(self, source: Column, indices: Array, target: Column) -> None:
        """`indices` is a vector from `read_indices`, here and in `scatter`."""
        require_cpu("gather", source, target)
        check_slices(target, indices, source)
        columns = {"sources": source, "targets": target}
        self.run(self._backend.gather, columns, target.versioned(), source.tensors, indices, target.tensors)

    def scatter(self, target: Column, indices: Array, updates: Column, op: str) -> None:
        require_cpu("scatter", target, updates)
        check_slices(updates, indices, target)
        columns, written = {"targets": target, "updates": updates}, target.versioned()
        self.run(self._backend.scatter, columns, written, target.tensors, indices, updates.tensors, op)
