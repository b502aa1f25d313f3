"""Private: the part of an update kernel that is the same for every rule."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir

from ...library import constant
from ...tables import BFLOAT16, FLOAT16, INT8, INT16, UINT8
from ..vectors import compact, formulas
from ..vectors.llvm import I32, I64
from ..vectors.vector import Vector
from .arrays import DenseArray
from .frames import Frame

PARAM, GRAD, SLOT, MASTER, CAST_OUT = map(
    constant, ("FS_PARAM", "FS_GRAD", "FS_SLOT", "FS_MASTER", "FS_CAST_OUT")
)


class Update:
    """Gives a rule its weights, slots and coefficients, and clips, copies out and zeroes around the rule.

    The options are branches, since a loop for each combination would take too long to compile. Each branch
    goes one way throughout a span, and so costs next to nothing.
    """

    def __init__(
        self, frame: Frame, is_compact: bool, param: int, grad: int, master: int, slots: Sequence[int]
    ) -> None:
        if is_compact or master == INT16:
            frame.take_whole_blocks()
        self._frame, self._is_compact = frame, is_compact
        self._args = frame.args("fs_compact_args")["update"] if is_compact else frame.args("fs_update_args")
        self._grad, self._master = frame.array(GRAD, grad), frame.array(MASTER, master)
        self.coefficients = self._args["coefficients"]
        self.weights = frame.array(PARAM, param, self._master)
        self.slots = [
            frame.coded_array(operand, dtype) if dtype in (INT8, UINT8) else frame.array(operand, dtype)
            for operand, dtype in enumerate(slots, SLOT)
        ]

    def _lane_numbers(self) -> Vector:
        lanes = self._frame.lanes
        return Vector(self._frame.builder, ir.VectorType(I32, lanes)([I32(lane) for lane in range(lanes)]))

    def _first_counters(self) -> Vector:
        """The counters of the noise for the span's first vector."""
        frame, builder = self._frame, self._frame.builder
        first = builder.trunc(frame.span["first"].load(), I32)
        counter = builder.add(frame.args("fs_compact_args")["first_counter"].load(), first)
        return Vector.splat(builder, counter, frame.lanes) + self._lane_numbers()

    def is_element(self, i: Any) -> Vector:
        """In a compact update, the lanes from `i` on that are not the padding of a last block."""
        frame, builder = self._frame, self._frame.builder
        first = builder.add(frame.span["first"].load(), i)
        left = builder.sub(frame.args("fs_compact_args")["elements"].load(), first)
        count = builder.select(builder.icmp_signed("<", left, I64(frame.lanes)), left, I64(frame.lanes))
        return self._lane_numbers() < Vector.splat(builder, builder.trunc(count, I32), frame.lanes)

    @contextlib.contextmanager
    def each_vector(
        self, optional_slots: Sequence[DenseArray] = ()
    ) -> Iterator[tuple[Any, Vector, Vector | None]]:
        """Emits the loop around a rule's formula. `optional_slots` may turn out absent when the loop runs.

        Yields a vector's index, its clipped gradient, and the noise that rounds compact state.
        """
        frame, builder = self._frame, self._frame.builder
        scaling, zeroes_grad = frame.scaling(self._args["scaling"]), self._args["zeroes_grad"].is_set()
        counters = self._first_counters() if self._is_compact else None
        visible = frame.array(PARAM, self.weights.dtype)
        copies = [frame.array(CAST_OUT, dtype, write_only=True) for dtype in (FLOAT16, BFLOAT16)]
        copy_dtype = frame.span["arrays"][CAST_OUT]["dtype"].load()
        with frame.each_block() as block:
            for array in (self.weights, self._grad, *self.slots, self._master):
                if array not in optional_slots:
                    array.prefetch(block, frame.ahead)
            for array in optional_slots:
                with builder.if_then(array.is_present, likely=False):
                    array.prefetch(block, frame.ahead)
            with frame.each_vector_in(block) as i:
                noise = counters and compact.noise(
                    counters + Vector.splat(builder, builder.trunc(i, I32), frame.lanes)
                )
                yield i, formulas.clip(self._grad.load(i), scaling), noise
            with builder.if_then(zeroes_grad, likely=False):
                self._grad.zero(block)
            for copy in copies:
                wanted = builder.icmp_signed("==", copy_dtype, I32(copy.dtype))
                with builder.if_then(wanted, likely=False), frame.each_vector_in(block) as i:
                    copy.store(i, visible.load(i))
