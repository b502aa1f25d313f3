"""Private: what a loop is written with: its span and plan, and arrays that widen and narrow any dtype."""

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ..tables import ABSENT, BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, UINT8
from . import compact, formats
from .compiling import processor
from .memory import I8, I16, I32, I64, call_named, pointer
from .records import GROUP_LENGTH, Plan, Span
from .vectors import F32, F64, Vector

_STORED_AS = {FLOAT32: F32, FLOAT64: F64, FLOAT16: I16, BFLOAT16: I16, INT16: I16, INT8: I8, UINT8: I8}
_BYTES = {F32: 4, F64: 8, I16: 2, I8: 1}
_WIDENINGS = {FLOAT16: formats.from_float16, BFLOAT16: formats.from_bfloat16}
_NARROWINGS = {FLOAT16: formats.to_float16, BFLOAT16: formats.to_bfloat16}
_CACHE_LINE = 64
_STREAM_ALIGNMENT = 16


class Frame:
    """One loop while it is emitted. Its arithmetic is float64 if any of `dtypes` is, and else float32.

    With `whole_blocks` one vector holds a group, which the compact formats need and 16-bit lanes gain from.
    """

    def __init__(self, builder: Any, span: Any, plan: Any, *dtypes: int, whole_blocks: bool = False) -> None:
        self.builder, self._span, self._plan = builder, span, plan
        self.real_dtype = FLOAT64 if FLOAT64 in dtypes else FLOAT32
        self.real = _STORED_AS[self.real_dtype]
        self.lanes = GROUP_LENGTH if whole_blocks else 16 if "+avx512f" in processor()[2] else 8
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

    def counters(self) -> Vector:
        """For the noise of the span's first elements."""
        first = self.builder.add(self.builder.load(self.span_field("first")), self.setting("offset"))
        words = (*map(self.setting, ("seed", "position", "step")), first)
        seed, position, step, start = (Vector.splat(self.builder, word, 1) for word in words)
        counter = (compact.noise_key(seed, position, step) + start.to(I32)).first()
        places = ir.VectorType(I32, self.lanes)([I32(lane) for lane in range(self.lanes)])
        return Vector.splat(self.builder, counter, self.lanes) + Vector(self.builder, places)

    def array(
        self, operand: int, dtype: int, companion: "DenseArray | None" = None, *, write_only: bool = False
    ) -> "DenseArray":
        builder = self.builder
        addresses = pointer(builder, builder.load(self.span_field("arrays")), I64)
        address, streams = builder.load(builder.gep(addresses, [I64(operand)])), None
        if write_only and _STORED_AS.get(dtype) != I8:
            self._streams = cgutils.is_not_null(builder, builder.load(self.span_field("streams")))
            aligned = cgutils.is_null(builder, builder.and_(address, I64(_STREAM_ALIGNMENT - 1)))
            streams = builder.and_(self._streams, aligned)
        return DenseArray(self, address, dtype, companion, streams)

    @contextlib.contextmanager
    def each_group(self) -> Iterator[Any]:
        length = self.builder.load(self.span_field("length"))
        with cgutils.for_range_slice(self.builder, I64(0), length, I64(GROUP_LENGTH)) as (group, _):
            yield group
        if self._streams is not None:
            with self.builder.if_then(self._streams):
                self.builder.fence("seq_cst")

    @contextlib.contextmanager
    def each_vector(self) -> Iterator[Any]:
        """For a span of any length, which it may overrun by less than a vector."""
        length = self.builder.load(self.span_field("length"))
        with cgutils.for_range_slice(self.builder, I64(0), length, I64(self.lanes)) as (i, _):
            yield i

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
    """One operand, at any alignment. While `streams` is true, its stores go past the cache.

    Its `companion` is a 16-bit weight's master, or an 8-bit moment's scales.
    """

    def __init__(
        self, frame: Frame, address: Any, dtype: int, companion: "DenseArray | None", streams: Any
    ) -> None:
        self._frame, self._builder, self._streams = frame, frame.builder, streams
        self._start = pointer(frame.builder, address)
        self._companion = None if companion is None or companion.dtype == ABSENT else companion
        self.dtype: int = dtype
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

    def scale_of(self, i: Any) -> Any:
        """Where scales keep that of the block at element `i`."""
        return self._at(self._builder.udiv(i, I64(GROUP_LENGTH)))

    def load(self, i: Any) -> Vector:
        """At the arithmetic's precision, and together with its companion."""
        x, companion = self.load_stored(i), self._companion
        if companion is None:
            x = _WIDENINGS[self.dtype](x) if self.dtype in _WIDENINGS else x
        elif self.dtype == FLOAT16:
            x = formats.join_float16(formats.from_float16(x), companion.load_stored(i))
        elif self.dtype == BFLOAT16:
            residual = companion.load_stored(i)
            x = formats.join_split(
                x, compact.widen_residual(residual) if companion.dtype == INT8 else residual
            )
        else:
            scale = Vector.splat(self._builder, self._builder.load(companion.scale_of(i)), x.lanes)
            x = compact.decode(x, scale, signed=self.dtype == INT8)
        return x.to(self._frame.real)

    def store(self, i: Any, x: Vector, noise: Vector | None = None) -> None:
        """With `noise`, what cannot hold a float32 is rounded at random; float16 never is."""
        if self._companion is not None:
            self._store_with(self._companion, i, x.to(F32), noise)
        elif self.dtype == BFLOAT16 and noise is not None:
            self.store_stored(i, compact.to_random_bfloat16(x, noise))
        elif self.dtype in _NARROWINGS:
            single = (formats.round_to_odd(x) if x.element == F64 else x).to(F32)
            self.store_stored(i, _NARROWINGS[self.dtype](single))
        else:
            self.store_stored(i, x.to(_STORED_AS[self.dtype]))

    def _store_with(self, companion: "DenseArray", i: Any, x: Vector, noise: Vector | None) -> None:
        noise = noise or x.bits.like(compact.NO_NOISE)
        if self.dtype in (INT8, UINT8):
            codes, scale = compact.encode(x, noise, signed=self.dtype == INT8)
            self.store_stored(i, codes)
            self._builder.store(scale.first(), companion.scale_of(i))
            return
        if self.dtype == FLOAT16:
            weight, rest = formats.to_float16(x), x
        elif companion.dtype == INT8:
            weight, rest = compact.split_short_master(x, noise)
        else:
            weight, rest = formats.split_master(formats.bits_with_one_nan(x))
        self.store_stored(i, weight)
        companion.store_stored(i, rest)
