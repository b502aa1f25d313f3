"""Private: the C back end for tensors on a GPU. Calls queue their work, and only `Measures` make one wait."""

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..devices import Device, DeviceScalar, Twins, Vector
from ..library import ffi, shared_library_path
from ..protocol import Clipping, Context, Scalar, Step
from ..tables import RESULT, TENSOR, Array, Measures, Tally, Tensors, address_of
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
    """It starts the driver, if there is one."""
    return library if isinstance(library := _library(), str) else None


def load() -> Any:
    if isinstance(library := _library(), str):
        raise RuntimeError(f"CUDA arrays cannot be used: {library}")
    return library


class Receipt(NamedTuple):
    """A step's own copy of its fusestep_result."""

    device: Device
    vector: Vector


def _pointer(ctype: str, address: int) -> Any:
    return ffi.cast(f"{ctype} *", address)


def _attach(args: Any, twins: Twins, measures: Measures) -> None:
    args.sum_squares = _pointer("double", twins.address(measures.sum_squares))
    args.largest = _pointer("double", twins.address(measures.largest))


def _attach_tally(args: Any, twins: Twins, tally: Tally) -> None:
    _attach(args, twins, tally)
    args.terms = _pointer("int64_t", twins.address(tally.terms))
    args.batches = _pointer("int64_t", twins.address(tally.batches))


class _Call:
    """The device's side of a call, or of a step's phases. It keeps alive what their structs point to."""

    def __init__(self, context: Context, device: Device, first: Tensors) -> None:
        self.lib, self._context, self._device, self._first = load(), context, device, first
        size = self.lib.fusestep_device_workspace_bytes(
            _pointer("fusestep_tensor", first.address), len(first), TENSOR.itemsize
        )
        # A new one each time, since only the framework knows when a stream or a graph is done with it.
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

    def edited(self, ctype: str, records: Array, field: str, addresses: Sequence[int] | Array) -> Any:
        """A copy of some records, with one of their pointers changed."""
        # As bytes, since NumPy copies records field by field.
        self._kept.append(copy := records.view(np.uint8).copy().view(records.dtype))
        copy[field] = addresses
        return _pointer(ctype, address_of(copy))

    def norm_for(self, args: Any) -> DeviceScalar:
        norm = DeviceScalar(self._device, self._device.empty(1, "float64"))
        args.norm = _pointer("double", norm._address)
        return norm

    def run(self, function: Any, *arguments: object, flags: int = 0) -> None:
        struct = abi.new_struct("fusestep_context", device=self.struct, flags=flags)
        abi.call(self.lib, self._context, struct, function, self._first, arguments)


class CudaBackend:
    """Follows `Backend`, without gathers and scatters, and with `DeviceScalar` for norms.

    What steps keep between them, it finds in `Context.twins`. A step without those keeps nothing.
    """

    def __init__(self, device: Device) -> None:
        self._device = device

    def _step_args(self, call: _Call, twins: Twins | None, step: Step) -> Any:
        lib, args, rows = call.lib, abi.step_args(step), step.rows
        args.grad_multiplier = call.scalar(step.grad_multiplier, lib.FUSESTEP_HOST_MULTIPLIER)
        if step.known_norm is not None:
            args.known_norm = call.scalar(step.known_norm, lib.FUSESTEP_HOST_KNOWN_NORM)
        args.skip = call.skip(step.skip)
        if (rates := rows.groups.device_rates) is None:
            call.struct.flags |= lib.FUSESTEP_HOST_RATES
        else:
            args.groups = call.edited(
                "fusestep_group", rows.groups.records, "lr", [rate._address for rate in rates]
            )
        if twins is None:
            call.struct.flags |= lib.FUSESTEP_HOST_STEPS * (not rows.float_counts)
            return args
        if not isinstance(rows.counts, Tensors):
            offsets = rows.records["steps"] - np.uint64(address_of(rows.counts))
            args.rows = call.edited(
                "fusestep_row", rows.records, "steps", offsets + np.uint64(twins.address(rows.counts))
            )
        if step.tally is not None:
            _attach_tally(args, twins, step.tally)
        return args

    def check(self, context: Context, step: Step) -> None:
        call = _Call(context, self._device, step.params)
        args = self._step_args(call, None, step)
        call.run(call.lib.fusestep_adamw, args, call.lib.FUSESTEP_STEP, flags=call.lib.FUSESTEP_CHECK_ONLY)

    def step(self, context: Context, step: Step) -> Receipt:
        device, twins = self._device, context.twins
        if twins is None:
            device.refuse_capture("this call has a fixed step number", "use fusestep.AdamW, which counts")
        call = _Call(context, device, step.params)
        lib, args = call.lib, self._step_args(call, twins, step)
        result = device.full(RESULT.itemsize, "uint8") if twins is None else twins.vector(step.result)
        args.result = _pointer("fusestep_result", device.address(result))
        before, after = abi.step_phases(step)
        if step.reduce is None:
            call.run(lib.fusestep_adamw, args, before | after)
        else:
            assert step.tally is None and not isinstance(step.skip, DeviceScalar), "no front end has both"
            measures = Measures(len(step.params))
            _attach(args, theirs := Twins(device, [measures.sum_squares, measures.largest]), measures)
            call.run(lib.fusestep_adamw, args, before)
            theirs.pull()
            args.skip = call.skip(bool(step.reduce(measures)) or step.skip)
            theirs.push()
            call.run(lib.fusestep_adamw, args, after)
        return Receipt(device, result if twins is None else device.converted(result, "uint8"))

    def norm(self, context: Context, tensors: Tensors, measures: Measures | None) -> DeviceScalar:
        call = _Call(context, self._device, tensors)
        args = abi.table("fusestep_norm_args", tensors=tensors)
        norm = call.norm_for(args)
        if measures is not None:
            _attach(args, twins := Twins(self._device, [measures.sum_squares, measures.largest]), measures)
        call.run(call.lib.fusestep_norm, args)
        if measures is not None:
            twins.pull()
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
        args = abi.table("fusestep_accumulate_args", sums=sums, grads=grads)
        args.flags = call.lib.FUSESTEP_OVERWRITE * overwrite
        args.scale, norm = call.scalar(scale, call.lib.FUSESTEP_HOST_MULTIPLIER), call.norm_for(args)
        if tally is not None:
            assert context.twins is not None, "a tally is kept between calls"
            _attach_tally(args, context.twins, tally)
        call.run(call.lib.fusestep_accumulate, args)
        return norm

    def clip(self, context: Context, tensors: Tensors, clipping: Clipping) -> Scalar:
        call, args = _Call(context, self._device, tensors), abi.clip_args(tensors, clipping)
        norm = call.norm_for(args) if clipping.value is None else 0.0
        call.run(call.lib.fusestep_clip, args)
        return norm

    def scale(self, context: Context, tensors: Tensors, factor: Scalar) -> None:
        call = _Call(context, self._device, tensors)
        args = abi.table("fusestep_scale_args", tensors=tensors)
        args.factor = call.scalar(factor, call.lib.FUSESTEP_HOST_MULTIPLIER)
        call.run(call.lib.fusestep_scale, args)

    def cast(self, context: Context, sources: Tensors, *others: Tensors | None) -> None:
        call = _Call(context, self._device, sources)
        call.run(call.lib.fusestep_cast, abi.cast_args(sources, *others))
