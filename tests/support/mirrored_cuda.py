"""The CUDA back end for tests that hold NumPy arrays: each call's memory goes to the device and back,
with its strides, alignment and aliasing as they are."""

import contextlib
import ctypes
import dataclasses
from unittest import mock

import numpy as np

from fusestep._arrays.cupy_arrays import CupyDevice
from fusestep._engine import arguments as _arguments
from fusestep._engine import engine as _engine
from fusestep.kernels import select_backend
from fusestep.kernels.devices import Twins
from fusestep.kernels.native.cuda import CudaBackend
from fusestep.kernels.protocol import Context
from fusestep.kernels.tables import Rows, Tally, Tensors, numpy_dtype

ALIGNMENT = 16
DEVICE = CupyDevice(0)


def _extent(tensor):
    reaches = [stride * (length - 1) for length, stride in zip(tensor.shape, tensor.strides, strict=True)]
    low = tensor.address + sum(reach for reach in reaches if reach < 0)
    return low, tensor.address + sum(reach for reach in reaches if reach > 0) + numpy_dtype(
        tensor.dtype
    ).itemsize


def _spans(columns):
    """The ranges of addresses that the tensors touch, merged where they meet."""
    tensors = (column[row] for column in columns for row in range(len(column)))
    spans = []
    for low, high in sorted(_extent(tensor) for tensor in tensors if tensor and 0 not in tensor.shape):
        if spans and low <= spans[-1][1]:
            spans[-1][1] = max(high, spans[-1][1])
        else:
            spans.append([low, high])
    return spans


@contextlib.contextmanager
def _mirrored(arguments, books=()):
    """Yields a context, and the arguments with every column moved."""
    flat = [x for argument in arguments for x in (argument if type(argument) is tuple else [argument])]
    spans = _spans([x for x in flat if isinstance(x, Tensors)])
    tallies = {}
    hosts = [np.frombuffer((ctypes.c_char * (high - low)).from_address(low), np.uint8) for low, high in spans]
    copies = [
        np.concatenate([np.zeros(low % ALIGNMENT, np.uint8), host])
        for (low, _), host in zip(spans, hosts, strict=True)
    ]
    context = Context()
    context.twins = twins = Twins(DEVICE, [*copies, *books])
    lows = np.array([0, *(low for low, _ in spans)], np.int64)
    shifts = np.array(
        [
            0,
            *(
                twins.address(copy) + low % ALIGNMENT - low
                for (low, _), copy in zip(spans, copies, strict=True)
            ),
        ]
    )

    def moved(column):
        if type(column) is tuple:
            return tuple(map(moved, column))
        if isinstance(column, Tally):
            tallies[column] = twin = Tally(len(column.terms), DEVICE)
            twin.twins.push([column.words])
            return twin
        if not isinstance(column, Tensors):
            return column
        rows = column.rows.copy()
        addresses = rows["data"].astype(np.int64)
        rows["data"] = addresses + shifts[np.searchsorted(lows, addresses, "right") - 1]
        return Tensors(rows, [column], DEVICE)

    twins.push()
    yield context, list(map(moved, arguments))
    twins.pull()
    for tally, twin in tallies.items():
        twin.twins.pull([tally.words])
    for host, copy in zip(hosts, copies, strict=True):
        # Some of it may be mapped read-only.
        if not np.array_equal(host, written := copy[-len(host) :]):
            host[:] = written


class MirroredBackend:
    def __init__(self):
        self._cuda, self._cpu = CudaBackend(DEVICE), select_backend("c")
        self.gather, self.scatter = self._cpu.gather, self._cpu.scatter
        self.coalesce = self._cpu.coalesce

    def _call(self, name, *arguments):
        with _mirrored(arguments) as (context, moved):
            result = getattr(self._cuda, name)(context, *moved)
        return None if result is None else float(result)

    def _step(self, name, context, step):
        if step.grad_indices:  # the CPU's alone, like gathers and scatters
            return getattr(self._cpu, name)(context, step)
        fields, rows = [field.name for field in dataclasses.fields(step) if field.init], step.rows
        books = [step.result, None if rows.float_counts else rows.counts]
        with _mirrored([rows.counts, *(getattr(step, field) for field in fields)], books) as (context, moved):
            step = dataclasses.replace(step, **dict(zip(fields, moved[1:], strict=True)))
            if rows.float_counts:
                step.rows = Rows(rows.groups, moved[0], rows._count_of_row)
                step.rows.records[["position", "offset"]] = rows.records[["position", "offset"]]
            receipt = getattr(self._cuda, name)(context, step)
        if receipt is not None and receipt.measures is not None:
            return DEVICE.read(receipt.measures, "uint8")[: 8 * len(step.params)].tobytes()

    def check(self, context, step):
        self._step("check", context, step)

    def step(self, context, step):
        return self._step("step", context, step)

    def norm(self, _, *arguments):
        return self._call("norm", *arguments)

    def accumulate(self, context, sums, grads, scale, overwrite, tally, grad_indices=None):
        if grad_indices:
            return self._cpu.accumulate(context, sums, grads, scale, overwrite, tally, grad_indices)
        return self._call("accumulate", sums, grads, scale, overwrite, tally)

    def clip(self, _, *arguments):
        return self._call("clip", *arguments)

    def scale(self, _, *arguments):
        self._call("scale", *arguments)

    def cast(self, _, *arguments):
        self._call("cast", *arguments)


@contextlib.contextmanager
def in_place_of_c():
    """CuPy, or its stand-in, must be imported."""
    backend = MirroredBackend()
    with (
        mock.patch.object(
            _engine, "select_backend", lambda name: backend if name in (None, "c") else select_backend(name)
        ),
        # The functions' idle arguments have engines, which have chosen their back ends.
        mock.patch.dict(_arguments.idle, clear=True),
    ):
        yield
