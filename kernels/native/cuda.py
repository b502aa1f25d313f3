"""Private: the C back end for tensors on a GPU. Calls queue their work, and only `Measures` make one wait."""

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..devices import Device, DeviceScalar, Twins, Vector
from ..library import ffi, shared_library_path
from ..protocol import Clipping, Context, Scalar, Step
from ..tables import RESULT, TENSOR, Array, Groups, Measures, Tally, Tensors, address_of
from . import abi


def library_path() -> str:
    return shared_library_path("fusestep_cuda")


@functools.cache
def _library() -> Any:
    """The library, or a string that says why it cannot run."""
    if not os.path.exists(library_path()):
        return "fusestep was built without CUDA; install it again with nvcc 12 or newer on the PATH"
    try:
        library = ffi.dlopen(library_path())
    except OSError as error:
        return f"fusestep's CUDA library did not load ({error})"
    fault = abi.new_struct("fusestep_fault")
    if status := library.fusestep_device_count(ffi.new("int32_t *"), fault):
        reason = abi.refusal(status, fault).other_field
        return f"there is no GPU of sm_75 or newer, or no driver for the CUDA that built fusestep ({reason})"
    return library


def why_unavailable() -> str | None:
    """Asking starts the CUDA driver, if there is one."""
    return library if isinstance(library := _library(), str) else None


def load() -> Any:
    if isinstance(library := _library(), str):
        raise RuntimeError(f"CUDA arrays cannot be used: {library}")
    return library


class Receipt(NamedTuple):
    """A step's own copies of its fusestep_result and, if it measured, of its rows' measures."""

    device: Device
    vector: Vector
    measures: Vector | None


def _pointer(ctype: str, address: int) -> Any:
    return ffi.cast(f"{ctype} *", address)


def _edited(records: Array, field: str, addresses: Sequence[int] | Array) -> Array:
    """A copy of some records, with one of their pointers changed."""
    # The copy is made as bytes, since NumPy copies records field by field.
    copy = records.view(np.uint8).copy().view(records.dtype)
    copy[field] = addresses
    return copy


class _Call:
    """The device's side of a call, or of a step's phases. It keeps alive what their structs point to."""

    def __init__(self, context: Context, device: Device, first: Tensors) -> None:
        self.lib, self._context, self._device, self._first = load(), context, device, first
        size = self.lib.fusestep_device_workspace_bytes(first.pointer, len(first), TENSOR.itemsize)
        # The workspace is always new: only the framework knows when a stream or a graph is done with it.
        self._kept: list[object] = [workspace := device.empty(size, "uint8")]
        self.struct = abi.new_struct(
            "fusestep_device",
            ordinal=device.ordinal,
            stream=_pointer("void", device.stream()),
            workspace=_pointer("void", device.address(workspace)),
            workspace_bytes=size,
        )

    def scalar(self, value: Scalar, host_flag: int) -> Any:
        if isinstance(value, DeviceScalar):
            return _pointer("double", value._address)
        self.struct.flags |= host_flag
        self._kept.append(pointer := ffi.new("double *", value))
        return pointer

    def skip(self, value: Scalar) -> Any:
        if isinstance(value, DeviceScalar):
            self._kept.append(flag := self._device.converted(value._vector, "int32"))
            return _pointer("int32_t", self._device.address(flag))
        self.struct.flags |= self.lib.FUSESTEP_HOST_SKIP
        self._kept.append(pointer := ffi.new("int32_t *", bool(value)))
        return pointer

    def groups(self, groups: Groups) -> Any:
        if groups.device_rates is None:
            self.struct.flags |= self.lib.FUSESTEP_HOST_RATES
            return abi.buffer_of("fusestep_group", groups.records)
        # A replay cannot raise, so it takes any rate as it is, where it would otherwise skip in silence.
        if self._device.capturing():
            self.struct.flags |= self.lib.FUSESTEP_ANY_RATE
        self._kept.append(records := _edited(groups.records, "lr", [x._address for x in groups.device_rates]))
        return abi.buffer_of("fusestep_group", records)

    def measures(self, vector: Vector) -> tuple[Any, Any]:
        """The pointers to the two halves of a vector that holds `Measures.both`."""
        self._kept.append(vector)
        sum_squares = _pointer("double", self._device.address(vector))
        return sum_squares, sum_squares + len(self._first)

    def new_norm(self) -> tuple[DeviceScalar, Any]:
        norm = DeviceScalar(self._device, self._device.empty(1, "float64"))
        return norm, _pointer("double", norm._address)

    def run(self, function: Any, *arguments: object, flags: int = 0) -> None:
        native = self._context.native
        native.isa, native.flags = 0, flags
        try:
            native.device = self.struct
            abi.call(self.lib, self._context, function, self._first, arguments)
        finally:
            native.device = abi.NULL


