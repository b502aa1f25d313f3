"""Private: the tables that back ends work on. They are NumPy records, laid out as in fusestep.h."""

import copy
import ctypes
import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .devices import Device, DeviceScalar, Twins
from .library import constant, ffi
from .rules import ADAMW_SLOTS, Slots, adamw_slots

if TYPE_CHECKING:
    from .tracing.program import Program

Array = NDArray[Any]

ABSENT, FLOAT32, FLOAT64, FLOAT16, BFLOAT16, INT16, INT8, UINT8 = range(8)
FLOATS = FLOAT32, FLOAT64, FLOAT16, BFLOAT16
DTYPE_NAMES = {
    FLOAT32: "float32",
    FLOAT64: "float64",
    FLOAT16: "float16",
    BFLOAT16: "bfloat16",
    INT16: "int16",
    INT8: "int8",
    UINT8: "uint8",
}
DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()}
READ_ONLY = 1
AMSGRAD, MAXIMIZE, KERAS_EPS, LAZY_ROWS = 1, 2, 4, 8
_FIRST_SLOT_FLAG = constant("FS_FIRST_SLOT_FLAG")
# The 8-bit moments that share a scale.
BLOCK = 32


def full_precision(code: int) -> int:
    """The dtype of a float tensor's arithmetic, of its sums, and of its moments unless they are compact."""
    return FLOAT64 if code == FLOAT64 else FLOAT32


@functools.cache
def numpy_dtype(code: int) -> np.dtype[Any]:
    if code != BFLOAT16:
        return np.dtype(DTYPE_NAMES[code])
    import ml_dtypes  # takes half a second, so only those who use bfloat16 in NumPy pay

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def _record(**fields: str) -> np.dtype[np.void]:
    return np.dtype([("size", "u4"), *fields.items()], align=True)


TENSOR = _record(dtype="i4", data="u8", shape="u8", strides="u8", ndim="i4", flags="u4")
GROUP = _record(flags="u4", lr="u8", beta1="f8", beta2="f8", eps="f8", weight_decay="f8", seed="u8")
# An fs_traced_group.
TRACED_GROUP = np.dtype([*GROUP.descr, ("program", "u8"), ("values", "u8")], align=True)
ROW = _record(group="i4", steps="u8", position="i8", offset="i8")
RESULT = _record(
    skipped="u2", has_norm="u2", grad_norm="f8", steps="i8", skipped_steps="i8", skips_in_a_row="i8"
)


def new_records(dtype: np.dtype[np.void], count: int) -> Array:
    records = np.zeros(count, dtype)
    records["size"] = dtype.itemsize
    return records


def address_of(array: Array) -> int:
    """The address of a dense array. `array.ctypes.data` takes three times as long."""
    return int(ffi.cast("uintptr_t", ffi.from_buffer(array)))


class Descriptor(NamedTuple):
    """Where one tensor lies. Strides are in bytes."""

    dtype: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    read_only: bool


