"""Private: a loop's operands, which widen any dtype as it is loaded and narrow it again as it is stored."""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ...tables import ABSENT, BFLOAT16, BLOCK, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, UINT8
from ..vectors import compact, formats
from ..vectors.llvm import F32, F64, I8, I16, I32, I64, call_named, pointer
from ..vectors.vector import Vector

_STORED_AS = {FLOAT32: F32, FLOAT64: F64, FLOAT16: I16, BFLOAT16: I16, INT16: I16, INT8: I8, UINT8: I8}
_BYTES = {F32: 4, F64: 8, I16: 2, I8: 1}
_WIDENINGS = {FLOAT16: formats.from_float16, BFLOAT16: formats.from_bfloat16}
_NARROWINGS = {FLOAT16: formats.to_float16, BFLOAT16: formats.to_bfloat16}
_CACHE_LINE = 64
_STREAM_ALIGNMENT = 16


@dataclass(frozen=True, eq=False)
class DenseArray:
    """One operand, at any alignment, whose values are loaded as vectors of `lanes` floats of type `real`."""

    builder: Any
    lanes: int
    real: Any
    address: Any
    dtype: int
    # A 16-bit weight's master, or an 8-bit slot's scales.
    companion: "DenseArray | None" = None
    # For an operand that is only written: the run-time flag that sends its stores past the cache.
    streams: Any = None

    @property
    def is_present(self) -> Any:
        return cgutils.is_not_null(self.builder, self.address)

    def _at(self, i: Any) -> Any:
        offset = self.builder.mul(i, I64(_BYTES[_STORED_AS[self.dtype]]))
        return self.builder.gep(pointer(self.builder, self.address), [offset])

    def _vector_at(self, i: Any) -> Any:
        kind = ir.VectorType(_STORED_AS[self.dtype], self.lanes)
        return self.builder.bitcast(self._at(i), kind.as_pointer())

    def prefetch(self, block: Any, ahead: Any) -> None:
        """The processor's own prefetcher stops at each page, and cannot fill the bus from a few cores."""
        if self.dtype == ABSENT:
            return
        for line in range(0, BLOCK * _BYTES[_STORED_AS[self.dtype]], _CACHE_LINE):
            target = self.builder.gep(self._at(block), [self.builder.add(ahead, I64(line))])
            to_read, every_level, data = I32(0), I32(3), I32(1)
            call_named(self.builder, "llvm.prefetch.p0", ir.VoidType(), target, to_read, every_level, data)

    def load_stored(self, i: Any) -> Vector:
        return Vector(self.builder, self.builder.load(self._vector_at(i), align=1))

    def store_stored(self, i: Any, x: Vector) -> None:
        builder, place = self.builder, self._vector_at(i)
        if self.streams is None:
            builder.store(x.value, place, align=1)
            return
        with builder.if_else(self.streams) as (past_cache, cached):
            with past_cache:
                store = builder.store(x.value, place, align=_STREAM_ALIGNMENT)
                store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
                # Otherwise the compiler merges the two stores into an ordinary one.
                builder.fence("seq_cst", "singlethread")
            with cached:
                builder.store(x.value, place, align=1)

    def zero(self, block: Any) -> None:
        size = I64(BLOCK * _BYTES[_STORED_AS[self.dtype]])
        cgutils.memset(self.builder, self._at(block), size, I8(0))

    def scale_of(self, i: Any) -> Any:
        """In an array of scales, the address of the scale of element `i`."""
        return self._at(self.builder.udiv(i, I64(BLOCK)))

    def load(self, i: Any) -> Vector:
        """Elements from `i` on, joined with the companion, at the arithmetic's precision."""
        x, companion = self.load_stored(i), self.companion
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
            scale = Vector.splat(self.builder, self.builder.load(companion.scale_of(i)), x.lanes)
            x = compact.decode(x, scale, signed=self.dtype == INT8)
        return x.to(self.real)

    def store(self, i: Any, x: Vector, noise: Vector | None = None) -> None:
        """With `noise`, what cannot hold a float32 is rounded at random; float16 never is."""
        if self.companion is not None:
            self._store_with(self.companion, i, x.to(F32), noise)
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
            self.builder.store(scale.first(), companion.scale_of(i))
            return
        if self.dtype == FLOAT16:
            weight, rest = formats.to_float16(x), x
        elif companion.dtype == INT8:
            weight, rest = compact.split_short_master(x, noise)
        else:
            weight, rest = formats.split_master(formats.bits_with_one_nan(x))
        self.store_stored(i, weight)
        companion.store_stored(i, rest)
