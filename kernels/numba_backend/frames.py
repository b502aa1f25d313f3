"""Private: what a loop is written with: its span and plan, and arrays that widen and narrow any dtype."""

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ..tables import ABSENT, BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT16
from . import formats
from .compiling import processor
from .memory import I8, I16, I32, I64, call_named, pointer
from .records import GROUP_LENGTH, Plan, Span
from .vectors import F32, F64, Vector

_STORED_AS = {FLOAT32: F32, FLOAT64: F64, FLOAT16: I16, BFLOAT16: I16, INT16: I16}
_BYTES = {F32: 4, F64: 8, I16: 2}
_CACHE_LINE = 64
_STREAM_ALIGNMENT = 16


class Frame:
    """One loop while it is emitted. Its arithmetic is float64 if any of `dtypes` is, and else float32."""

    def __init__(self, builder: Any, span: Any, plan: Any, *dtypes: int) -> None:
        self.builder, self._span, self._plan = builder, span, plan
        self.real_dtype = FLOAT64 if FLOAT64 in dtypes else FLOAT32
        self.real = _STORED_AS[self.real_dtype]
        self.lanes = 16 if "+avx512f" in processor()[2] else 8
        self._streams: Any = None

    def _field(self, base: Any, field: Any, kind: Any) -> Any:
        return pointer(self.builder, self.builder.add(base, I64(field.offset)), kind)

    def span_field(self, name: str, kind: Any = I64) -> Any:
        return self._field(self._span, getattr(Span, name), kind)

    def setting(self, name: str) -> Any:
        """An integer of the plan."""
        return self.builder.load(self._field(self._plan, getattr(Plan, name), I64))

    def flag(self, name: str) -> Any:
        return cgutils.is_not_null(self.builder, self.setting(name))

    def scalars(self, *names: str) -> list[Vector]:
        """Floats of the plan, rounded to the arithmetic's precision, in every lane."""
        loaded = (self.builder.load(self._field(self._plan, getattr(Plan, name), F64)) for name in names)
        return [Vector.splat(self.builder, x, self.lanes).to(self.real) for x in loaded]

    def array(self, operand: int, dtype: int, *, write_only: bool = False) -> "DenseArray":
        builder = self.builder
        addresses = pointer(builder, builder.load(self.span_field("arrays")), I64)
        address, streams = builder.load(builder.gep(addresses, [I64(operand)])), None
        if write_only:
            self._streams = cgutils.is_not_null(builder, builder.load(self.span_field("streams")))
            aligned = cgutils.is_null(builder, builder.and_(address, I64(_STREAM_ALIGNMENT - 1)))
            streams = builder.and_(self._streams, aligned)
        return DenseArray(self, address, dtype, streams)

    @contextlib.contextmanager
    def each_group(self) -> Iterator[Any]:
        length = self.builder.load(self.span_field("length"))
        with cgutils.for_range_slice(self.builder, I64(0), length, I64(GROUP_LENGTH)) as (group, _):
            yield group
        if self._streams is not None:
            with self.builder.if_then(self._streams):
                self.builder.fence("seq_cst")

    def packs(self, group: Any) -> list[Any]:
        """Where each vector of a group starts."""
        return [self.builder.add(group, I64(n)) for n in range(0, GROUP_LENGTH, self.lanes)]

    @contextlib.contextmanager
    def each_pack(self, group: Any) -> Iterator[Any]:
        """Likewise as a loop, which compiles sooner where the body is long."""
        with cgutils.for_range_slice(self.builder, I64(0), I64(GROUP_LENGTH), I64(self.lanes)) as (n, _):
            yield self.builder.add(group, n)


class Variable:
    """A vector that outlives a branch or a turn of a loop."""

    def __init__(self, first: Vector) -> None:
        self._builder = first.builder
        self._place = cgutils.alloca_once(first.builder, first.value.type)
        self.set(first)

    def get(self) -> Vector:
        return Vector(self._builder, self._builder.load(self._place))

    def set(self, x: Vector) -> None:
        self._builder.store(x.value, self._place)


class DenseArray:
    """One operand, at any alignment. While `streams` is true, its stores go past the cache."""

    def __init__(self, frame: Frame, address: Any, dtype: int, streams: Any = None) -> None:
        self._frame, self._builder, self._streams = frame, frame.builder, streams
        self._start = pointer(frame.builder, address)
        self.dtype = dtype
        self.is_present = cgutils.is_not_null(frame.builder, address)

    def _at(self, i: Any, ahead: int = 0) -> Any:
        offset = self._builder.mul(i, I64(_BYTES[_STORED_AS[self.dtype]]))
        return self._builder.gep(self._start, [self._builder.add(offset, I64(ahead))])

    def _vector_at(self, i: Any) -> Any:
        kind = ir.VectorType(_STORED_AS[self.dtype], self._frame.lanes)
        return self._builder.bitcast(self._at(i), kind.as_pointer())

    def prefetch(self, group: Any, ahead: int) -> None:
        """The processor's own prefetcher stops at each page, and cannot fill the bus from a few cores."""
        if self.dtype == ABSENT:
            return
        for line in range(0, GROUP_LENGTH * _BYTES[_STORED_AS[self.dtype]], _CACHE_LINE):
            target, to_read, every_level, data = self._at(group, ahead + line), I32(0), I32(3), I32(1)
            call_named(self._builder, "llvm.prefetch.p0", ir.VoidType(), target, to_read, every_level, data)

    def load_stored(self, i: Any) -> Vector:
        return Vector(self._builder, self._builder.load(self._vector_at(i), align=1))

    def store_stored(self, i: Any, x: Vector) -> None:
        builder, place = self._builder, self._vector_at(i)
        if self._streams is None:
            builder.store(x.value, place, align=1)
            return
        with builder.if_else(self._streams) as (past_cache, cached):
            with past_cache:
                store = builder.store(x.value, place, align=_STREAM_ALIGNMENT)
                store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
                # Otherwise the compiler merges the two stores into an ordinary one.
                builder.fence("seq_cst", "singlethread")
            with cached:
                builder.store(x.value, place, align=1)

    def zero(self, group: Any) -> None:
        size = I64(GROUP_LENGTH * _BYTES[_STORED_AS[self.dtype]])
        cgutils.memset(self._builder, self._at(group), size, I8(0))

    def load(self, i: Any, master: "DenseArray | None" = None) -> Vector:
        """At the arithmetic's precision, and joined with its master if that has a dtype."""
        x = self.load_stored(i)
        rest = None if master is None or master.dtype == ABSENT else master.load_stored(i)
        if self.dtype == BFLOAT16:
            x = formats.from_bfloat16(x) if rest is None else formats.join_split(x, rest)
        elif self.dtype == FLOAT16:
            x = formats.from_float16(x)
            x = x if rest is None else formats.join_float16(x, rest)
        return x.to(self._frame.real)

    def store(self, i: Any, x: Vector, master: "DenseArray | None" = None) -> None:
        if self.dtype in (FLOAT32, FLOAT64):
            self.store_stored(i, x.to(_STORED_AS[self.dtype]))
        elif master is None or master.dtype == ABSENT:
            single = (formats.round_to_odd(x) if x.element == F64 else x).to(F32)
            self.store_stored(
                i, (formats.to_float16 if self.dtype == FLOAT16 else formats.to_bfloat16)(single)
            )
        else:
            single = x.to(F32)
            weight, rest = (
                (formats.to_float16(single), single)
                if self.dtype == FLOAT16
                else formats.split_master(single)
            )
            self.store_stored(i, weight)
            master.store_stored(i, rest)