class CudaBackend:
    """Follows `Backend` without gathers and scatters. A norm is a `DeviceScalar`; a step gives a `Receipt`.

    Steps keep their result and counts in `Context.twins`. A step without twins keeps nothing.
    """

    def __init__(self, device: Device) -> None:
        self._device = device

    def _step_args(self, call: _Call, twins: Twins | None, step: Step) -> Any:
        lib, args, rows = call.lib, abi.adamw_args(step), step.rows
        args.grad_multiplier = call.scalar(step.grad_multiplier, lib.FUSESTEP_HOST_MULTIPLIER)
        if step.known_norm is not None:
            args.known_norm = call.scalar(step.known_norm, lib.FUSESTEP_HOST_KNOWN_NORM)
        args.skip, args.groups = call.skip(step.skip), call.groups(rows.groups)
        if step.tally is not None:
            args.sum_squares, args.largest, args.terms, args.batches = step.tally.pointers
        if isinstance(rows.counts, Tensors):
            return args
        if twins is None:
            call.struct.flags |= lib.FUSESTEP_HOST_STEPS
            return args
        if step.prepared is None:
            offsets = rows.records["steps"] - np.uint64(address_of(rows.counts))
            step.prepared = _edited(rows.records, "steps", offsets + np.uint64(twins.address(rows.counts)))
        args.rows = abi.buffer_of("fusestep_row", step.prepared)
        return args

    def check(self, context: Context, step: Step) -> None:
        call = _Call(context, self._device, step.params)
        args = self._step_args(call, None, step)
        call.run(call.lib.fusestep_adamw, args, call.lib.FUSESTEP_STEP, flags=abi.CHECK_ONLY)

    def _read_measures(self, vector: Vector, count: int) -> Measures:
        return Measures(count, self._device.read(vector, "uint8"))

    def step(self, context: Context, step: Step) -> Receipt:
        device, twins, tally, count = self._device, context.twins, step.tally, len(step.params)
        if twins is None:
            device.refuse_capture("this call has a fixed step number", "use fusestep.AdamW, which counts")
        call = _Call(context, device, step.params)
        function, args = call.lib.fusestep_adamw, self._step_args(call, twins, step)
        result = device.full(RESULT.itemsize, "uint8") if twins is None else twins.vector(step.result)
        args.result = _pointer("fusestep_result", device.address(result))
        phases = abi.plan_phase(context, step) | (0 if step.is_measured else abi.MEASURE)
        measured = None
        if tally is None and (step.needs_measures or step.reduce):
            args.sum_squares, args.largest = call.measures(measured := device.empty(16 * count, "uint8"))
        if step.reduce or (tally and step.needs_measures):
            if phases:
                call.run(function, args, phases)
            phases = 0
            if tally and tally.twins:
                # Deciding empties the tally's own measures.
                measured = device.converted(tally.twins.vector(tally.words)[: 16 * count], "uint8")
        if step.reduce:
            if step.reduce(measures := self._read_measures(measured, count)):
                args.skip = call.skip(True)
            args.sum_squares, args.largest = call.measures(
                device.written(measures.both.ravel().view(np.uint8))
            )
        call.run(function, args, phases | abi.DECIDE | abi.APPLY)
        if step.reduce and tally:
            tally.clear()
        context.planned = step
        own_result = result if twins is None else device.converted(result, "uint8")
        return Receipt(device, own_result, measured if step.needs_measures else None)

    def norm(self, context: Context, tensors: Tensors, measures: Measures | None) -> DeviceScalar:
        call = _Call(context, self._device, tensors)
        norm, address = call.new_norm()
        measured = None if measures is None else self._device.empty(16 * len(tensors), "uint8")
        halves = (abi.NULL, abi.NULL) if measured is None else call.measures(measured)
        call.run(call.lib.fusestep_norm, abi.table("fusestep_norm_args", 0, tensors, *halves, address))
        if measures is not None:
            measures.both[...] = self._read_measures(measured, len(tensors)).both
        return norm

    def accumulate(
        self,
        context: Context,
        sums: Tensors,
        grads: Tensors,
        scale: Scalar,
        overwrite: bool,
        tally: Tally | None,
    ) -> DeviceScalar:
        call = _Call(context, self._device, sums)
        args = abi.table("fusestep_accumulate_args", abi.OVERWRITE * overwrite, sums, grads.pointer)
        args.scale = call.scalar(scale, call.lib.FUSESTEP_HOST_MULTIPLIER)
        norm, args.norm = call.new_norm()
        if tally is not None:
            assert tally.twins is not None, "the tally was made for this device"
            args.sum_squares, args.largest, args.terms, args.batches = tally.pointers
        call.run(call.lib.fusestep_accumulate, args)
        return norm

    def clip(self, context: Context, tensors: Tensors, clipping: Clipping) -> Scalar:
        call = _Call(context, self._device, tensors)
        norm, address = call.new_norm() if clipping.value is None else (0.0, abi.NULL)
        call.run(call.lib.fusestep_clip, abi.clip_args(tensors, clipping, address))
        return norm

    def scale(self, context: Context, tensors: Tensors, factor: Scalar) -> None:
        call = _Call(context, self._device, tensors)
        address = call.scalar(factor, call.lib.FUSESTEP_HOST_MULTIPLIER)
        call.run(call.lib.fusestep_scale, abi.table("fusestep_scale_args", 0, tensors, address))

    def cast(self, context: Context, sources: Tensors, *others: Tensors | None) -> None:
        call = _Call(context, self._device, sources)
        call.run(
            call.lib.fusestep_cast, abi.table("fusestep_cast_args", 0, sources, *map(abi.pointer, others))
        )
