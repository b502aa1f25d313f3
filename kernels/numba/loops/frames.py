"""Private: what every loop is written with: its span, its arguments and its blocks."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from numba.core import cgutils

from ...library import ffi
from ...tables import ABSENT, BLOCK, INT8, UINT8
from ..vectors.formulas import VectorScaling
from ..vectors.llvm import F32, F64, I64, processor
from ..vectors.vector import Vector
from .arrays import DenseArray
from .structs import Place


class Frame:
    """One fs_kernel while it is emitted. `single` says that its arithmetic is float32."""

    def __init__(self, builder: Any, span: Any, args: Any, single: bool) -> None:
        self.builder = builder
        self.span = Place(builder, ffi.typeof("fs_span"), span)
        self.ahead = self.span["ahead"].load()
        self.real = F32 if single else F64
        self.lanes = 16 if "+avx512f" in processor()[2] else 8
        self._args = args
        self._stream_flags: list[Any] = []

    def take_whole_blocks(self) -> None:
        """Makes a vector a whole block, which the compact formats need and 16-bit lanes gain from."""
        self.lanes = BLOCK

    def args(self, ctype: str) -> Place:
        return Place(self.builder, ffi.typeof(ctype), self._args)

    def splat(self, scalar: Place) -> Vector:
        """A double in every lane, rounded to the arithmetic's precision."""
        return Vector.splat(self.builder, scalar.load(), self.lanes).to(self.real)

    def constant(self, value: float) -> Vector:
        return Vector.splat(self.builder, F64(value), self.lanes).to(self.real)

    def scaling(self, place: Place) -> VectorScaling:
        return VectorScaling(*(self.splat(place[name]) for name in VectorScaling._fields))

    def array(
        self, operand: int, dtype: int, master: DenseArray | None = None, *, write_only: bool = False
    ) -> DenseArray:
        """An 8-bit operand that is not a master needs `coded_array` instead."""
        place, streams = self.span["arrays"][operand], None
        if write_only and dtype not in (ABSENT, INT8, UINT8):
            self._stream_flags.append(streams := place["streams"].is_set())
        companion = master if master and master.dtype != ABSENT else None
        return DenseArray(
            self.builder, self.lanes, self.real, place["data"].load(), dtype, companion, streams
        )

    def coded_array(self, operand: int, dtype: int) -> DenseArray:
        """An 8-bit operand with its scales, in a kernel that takes fs_compact_args."""
        blocks_before = self.builder.udiv(self.span["first"].load(), I64(BLOCK))
        address = self.builder.add(self.args("fs_compact_args")["scales"][operand].load(), blocks_before)
        return self.array(operand, dtype, DenseArray(self.builder, self.lanes, self.real, address, UINT8))

    @contextlib.contextmanager
    def _each(self, end: Any, stride: int) -> Iterator[Any]:
        with cgutils.for_range_slice(self.builder, I64(0), end, I64(stride)) as (i, _):
            yield i

    @contextlib.contextmanager
    def each_block(self) -> Iterator[Any]:
        """Yields the index of each block's first element."""
        with self._each(self.span["length"].load(), BLOCK) as block:
            yield block
        if self._stream_flags:
            with self.builder.if_then(functools.reduce(self.builder.or_, self._stream_flags)):
                self.builder.fence("seq_cst")

    def each_vector(self) -> contextlib.AbstractContextManager[Any]:
        """Covers a span of any length, and so may overrun it by less than a vector."""
        return self._each(self.span["length"].load(), self.lanes)

    def vectors_in(self, block: Any) -> list[Any]:
        """The index of each vector of a block, for a loop that is unrolled."""
        return [self.builder.add(block, I64(n)) for n in range(0, BLOCK, self.lanes)]

    @contextlib.contextmanager
    def each_vector_in(self, block: Any) -> Iterator[Any]:
        """Yields the index of each vector of a block. A long body compiles sooner than if it is unrolled."""
        with self._each(I64(BLOCK), self.lanes) as n:
            yield self.builder.add(block, n)


class Register:
    """A vector that outlives a branch or a turn of a loop."""

    def __init__(self, first: Vector) -> None:
        self._builder = first.builder
        self._place = cgutils.alloca_once(first.builder, first.value.type)
        self.set(first)

    def get(self) -> Vector:
        return Vector(self._builder, self._builder.load(self._place))

    def set(self, x: Vector) -> None:
        self._builder.store(x.value, self._place)
