"""Private: the kernels, over dense runs of whole groups. Each is compiled for the dtypes that it meets."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types

from ..tables import ABSENT, BFLOAT16, FLOAT16, FLOAT32, INT16
from . import formulas
from .compiling import Compiled, compile_as
from .formulas import Coefficients, Scaling
from .frames import Frame, Variable
from .memory import I64, pointer, primitive
from .records import GROUP_LENGTH
from .vectors import F32, F64, Vector

MASTER_DTYPES = {BFLOAT16: INT16, FLOAT16: FLOAT32}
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


def update(new_frame: NewFrame, param_dtype: int, grad_dtype: int) -> None:
    """Clips, updates, casts and zeroes. Its branches go one way throughout, and cost next to nothing."""
    frame = new_frame(param_dtype)
    builder, master_dtype = frame.builder, MASTER_DTYPES.get(param_dtype, ABSENT)
    dtypes = (param_dtype, grad_dtype, *[frame.real_dtype] * 3, master_dtype)
    param, grad, first, second, maximum, master = (frame.array(*pair) for pair in enumerate(dtypes))
    copies = [frame.array(len(dtypes), dtype, write_only=True) for dtype in (FLOAT16, BFLOAT16)]
    scaling, c = (
        Scaling(*frame.scalars(*Scaling._fields)),
        Coefficients(*frame.scalars(*Coefficients._fields)),
    )
    updates, moves_weights, zeroes_grad = map(frame.flag, ("updates", "moves_weights", "zeroes_grad"))
    cast_dtype = frame.setting("cast_dtype")

    def update_pack(i: Any) -> None:
        g = formulas.clip(grad.load(i), scaling)
        m, v = formulas.first_moment(first.load(i), g, c), formulas.second_moment(second.load(i), g, c)
        p, divisor = param.load(i, master), Variable(v)
        first.store(i, m)
        second.store(i, v)
        with builder.if_then(maximum.is_present, likely=False):
            divisor.set(formulas.running_max(maximum.load(i), v))
            maximum.store(i, divisor.get())
        with builder.if_then(moves_weights, likely=True):
            param.store(i, formulas.new_weight(p, m, divisor.get(), c), master)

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
                copy.store(i, param.load(i))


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


def cast(new_frame: NewFrame, *dtypes: int) -> None:
    """`dtypes` are those of the source, the target, and the master of each."""
    frame = new_frame(*dtypes)
    source, target, source_master, target_master = (
        frame.array(operand, dtype, write_only=operand % 2 == 1) for operand, dtype in enumerate(dtypes)
    )
    with frame.each_group() as group:
        source.prefetch(group, _FAR)
        with frame.each_pack(group) as i:
            target.store(i, source.load(i, source_master), target_master)


def inlined(emit: Emitter, *variant: int) -> Any:
    """The loop as a function of a span's and a plan's address, for compiled code to call."""
    return primitive(
        types.void, lambda builder, span, plan: emit(functools.partial(Frame, builder, span, plan), *variant)
    )


def _loop(span: int, plan: int) -> None:
    body(span, plan)  # type: ignore[name-defined]  # noqa: F821


_compiled: list[Compiled] = []


@functools.cache
def address_of_loop(emit: Emitter, *variant: int) -> int:
    name = "_".join([emit.__name__, *(str(int(choice)) for choice in variant)])
    _compiled.append(loop := compile_as(name, _loop, body=inlined(emit, *variant)))
    return loop.address
