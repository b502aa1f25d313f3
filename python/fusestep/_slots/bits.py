"""Private: `master_bits` and `moment_bits`, and the dtypes that they give a parameter's state."""

from typing import Any, NamedTuple

from .. import _arrays
from .._engine import options as _options
from .._engine.engine import Engine
from ..kernels.tables import BFLOAT16, BLOCK, DTYPE_NAMES, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, UINT8

_RESIDUALS = {32: INT16, 24: INT8, 16: None}
_MOMENTS = {32: (FLOAT32, FLOAT32), 16: (BFLOAT16, BFLOAT16), 8: (INT8, UINT8)}


class Bits(NamedTuple):
    """Dtypes are the codes of `kernels.tables`, and `param` is the parameter's."""

    master: int = 32
    moment: int = 32

    @property
    def compact(self) -> bool:
        return self != FULL

    def rounds_at_random(self, param: int) -> bool:
        """A step that rounds at random goes through the parameter in C order."""
        return self.moment < 32 or (self.master < 32 and param == BFLOAT16)

    def master_dtype(self, param: int) -> int | None:
        return {BFLOAT16: _RESIDUALS[self.master], FLOAT16: FLOAT32}.get(param)

    def moment_dtype(self, param: int, *, second: bool) -> int:
        return FLOAT64 if param == FLOAT64 else _MOMENTS[self.moment][second]

    def check(self, param: int, label: str) -> None:
        """A float32 parameter is its own master, so `master_bits` does not apply to it."""
        for name, bits, unfit in (
            ("master_bits", self.master, (FLOAT16, FLOAT64)),
            ("moment_bits", self.moment, (FLOAT64,)),
        ):
            if bits < 32 and param in unfit:
                raise ValueError(
                    f"{name}={bits} is not supported for {label}, which is {DTYPE_NAMES[param]}; use None"
                )


FULL = Bits()


def _one_of(name: str, value: Any, choices: list[int]) -> int:
    bits = 32 if value is None else _options.unwrap(value)
    if not isinstance(bits, int | float) or bits not in choices:
        raise ValueError(f"{name} must be None or one of {choices}, not {value!r}")
    return int(bits)


def read_bits(master_bits: Any, moment_bits: Any) -> Bits:
    return Bits(
        _one_of("master_bits", master_bits, list(_RESIDUALS)),
        _one_of("moment_bits", moment_bits, list(_MOMENTS)),
    )


def count_blocks(elements: int) -> int:
    return -(-elements // BLOCK)


def convert_moment(engine: Engine, source: Any, source_scales: Any, target: Any, target_scales: Any) -> None:
    """Rounds one array into another format, to nearest. Scales are None except beside 8-bit codes."""
    sources = _arrays.read("the saved moment", source)
    engine.cast(
        sources,
        _arrays.read("the moment", target, sources.structure),
        source_scales=_arrays.read_optional("the saved scales", source_scales, sources.structure),
        target_scales=_arrays.read_optional("the scales", target_scales, sources.structure),
    )
