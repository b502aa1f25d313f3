"""Private: an optimizer's state on a GPU."""

import contextlib
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .. import _arrays
from ..kernels.devices import Device, DeviceScalar, Twins
from ..kernels.protocol import Scalar
from ..kernels.tables import Array, Groups, Tensors
from .binding import Binding
from .state import Slot, State


def _relocated(column: _arrays.Column, twins: Twins) -> _arrays.Column:
    """The twins of a column of host arrays."""
    rows = column.tensors.rows.copy()
    rows["data"] = [0 if array is None else twins.address(array) for array in column.arrays]
    rows["flags"] = 0  # a twin can be written even if its array cannot
    return column._replace(tensors=Tensors(rows, [column.tensors, twins], twins.device))


def _books(state: State) -> list[Array]:
    tally, counts = state.tally, state.rows.counts
    assert not isinstance(counts, Tensors), "an optimizer's own counts are an array"
    return [state.result, counts, tally.terms, tally.batches, tally.sum_squares, tally.largest]


def _twins_of(slot: Slot) -> Twins:
    twins = slot.column.tensors.owners[1]
    assert isinstance(twins, Twins), "the column is from _relocated"
    return twins


class DeviceState(State):
    """The slots' host arrays only give the layout, and are never touched.

    A step must not wait to learn whether a sum is pending, so the host keeps that count too. It goes back to
    the device's after an interrupt, and always once a graph may be replaying calls unseen.
    """

    def __init__(
        self, device: Device, binding: Binding, groups: Groups, lr_scales: Array, **options: Any
    ) -> None:
        device.refuse_capture("making an optimizer allocates its state")
        self._device = device
        super().__init__(binding, groups, **options)
        self.twins: Twins = Twins(device, _books(self))
        self._interrupted = self._in_a_graph = False
        # This waits, so the first step may come on another stream.
        self._lr_scales = device.written(lr_scales)

    @staticmethod
    def _new_block(size: int) -> Array:
        """Only addresses. Memory that could be written would count against the host's, touched or not."""
        return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)

    def _read(self, name: str, arrays: tuple[Array | None, ...]) -> Slot:
        return Slot(arrays, _relocated(super()._read(name, arrays).column, Twins(self._device, arrays)))

    def new_sums(self) -> Slot:
        self._device.refuse_capture("the first accumulate() allocates the sums", "call it once before")
        return super().new_sums()

    def set_rates(self, lr_scales: Array, lr: Scalar) -> None:
        if not isinstance(lr, DeviceScalar):
            self.rows.groups.device_rates = None
            super().set_rates(lr_scales, lr)
            return
        rates = self._device.product(self._lr_scales, lr._vector)
        self.rows.groups.device_rates = [DeviceScalar(self._device, rates, i) for i in range(len(lr_scales))]

    def total(self, name: str) -> int:
        self.twins.pull()
        return super().total(name)

    def accumulated(self) -> int:
        if (self._interrupted or self._in_a_graph) and not self._device.capturing():
            self.twins.pull()
            self._interrupted = False
        return super().accumulated()

    @contextlib.contextmanager
    def _changing_the_sum(self) -> Iterator[None]:
        self._in_a_graph |= self._device.capturing()
        unsure, self._interrupted = self._interrupted, True
        yield
        self._interrupted = unsure

    @contextlib.contextmanager
    def adding(self, grads: _arrays.Column) -> Iterator[None]:
        with self._changing_the_sum():
            yield
            self.tally.terms += grads.tensors.rows["dtype"] != 0
            self.tally.batches += 1

    @contextlib.contextmanager
    def using_the_sum(self) -> Iterator[None]:
        with self._changing_the_sum():
            yield
            self.tally.clear()

    def clear_sum(self) -> None:
        with self.using_the_sum():
            self.twins.clear(self.tally.terms, self.tally.batches)

    @contextlib.contextmanager
    def receiving(self, column: _arrays.Column) -> Iterator[_arrays.Column]:
        yield _relocated(column, twins := Twins(self._device, column.arrays))
        twins.pull()

    def within_reach(self, column: _arrays.Column) -> _arrays.Column:
        if column.tensors.device is not None:
            return column
        views = map(column.tensors.view, range(len(column.arrays)))
        copies = tuple(None if view is None else np.array(view, order="C") for view in views)
        (twins := Twins(self._device, copies)).push()
        return _relocated(_arrays.read_entries(column.name, column.structure, copies), twins)

    def _paired_with(self, host: State) -> Sequence[tuple[Twins, Sequence[Array | None]]]:
        slots = zip(self.slots(), host.slots(), strict=True)
        return [(self.twins, _books(host)), *((_twins_of(a), b.arrays) for a, b in slots if a and b)]

    def on_host(self) -> State:
        host = self.blank(self.seed)
        host.sums = host.new_sums() if self.accumulated() else None
        for twins, arrays in self._paired_with(host):
            twins.pull(arrays)
        return host

    def replaced_by(self, host: State) -> State:
        """In place, so that captured graphs stay valid and the device never holds two states."""
        self._device.wait()
        if host.sums and not self.sums:
            self.sums = self.new_sums()
        try:
            self._take(host)
        except KeyboardInterrupt:
            self._take(host)
            raise
        return self

    def _take(self, host: State) -> None:
        for twins, arrays in self._paired_with(host):
            twins.push(arrays)
        self.twins.pull()
        self.seed, self.rows.groups = host.seed, host.rows.groups


def new_state(binding: Binding, groups: Groups, lr_scales: Array, **options: Any) -> State:
    """Where the parameters are."""
    if binding.device is None:
        return State(binding, groups, **options)
    return DeviceState(binding.device, binding, groups, lr_scales, **options)
