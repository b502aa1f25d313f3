"""Private: emits loads from the C runtime's structs. Their layouts come from the C headers, through cffi."""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ...library import ffi
from ..vectors.llvm import F64, I64, pointer


@dataclass(frozen=True)
class Place:
    """A C value in memory. `place["name"]` is a member and `place[2]` an element, through a pointer too."""

    builder: Any
    ctype: Any
    address: Any

    def __getitem__(self, key: str | int) -> "Place":
        if self.ctype.kind == "pointer":
            return Place(self.builder, self.ctype.item, self.load())[key]
        ctype = self.ctype.item if isinstance(key, int) else dict(self.ctype.fields)[key].type
        return Place(self.builder, ctype, self.builder.add(self.address, I64(ffi.offsetof(self.ctype, key))))

    def as_type(self, ctype: str) -> "Place":
        return Place(self.builder, ffi.typeof(ctype), self.address)

    def pointer(self, to: Any) -> Any:
        return pointer(self.builder, self.address, to)

    def load(self) -> Any:
        """A double, or an integer of the value's width. A pointer is loaded as an integer."""
        kind = F64 if self.ctype.cname == "double" else ir.IntType(8 * ffi.sizeof(self.ctype))
        return self.builder.load(self.pointer(kind))

    def is_set(self) -> Any:
        return cgutils.is_not_null(self.builder, self.load())
