"""Private: the kernels, each emitted as vector code for one combination of dtypes.

Their contract with the C runtime is csrc/math/kernel.h.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...library import constant
from ...tracing.program import Program, program_with_id
from . import common
from .adamw import adamw
from .frames import Frame
from .traced import traced
from .update import GRAD, MASTER, PARAM, SLOT


class Loop(NamedTuple):
    """A kernel that can be compiled: an emitter, with the arguments that it takes after its frame."""

    emitter: Callable[..., None]
    single: bool
    variant: tuple[int | Program, ...]

    @property
    def name(self) -> str:
        parts = (x.digest if isinstance(x, Program) else str(int(x)) for x in (self.single, *self.variant))
        return "_".join([self.emitter.__name__, *parts])

    def emit(self, builder: Any, span: Any, args: Any) -> None:
        self.emitter(Frame(builder, span, args, self.single), *self.variant)


_UPDATE, _UPDATE_COMPACT, _MEASURE, _ACCUMULATE, _CLIP, _CAST, _CAST_COMPACT, _COMBINE = KINDS = [
    constant(f"FS_{kind}")
    for kind in (
        "UPDATE",
        "UPDATE_COMPACT",
        "MEASURE",
        "ACCUMULATE",
        "CLIP",
        "CAST",
        "CAST_COMPACT",
        "COMBINE",
    )
]
UPDATE_KINDS = [_UPDATE, _UPDATE_COMPACT]


def loop_for(key: int) -> Loop:
    """The loop for a key of csrc/runtime/kernel_table.h. Keys that differ in what a loop ignores share it."""
    bits = constant("FS_KEY_DIGIT_BITS")
    kind, single, mode, *dtypes = (key >> shift & (1 << bits) - 1 for shift in range(0, 64, bits))
    if id := key >> constant("FS_KEY_PROGRAM_SHIFT"):
        operands = dtypes[PARAM], dtypes[GRAD], dtypes[MASTER], *dtypes[SLOT:MASTER]
        return Loop(traced, bool(single), (program_with_id(id), kind == _UPDATE_COMPACT, *operands))
    update = dtypes[PARAM], dtypes[GRAD], dtypes[MASTER], dtypes[SLOT]
    choices: dict[int, tuple[Callable[..., None], tuple[int, ...]]] = {
        _UPDATE: (adamw, (False, *update)),
        _UPDATE_COMPACT: (adamw, (True, *update)),
        _MEASURE: (common.norm, (mode, dtypes[0])),
        _ACCUMULATE: (common.accumulate, (mode, *dtypes[:2])),
        _CLIP: (common.clip, (dtypes[0],)),
        _CAST: (common.cast, tuple(dtypes[:4])),
        _CAST_COMPACT: (common.cast, tuple(dtypes[:4])),
        _COMBINE: (common.combine, (mode, *dtypes[:2])),
    }
    emitter, variant = choices[kind]
    return Loop(emitter, bool(single), variant)