class Tensors:
    """One column of a table. `owners` keep its shapes and strides alive; the caller, its data."""

    __slots__ = ("address", "device", "owners", "pointer", "rows")

    def __init__(self, rows: Array, owners: list[object], device: Device | None = None) -> None:
        self.rows = rows
        self.device = device  # None for host memory
        self.pointer = ffi.from_buffer("fusestep_tensor[]", rows)
        self.address = int(ffi.cast("uintptr_t", self.pointer))
        self.owners = owners

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Descriptor | None:
        _, dtype, address, shape, strides, ndim, flags = self.rows[index].item()
        if dtype == ABSENT:
            return None
        read = (ctypes.c_int64 * ndim).from_address
        return Descriptor(dtype, address, tuple(read(shape)), tuple(read(strides)), bool(flags & READ_ONLY))

    def fill(self, descriptors: dict[int, Descriptor]) -> None:
        """Sets the given rows."""
        dims = np.array([n for d in descriptors.values() for n in (*d.shape, *d.strides)], np.int64)
        self.owners.append(dims)
        at = address_of(dims)
        for index, (dtype, address, shape, _, read_only) in descriptors.items():
            ndim = len(shape)
            self.rows[index] = (
                TENSOR.itemsize,
                dtype,
                address,
                at,
                at + 8 * ndim,
                ndim,
                READ_ONLY * read_only,
            )
            at += 16 * ndim

    def view(self, index: int) -> Array | None:
        """The tensor as a NumPy array over the same memory."""
        if self.device is not None:
            raise ValueError(f"this runs on the CPU only, but a tensor is on {self.device}")
        d = self[index]
        if d is None:
            return None
        dtype = numpy_dtype(d.dtype)
        if 0 in d.shape:
            return np.empty(d.shape, dtype)
        interface = {
            "version": 3,
            "data": (d.address, d.read_only),
            "shape": d.shape,
            "strides": d.strides,
            "typestr": f"|V{dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self)).view(dtype)


class Group(NamedTuple):
    """Hyper-parameters that rows share, apart from the rate, which changes from step to step."""

    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    keras_eps: bool = False
    amsgrad: bool = False
    maximize: bool = False
    seed: int = 0
    lazy_rows: bool = False

    @property
    def slots(self) -> Slots:
        """The state that the group's rows keep."""
        return adamw_slots(self.amsgrad)

    def record(self, rate_address: int) -> tuple[Any, ...]:
        flags = AMSGRAD * self.amsgrad | MAXIMIZE * self.maximize | KERAS_EPS * self.keras_eps
        flags |= LAZY_ROWS * self.lazy_rows
        return (
            GROUP.itemsize,
            flags,
            rate_address,
            self.beta1,
            self.beta2,
            self.eps,
            self.weight_decay,
            self.seed,
        )


class TracedGroup(NamedTuple):
    """A `Group` of a traced rule. `values` are the numbers among its hyper-parameters.

    A built-in rule repeats its `eps` and `weight_decay` here, and the step holds them to AdamW's limits.
    """

    program: "Program"
    values: tuple[float, ...]
    eps: float = 1.0
    weight_decay: float = 0.0
    maximize: bool = False
    seed: int = 0
    lazy_rows: bool = False

    @property
    def slots(self) -> Slots:
        return self.program.kept_slots

    def record(self, rate_address: int) -> tuple[Any, ...]:
        """The fields of an fs_traced_group. The betas are unused, and `Groups` sets the values' address."""
        flags = MAXIMIZE * self.maximize | LAZY_ROWS * self.lazy_rows
        flags |= sum(_FIRST_SLOT_FLAG << self.program.slots.index(slot) for slot in self.slots)
        common = GROUP.itemsize, flags, rate_address, 0, 0, self.eps, self.weight_decay, self.seed
        return *common, self.program.address, 0


AnyGroup = Group | TracedGroup


class Groups:
    """The groups of a step, and which of them each row is in. Set `rates` before stepping."""

    def __init__(self, groups: Sequence[AnyGroup], group_of_row: Sequence[int] | Array) -> None:
        self.groups = groups
        self.group_of_row = np.asarray(group_of_row, np.int32)
        self.rates = np.zeros(len(groups))
        # On a GPU, scalars that lie there may stand in for `rates`.
        self.device_rates: Sequence[DeviceScalar] | None = None
        traced = [group for group in groups if isinstance(group, TracedGroup)]
        self.are_traced = bool(traced)
        # The slots of the rule, in the order of a step's columns.
        self.slots = traced[0].program.slots if traced else ADAMW_SLOTS
        first_rate = address_of(self.rates)
        self.records = np.array(
            [group.record(first_rate + 8 * i) for i, group in enumerate(groups)],
            TRACED_GROUP if traced else GROUP,
        )
        if traced:
            self._values = [np.array(group.values) for group in traced]
            self.records["values"] = list(map(address_of, self._values))

    def set_rates(self, rates: Sequence[Any] | Array, device: Device | None) -> None:
        """With a device, any of the rates may be a `DeviceScalar`."""
        self.device_rates = None
        if device is None or not any(isinstance(rate, DeviceScalar) for rate in rates):
            self.rates[:] = rates
            return
        self.device_rates = [
            rate if isinstance(rate, DeviceScalar) else DeviceScalar(device, device.full(1, "float64", rate))
            for rate in rates
        ]


class Rows:
    """Ties each row to its group and to its count of steps taken, which rows may share.

    The counts are an int64 array, or a column of float32 scalars as PyTorch keeps them.
    For random rounding, `records` has each row's "position", at first its index, and "offset", at first 0.
    """

    def __init__(
        self, groups: Groups, counts: NDArray[np.int64] | Tensors, count_of_row: Array | None = None
    ) -> None:
        self.groups = groups
        self.counts = counts
        self.float_counts = isinstance(counts, Tensors)
        self._count_of_row = np.arange(len(counts)) if count_of_row is None else count_of_row
        self.records = new_records(ROW, len(self._count_of_row))
        self.records["group"] = groups.group_of_row
        self.records["position"] = np.arange(len(self.records))
        if isinstance(counts, Tensors):
            self.records["steps"] = counts.rows["data"][self._count_of_row]
        else:
            self.records["steps"] = address_of(counts) + counts.itemsize * self._count_of_row

    def restart(self, steps_taken: int, rate: float) -> None:
        """Sets the count and the learning rate, of a table whose rows all share both."""
        self.counts[0] = steps_taken  # type: ignore[index]
        self.groups.rates.fill(rate)

    def count(self, row: int) -> Array:
        """A 0-d view of the row's count."""
        index = self._count_of_row[row]
        view = self.counts.view(index) if isinstance(self.counts, Tensors) else self.counts[index, ...]
        assert view is not None, "every row has a count"
        return view


class Measures:
    """Each tensor's sum of squares, and its largest magnitude: infinite if any element is not finite."""

    def __init__(self, count: int, memory: Array | None = None) -> None:
        self.both = np.zeros((2, count)) if memory is None else memory.view(np.float64).reshape(2, count)
        self.sum_squares, self.largest = self.both


class Tally(Measures):
    """What is known of some accumulated sums. A sum of no terms is empty, whatever its memory holds.

    With a device, calls keep the tally in `twins`, and these arrays are stale until `twins.pull()`.
    """

    def __init__(self, count: int, device: Device | None = None) -> None:
        self.words = np.zeros(3 * count + 1, np.int64)
        super().__init__(count, self.words[: 2 * count])
        self.terms, self.batches = self.words[2 * count : -1], self.words[-1:]
        self.twins = None if device is None else Twins(device, [self.words])
        start = address_of(self.words) if self.twins is None else self.twins.address(self.words)
        measures, counts = ffi.cast("double *", start), ffi.cast("int64_t *", start) + 2 * count
        # The C ABI's sum_squares, largest, terms and batches.
        self.pointers = measures, measures + count, counts, counts + count

    def part(self, first: int, count: int = 1) -> "Tally":
        """A view of some rows, for accumulating those sums alone. Doing so counts no batch."""
        part, rows = copy.copy(self), slice(first, first + count)
        part.both, part.terms, part.batches = self.both[:, rows], self.terms[rows], np.zeros(1, np.int64)
        part.sum_squares, part.largest = part.both
        part.pointers = *(pointer + first for pointer in self.pointers[:3]), ffi.NULL
        return part

    def clear(self) -> None:
        # One write, so that an interrupt cannot leave half of it.
        if self.twins is not None:
            self.twins.clear()
        self.words.fill(0)
