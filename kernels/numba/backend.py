"""Private: the C back end, with Numba's loops in place of its kernels. See csrc/runtime/kernel_table.h."""

from collections.abc import Callable, Mapping, Sequence

from ..library import constant, ffi
from ..native.cpu import NativeBackend
from ..protocol import Context, Refusal, Status
from ..tables import Tensors
from . import compiling, loops


class _KernelTable:
    """An fs_kernel_table. Other threads' calls may be reading one, so a new loop makes a new table."""

    def __init__(self, kinds: Sequence[int], addresses: Mapping[int, int]) -> None:
        self.addresses = addresses
        entries = [(key, ffi.cast("fs_kernel *", address)) for key, address in sorted(addresses.items())]
        self._entries = ffi.new("fs_kernel_entry[]", entries)
        mask = sum(1 << kind for kind in kinds)
        self.native = ffi.new("fs_kernel_table *", (mask, len(entries), self._entries))


class NumbaBackend(NativeBackend):
    """With `updates_only`, the C kernels still measure and cast, so that less has to be compiled."""

    def __init__(self, *, updates_only: bool = False) -> None:
        super().__init__(constant("FS_HOSTED_ISA"))
        self._kinds = loops.UPDATE_KINDS if updates_only else loops.KINDS
        self._table = _KernelTable(self._kinds, {})

    def _add_loop(self, key: int) -> None:
        with compiling.lock:
            address = compiling.address_of(loops.loop_for(key))
            self._table = _KernelTable(self._kinds, {**self._table.addresses, key: address})

    def _call(
        self, context: Context, function: Callable[..., int], first: Tensors, *arguments: object
    ) -> None:
        """A call that lacks a loop has written nothing, and so can be made again."""
        while True:
            table = self._table
            context.hosted.kernels = table.native
            try:
                return super()._call(context, function, first, *arguments)
            except Refusal as refusal:
                if refusal.status != Status.MISSING_KERNEL:
                    raise
                key = refusal.index
            self._add_loop(key)
