"""Private: the kernels, over dense runs of whole groups. Each is compiled for the dtypes that it meets."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types

from ..protocol import SCATTER_OPS
from ..tables import ABSENT, BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, UINT8
from . import compact, formulas
from .compiling import Compiled, compile_as
from .formulas import Coefficients, Scaling
from .frames import DenseArray, Frame, Variable
from .memory import I32, I64, pointer, primitive
from .records import GROUP_LENGTH
from .vectors import F32, F64, Vector

# The operands of an update. The other moments, and their scales, follow the first.
_PARAM, _GRAD, _M, _MASTER, _CAST_OUT, _M_SCALES = 0, 1, 2, 5, 6, 7
# Bytes to read ahead in each array: the fewer arrays a loop reads, the further.
_NEAR, _FAR = 2048, 4096

# Takes a function that makes its frame from dtypes, and then whatever picks the variant.
Emitter = Callable[..., None]
NewFrame = Callable[..., Frame]


class _Squares:
    """The span's sums of squares, lane for lane, and its largest magnitude, held in registers."""

    def __init__(self, frame: Frame) -> None:
        builder, self._frame = frame.builder, frame
        lanes = pointer(builder, builder.load(frame.span_field("squares")), ir.VectorType(F64, frame.lanes))
        self._places = [builder.gep(lanes, [I64(n)]) for n in range(GROUP_LENGTH // frame.lanes)]
        self._sums = [Variable(Vector(builder, builder.load(place, align=8))) for place in self._places]
        largest = builder.load(frame.span_field("largest", F64))
        self._largest = Variable(Vector.splat(builder, largest, frame.lanes).to(frame.real))

    def note_largest(self, x: Vector) -> None:
        self._largest.set(_larger(self._largest.get(), abs(x)))

    def add(self, pack: int, x: Vector) -> None:
        total, wide = self._sums[pack], x.to(F64)
        # The square of a float32 is exact in float64, so a fused multiply-add gives the same bits.
        total.set(wide.apply("fmuladd", wide, total.get()) if x.element == F32 else total.get() + x * x)

    def suspend(self) -> None:
        builder, largest = self._frame.builder, self._largest.get()
        for place, total in zip(self._places, self._sums, strict=True):
            builder.store(total.get().value, place, align=8)
        while largest.lanes > 1:
            largest = _larger(largest.half(0), largest.half(1))
        builder.store(largest.to(F64).first(), self._frame.span_field("largest", F64))


def _larger(a: Vector, b: Vector) -> Vector:
    return a.unless(b > a, b)


def is_compact(param_dtype: int, m_dtype: int, master_dtype: int) -> bool:
    """Whether any of a row's state is rounded at random."""
    return m_dtype in (BFLOAT16, INT8) or (param_dtype == BFLOAT16 and master_dtype != INT16)


def update(
    new_frame: NewFrame, param_dtype: int, grad_dtype: int, m_dtype: int, master_dtype: int, clips: bool
) -> None:
    """Clips, updates, casts and zeroes. Its branches go one way throughout, and cost next to nothing."""
    at_random, coded = is_compact(param_dtype, m_dtype, master_dtype), m_dtype == INT8
    frame = new_frame(param_dtype, whole_blocks=at_random or master_dtype == INT16)
    builder, v_dtype = frame.builder, UINT8 if coded else m_dtype
    grad, master = frame.array(_GRAD, grad_dtype), frame.array(_MASTER, master_dtype)
    param, visible = frame.array(_PARAM, param_dtype, master), frame.array(_PARAM, param_dtype)
    first, second, maximum = (
        frame.array(_M + n, dtype, frame.array(_M_SCALES + n, UINT8) if coded else None)
        for n, dtype in enumerate((m_dtype, v_dtype, v_dtype))
    )
    copies = [frame.array(_CAST_OUT, dtype, write_only=True) for dtype in (FLOAT16, BFLOAT16)]
    scaling = Scaling(*frame.scalars(*Scaling._fields))
    c = Coefficients(*frame.scalars(*Coefficients._fields))
    updates, moves_weights, zeroes_grad = map(frame.flag, ("updates", "moves_weights", "zeroes_grad"))
    cast_dtype, counters = frame.setting("cast_dtype"), frame.counters() if at_random else None

    def update_pack(i: Any) -> None:
        noise = counters and compact.noise(
            counters + Vector.splat(builder, builder.trunc(i, I32), frame.lanes)
        )

        def flushed(moment: Vector) -> Vector:
            return moment if coded else formulas.flush(moment)

        def kept(m: Vector, v: Vector) -> tuple[Vector, Vector]:
            return compact.without_outliers(m, v) if coded else (m, v)

        g = formulas.clip(grad.load(i), scaling) if clips else grad.load(i)
        p, m, v = param.load(i), first.load(i), second.load(i)
        m, v = flushed(formulas.first_moment(m, g, c)), flushed(formulas.second_moment(v, g, c))
        for moment, new in zip((first, second), kept(m, v), strict=True):
            moment.store(i, new, noise)
        divisor = Variable(v)
        with builder.if_then(maximum.is_present, likely=False):
            divisor.set(flushed(formulas.running_max(maximum.load(i), v)))
            maximum.store(i, kept(m, divisor.get())[1], noise)
        with builder.if_then(moves_weights, likely=True):
            param.store(i, formulas.new_weight(p, m, divisor.get(), c), noise)

    with frame.each_group() as group:
        if grad_dtype != ABSENT:
            with builder.if_then(updates, likely=True):
                for array in (param, grad, first, second, master):
                    array.prefetch(group, _NEAR)
                with builder.if_then(maximum.is_present, likely=False):
                    maximum.prefetch(group, _NEAR)
                with frame.each_pack(group) as i:
                    update_pack(i)
            with builder.if_then(zeroes_grad, likely=False):
                grad.zero(group)
        for copy in copies:
            wanted = builder.icmp_signed("==", cast_dtype, I64(copy.dtype))
            with builder.if_then(wanted, likely=False), frame.each_pack(group) as i:
                copy.store(i, visible.load(i))


def measure(new_frame: NewFrame, dtype: int, clamped_as: int = ABSENT) -> None:
    """With `clamped_as`, sums what a clip by value leaves in that precision. `largest` is of the stored."""
    frame = new_frame(clamped_as or dtype)
    array, squares = frame.array(0, dtype), _Squares(frame)
    scaling = Scaling(*frame.scalars(*Scaling._fields))
    with frame.each_group() as group:
        array.prefetch(group, _FAR)
        for pack, i in enumerate(frame.packs(group)):
            x = array.load(i)
            squares.note_largest(x)
            squares.add(pack, formulas.unscale(x, scaling) if clamped_as else x)
    squares.suspend()


def accumulate(new_frame: NewFrame, sum_dtype: int, term_dtype: int, overwrites: bool) -> None:
    """Adds a gradient to its sum and measures the result. Without a gradient, it only zeroes."""
    frame = new_frame(sum_dtype)
    total, term = frame.array(0, sum_dtype, write_only=overwrites), frame.array(1, term_dtype)
    (scale,), squares = frame.scalars("multiplier"), _Squares(frame)
    with frame.each_group() as group:
        term.prefetch(group, _FAR)
        if not overwrites:
            total.prefetch(group, _FAR)
        for pack, i in enumerate(frame.packs(group)):
            x = scale.like(0.0) if term_dtype == ABSENT else term.load(i) * scale
            if not overwrites:
                x += total.load(i)
            total.store(i, x)
            squares.note_largest(x)
            squares.add(pack, x)
    squares.suspend()


def clip(new_frame: NewFrame, dtype: int) -> None:
    frame = new_frame(dtype)
    array, scaling = frame.array(0, dtype), Scaling(*frame.scalars(*Scaling._fields))
    with frame.each_group() as group:
        array.prefetch(group, _FAR)
        with frame.each_pack(group) as i:
            array.store(i, formulas.clip(array.load(i), scaling))


def is_compact_cast(*dtypes: int) -> bool:
    return INT8 in dtypes or UINT8 in dtypes


def cast(new_frame: NewFrame, *dtypes: int) -> None:
    """`dtypes` are those of the source, the target, and the master of each. Their scales follow these."""
    frame = new_frame(FLOAT32, whole_blocks=True) if is_compact_cast(*dtypes) else new_frame(*dtypes)

    def side(operand: int, write_only: bool) -> DenseArray:
        dtype, master = dtypes[operand], dtypes[operand + 2]
        if dtype in (INT8, UINT8):
            return frame.array(operand, dtype, frame.array(operand + 4, UINT8))
        companion = frame.array(operand + 2, master, write_only=write_only) if master else None
        return frame.array(operand, dtype, companion, write_only=write_only)

    source, target = side(0, False), side(1, True)
    with frame.each_group() as group:
        source.prefetch(group, _FAR)
        with frame.each_pack(group) as i:
            target.store(i, source.load(i))


def combine(new_frame: NewFrame, dtype: int, term_dtype: int, op: int, clips: bool) -> None:
    """Works one slice into another: a scatter's update, or a part of a sparse gradient."""
    frame = new_frame(dtype)
    total, term = frame.array(0, dtype), frame.array(1, term_dtype)
    scaling = Scaling(*frame.scalars(*Scaling._fields))
    with frame.each_vector() as i:
        x = formulas.clip(term.load(i), scaling) if clips else term.load(i)
        total.store(i, formulas.COMBINATIONS[SCATTER_OPS[op]](total.load(i), x))


def emit_loop(emit: Emitter, variant: tuple[int, ...], builder: Any, span: Any, plan: Any) -> None:
    emit(functools.partial(Frame, builder, span, plan), *variant)


def _loop(span: int, plan: int) -> None:
    body(span, plan)  # type: ignore[name-defined]  # noqa: F821


_compiled: list[Compiled] = []


@functools.cache
def address_of_loop(emit: Emitter, *variant: int) -> int:
    name = "_".join([emit.__name__, *(str(int(choice)) for choice in variant)])
    body = primitive(types.void, functools.partial(emit_loop, emit, variant))
    _compiled.append(loop := compile_as(name, _loop, body=body))
    return loop.address
