"""Private: LLVM vectors with Python's operators, so that a formula reads as one while it emits code.

Numba's own vectoriser may not reorder a sum or prefetch, and gives up on operands that might alias.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

from .llvm import F16, F32, F64, I32, I64, call_named

_WIDTHS = {F16: 16, F32: 32, F64: 64}
_FLOATS = {width: kind for kind, width in _WIDTHS.items()}

VectorLike: TypeAlias = "Vector | float"


@dataclass(frozen=True)
class Vector:
    """Floats round as IEEE says and are never fused. Integers wrap, shift as unsigned, compare as signed."""

    builder: Any
    value: Any

    @staticmethod
    def splat(builder: Any, scalar: Any, lanes: int) -> "Vector":
        blank = ir.VectorType(scalar.type, lanes)(ir.Undefined)
        first = builder.insert_element(blank, scalar, I32(0))
        return Vector(builder, builder.shuffle_vector(first, blank, ir.VectorType(I32, lanes)(None)))

    @property
    def element(self) -> Any:
        return self.value.type.element

    @property
    def lanes(self) -> int:
        return int(self.value.type.count)

    @property
    def is_float(self) -> bool:
        return self.element in _WIDTHS

    @property
    def width(self) -> int:
        return _WIDTHS[self.element] if self.is_float else int(self.element.width)

    @property
    def _type_name(self) -> str:
        return f"v{self.lanes}{'f' if self.is_float else 'i'}{self.width}"

    def like(self, x: VectorLike) -> "Vector":
        """`x`, or that constant in every lane."""
        if isinstance(x, Vector):
            return x
        return Vector(self.builder, self.value.type([self.element(x)] * self.lanes))

    def _binary(self, on_floats: str, on_integers: str, other: VectorLike) -> "Vector":
        emit = getattr(self.builder, on_floats if self.is_float else on_integers)
        return Vector(self.builder, emit(self.value, self.like(other).value))

    def __add__(self, other: VectorLike) -> "Vector":
        return self._binary("fadd", "add", other)

    def __sub__(self, other: VectorLike) -> "Vector":
        return self._binary("fsub", "sub", other)

    def __mul__(self, other: VectorLike) -> "Vector":
        return self._binary("fmul", "mul", other)

    def __truediv__(self, other: VectorLike) -> "Vector":
        return self._binary("fdiv", "", other)

    def __and__(self, other: VectorLike) -> "Vector":
        return self._binary("", "and_", other)

    def __or__(self, other: VectorLike) -> "Vector":
        return self._binary("", "or_", other)

    def __lshift__(self, other: VectorLike) -> "Vector":
        return self._binary("", "shl", other)

    def __rshift__(self, other: VectorLike) -> "Vector":
        return self._binary("", "lshr", other)

    def __neg__(self) -> "Vector":
        return Vector(self.builder, self.builder.fneg(self.value))

    def __abs__(self) -> "Vector":
        return self.apply("fabs")

    def _compare(self, relation: str, other: VectorLike) -> "Vector":
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Vector(self.builder, emit(relation, self.value, self.like(other).value))

    def __lt__(self, other: VectorLike) -> "Vector":
        return self._compare("<", other)

    def __gt__(self, other: VectorLike) -> "Vector":
        return self._compare(">", other)

    def equals(self, other: VectorLike) -> "Vector":
        return self._compare("==", other)

    def is_nan(self) -> "Vector":
        return Vector(self.builder, self.builder.fcmp_unordered("uno", self.value, self.value))

    def unless(self, mask: "Vector", other: VectorLike) -> "Vector":
        """These lanes, but `other` where `mask` is set."""
        return Vector(self.builder, self.builder.select(mask.value, self.like(other).value, self.value))

    def apply(self, function: str, *others: "Vector") -> "Vector":
        """Calls one of LLVM's intrinsics, such as "sqrt", lane by lane."""
        name, values = f"llvm.{function}.{self._type_name}", (x.value for x in (self, *others))
        return Vector(self.builder, call_named(self.builder, name, self.value.type, *values))

    def largest(self) -> "Vector":
        """The largest of these unsigned integers, in every lane."""
        name = f"llvm.vector.reduce.umax.{self._type_name}"
        return Vector.splat(
            self.builder, call_named(self.builder, name, self.element, self.value), self.lanes
        )

    def convert(self, how: str, element: Any) -> "Vector":
        """`how` is one of LLVM's casts."""
        return Vector(
            self.builder, getattr(self.builder, how)(self.value, ir.VectorType(element, self.lanes))
        )

    def to(self, element: Any) -> "Vector":
        """Rounds or widens a float; cuts an integer, or extends it with zeros."""
        if element == self.element:
            return self
        if self.is_float:
            return self.convert("fpext" if _WIDTHS[element] > self.width else "fptrunc", element)
        return self.convert("zext" if element.width > self.width else "trunc", element)

    @property
    def bits(self) -> "Vector":
        return self.convert("bitcast", ir.IntType(self.width))

    def as_float(self) -> "Vector":
        return self.convert("bitcast", _FLOATS[self.width])

    def above(self, low: "Vector") -> "Vector":
        """Integers of twice the width, with these as their high halves."""
        lanes = self.lanes
        places = ir.VectorType(I32, 2 * lanes)([I32(n // 2 + n % 2 * lanes) for n in range(2 * lanes)])
        pairs = self.builder.shuffle_vector(low.value, self.value, places)
        return Vector(
            self.builder, self.builder.bitcast(pairs, ir.VectorType(ir.IntType(2 * self.width), lanes))
        )

    def half(self, which: int) -> "Vector":
        count = self.lanes // 2
        places = ir.VectorType(I32, count)([I32(which * count + lane) for lane in range(count)])
        return Vector(self.builder, self.builder.shuffle_vector(self.value, self.value, places))

    def first(self) -> Any:
        return self.builder.extract_element(self.value, I64(0))
