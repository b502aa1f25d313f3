"""Private: an optimizer's state on a GPU."""

import contextlib
import dataclasses
import mmap
from collections.abc import Iterator, Sequence

import numpy as np

from .. import _arrays
from .._engine.engine import Engine
from .._engine.sparse import SparseGrads
from .._slots.bits import Bits
from ..kernels.devices import Device, DeviceScalar, Twins, Vector
from ..kernels.protocol import Scalar
from ..kernels.rules import Slots
from ..kernels.tables import Array, Tensors
from .binding import Binding
from .state import Grouping, HostState, OwnedArrays


class DeviceState(HostState):
    """The host's arrays only give the layout, and are never touched.

    A step must not wait to learn whether a sum is pending, so the host keeps that count too. It goes back to
    the device's after an interrupt, and always once a graph may be replaying calls unseen.
    """

    def __init__(
        self, device: Device, binding: Binding, grouping: Grouping, slots: Slots, seed: int, bits: Bits
    ) -> None:
        device.refuse_capture("making an optimizer allocates its state")
        self._device: Device = device
        # The groupings' lr_scales, on the device. They are never freed, as a captured graph may read them.
        self._uploaded: dict[bytes, Vector] = {}
        super().__init__(binding, grouping, slots, seed, bits)
        self.twins: Twins = Twins(device, [self.result, self.counts])
        assert self.tally.twins is not None
        self._tally_twins = self.tally.twins
        self._interrupted = self._in_a_graph = False
        # The first step may come on another stream.
        device.wait()

    def regroup(self, grouping: Grouping) -> None:
        if (key := grouping.lr_scales.tobytes()) not in self._uploaded:
            self._uploaded[key] = self._device.written(grouping.lr_scales)
        super().regroup(grouping)

    @staticmethod
    def _new_memory(size: int) -> Array:
        """Reserves addresses only. Writable memory would count against the host's limit, even untouched."""
        return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)

    def own(self, name: str, arrays: tuple[Array | None, ...]) -> OwnedArrays:
        """The column describes new twins of the arrays."""
        host, twins = super().own(name, arrays).column, Twins(self._device, arrays)
        rows = host.tensors.rows.copy()
        rows["data"] = [0 if array is None else twins.address(array) for array in arrays]
        rows["flags"] = 0  # a twin can be written even if its array cannot
        tensors = Tensors(rows, [host.tensors, twins], self._device)
        return OwnedArrays(arrays, dataclasses.replace(host, tensors=tensors), twins)

    def set_rate(self, lr: Scalar) -> None:
        groups, lr_scales = self.rows.groups, self.grouping.lr_scales
        if not isinstance(lr, DeviceScalar):
            groups.device_rates = None
            super().set_rate(lr)
            return
        rates = self._device.product(self._uploaded[lr_scales.tobytes()], lr._vector)
        groups.device_rates = [DeviceScalar(self._device, rates, i) for i in range(len(lr_scales))]

    def total(self, name: str) -> int:
        self.twins.pull()
        return super().total(name)

    def accumulated(self) -> int:
        if (self._interrupted or self._in_a_graph) and not self._device.capturing():
            self._tally_twins.pull()
            self._interrupted = False
        return super().accumulated()

    @contextlib.contextmanager
    def _changing_the_sum(self) -> Iterator[None]:
        self._in_a_graph |= self._device.capturing()
        unsure, self._interrupted = self._interrupted, True
        yield
        self._interrupted = unsure

    def add_to_sums(self, engine: Engine, grads: _arrays.Column, sparse: SparseGrads | None) -> None:
        if self.sums is None:
            self._device.refuse_capture("the first accumulate() allocates the sums", "call it once before")
        with self._changing_the_sum():
            super().add_to_sums(engine, grads, sparse)
            self.tally.terms += grads.tensors.rows["dtype"] != 0
            self.tally.batches += 1

    @contextlib.contextmanager
    def using_the_sum(self) -> Iterator[None]:
        with self._changing_the_sum():
            yield
            self.tally.words.fill(0)

    def clear_sum(self) -> None:
        with self._changing_the_sum():
            self.tally.clear()

    def within_reach(self, column: _arrays.Column) -> _arrays.Column:
        if column.tensors.device is not None:
            return column
        views = map(column.tensors.view, range(len(column.arrays)))
        copies = tuple(None if view is None else np.array(view, order="C") for view in views)
        owned = self.own(column.name, copies)
        assert owned.twins is not None
        owned.twins.push()
        return owned.column

    def _paired_with(self, host: HostState) -> Sequence[tuple[Twins, Sequence[Array | None]]]:
        owned = zip(self.everything_owned(), host.everything_owned(), strict=True)
        return [
            (self.twins, [host.result, host.counts]),
            (self._tally_twins, [host.tally.words]),
            *((ours.twins, theirs.arrays) for ours, theirs in owned if ours and ours.twins and theirs),
        ]

    def on_host(self) -> HostState:
        host = self.blank(self.seed)
        host.sums = host.new_sums() if self.accumulated() else None
        for twins, arrays in self._paired_with(host):
            twins.pull(arrays)
        return host

    def replaced_by(self, host: HostState) -> HostState:
        """Loads in place, so that captured graphs stay valid and the device never holds two states."""
        self._device.wait()
        if host.sums and not self.sums:
            self.sums = self.new_sums()
        try:
            self._take(host)
        except KeyboardInterrupt:
            self._take(host)
            raise
        return self

    def _take(self, host: HostState) -> None:
        for twins, arrays in self._paired_with(host):
            twins.push(arrays)
        self._tally_twins.pull()
        self.seed = host.seed
        self.regroup(self.grouping)


def new_state(binding: Binding, grouping: Grouping, slots: Slots, seed: int, bits: Bits) -> HostState:
    """Makes the state on the device that holds the parameters."""
    if binding.device is None:
        return HostState(binding, grouping, slots, seed, bits)
    return DeviceState(binding.device, binding, grouping, slots, seed, bits)
