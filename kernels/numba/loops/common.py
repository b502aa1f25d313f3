"""Private: the kernels that every rule shares. Each mirrors the file of its name in csrc/cpu/."""

from llvmlite import ir

from ...library import constant
from ...protocol import SCATTER_OPS
from ...tables import BLOCK, INT8, UINT8
from ..vectors import formulas
from ..vectors.llvm import F32, F64
from ..vectors.vector import Vector
from .arrays import DenseArray
from .frames import Frame, Register
from .structs import Place

_SUM, _TERM = map(constant, ("FS_SUM", "FS_TERM"))
_SOURCE, _TARGET, _SOURCE_MASTER, _TARGET_MASTER = map(
    constant, ("FS_SOURCE", "FS_TARGET", "FS_SOURCE_MASTER", "FS_TARGET_MASTER")
)


def _larger(a: Vector, b: Vector) -> Vector:
    return a.unless(b > a, b)


class _Squares:
    """An fs_lanes, held in registers while the loop runs."""

    def __init__(self, frame: Frame, lanes: Place) -> None:
        self._builder, self._lanes = frame.builder, lanes
        kind = ir.VectorType(F64, frame.lanes)
        self._places = [lanes["squares"][n].pointer(kind) for n in range(0, BLOCK, frame.lanes)]
        self._sums = [Register(Vector(frame.builder, frame.builder.load(at, align=8))) for at in self._places]
        self._largest = Register(frame.splat(lanes["largest"]))

    def note_largest(self, x: Vector) -> None:
        self._largest.set(_larger(self._largest.get(), abs(x)))

    def add(self, n: int, x: Vector) -> None:
        """`n` is the vector's place in its block."""
        total, wide = self._sums[n], x.to(F64)
        # The square of a float32 is exact in float64, so a fused multiply-add gives the same bits.
        total.set(wide.apply("fmuladd", wide, total.get()) if x.element == F32 else total.get() + x * x)

    def store(self) -> None:
        for place, total in zip(self._places, self._sums, strict=True):
            self._builder.store(total.get().value, place, align=8)
        largest = self._largest.get()
        while largest.lanes > 1:
            largest = _larger(largest.half(0), largest.half(1))
        self._builder.store(largest.to(F64).first(), self._lanes["largest"].pointer(F64))


def norm(frame: Frame, clamps: int, dtype: int) -> None:
    args, array = frame.args("fs_measure_args"), frame.array(0, dtype)
    squares, scaling = _Squares(frame, args["lanes"]), frame.scaling(args["scaling"]) if clamps else None
    with frame.each_block() as block:
        array.prefetch(block, frame.ahead)
        for n, i in enumerate(frame.vectors_in(block)):
            x = array.load(i)
            squares.note_largest(x)
            squares.add(n, formulas.unscale(x, scaling) if scaling else x)
    squares.store()


def accumulate(frame: Frame, overwrites: int, sum_dtype: int, term_dtype: int) -> None:
    args = frame.args("fs_accumulate_args")
    total, term = frame.array(_SUM, sum_dtype, write_only=bool(overwrites)), frame.array(_TERM, term_dtype)
    scale, squares = frame.splat(args["scale"]), _Squares(frame, args["lanes"])
    with frame.each_block() as block:
        term.prefetch(block, frame.ahead)
        if not overwrites:
            total.prefetch(block, frame.ahead)
        for n, i in enumerate(frame.vectors_in(block)):
            x = term.load(i) * scale
            if not overwrites:
                x += total.load(i)
            total.store(i, x)
            squares.note_largest(x)
            squares.add(n, x)
    squares.store()


def clip(frame: Frame, dtype: int) -> None:
    array, scaling = frame.array(0, dtype), frame.scaling(frame.args("fs_scaling"))
    with frame.each_block() as block:
        array.prefetch(block, frame.ahead)
        with frame.each_vector_in(block) as i:
            array.store(i, formulas.clip(array.load(i), scaling))


def cast(frame: Frame, *dtypes: int) -> None:
    """`dtypes` are those of the source, the target, and the master of each."""
    if INT8 in dtypes or UINT8 in dtypes:
        frame.take_whole_blocks()

    def side(operand: int, master_operand: int, write_only: bool) -> DenseArray:
        if dtypes[operand] in (INT8, UINT8):
            return frame.coded_array(operand, dtypes[operand])
        master = frame.array(master_operand, dtypes[master_operand], write_only=write_only)
        return frame.array(operand, dtypes[operand], master, write_only=write_only)

    source, target = side(_SOURCE, _SOURCE_MASTER, False), side(_TARGET, _TARGET_MASTER, True)
    with frame.each_block() as block:
        source.prefetch(block, frame.ahead)
        with frame.each_vector_in(block) as i:
            target.store(i, source.load(i))


def combine(frame: Frame, mode: int, sum_dtype: int, term_dtype: int) -> None:
    """`mode` is a scatter's operation, or else the term is a sparse gradient, which is clipped and added."""
    total, term = frame.array(_SUM, sum_dtype), frame.array(_TERM, term_dtype)
    clips = mode >= len(SCATTER_OPS)
    scaling = frame.scaling(frame.args("fs_combine_args")["scaling"]) if clips else None
    operation = formulas.COMBINATIONS["add" if clips else SCATTER_OPS[mode]]
    with frame.each_vector() as i:
        x = formulas.clip(term.load(i), scaling) if scaling else term.load(i)
        total.store(i, operation(total.load(i), x))
