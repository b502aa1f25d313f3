"""Private module: the wording and the layout that the reports of all checks share."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..kernels.reference import DType
from ..kernels.tables import Array
from ._floats import ramp, wide
from ._layouts import DENSE, Layout

_SPELLED_OUT = 8


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def are(names: Sequence[str]) -> str:
    return f"{listed(names)} {'are' if names[1:] else 'is'}"


def number(x: Any) -> str:
    """The fewest digits that identify `x` in its dtype, whatever NumPy's print options are."""
    if not np.isfinite(wide(x)):
        return str(float(wide(x))).replace("inf", "np.inf").replace("nan", "np.nan")
    return repr(float(np.format_float_scientific(x) if isinstance(x, np.floating) else x))


def dtype_source(dtype: DType) -> str:
    return f"np.{dtype}" if issubclass(dtype.type, np.floating) else f"ml_dtypes.{dtype}"


def _nested(x: Array) -> str:
    return f"[{', '.join(_nested(x[i, ...]) for i in range(len(x)))}]" if x.ndim else number(x[()])


def array_source(x: Array) -> str:
    dtype = dtype_source(x.dtype)
    if x.size == 0:
        return f"np.empty({x.shape}, {dtype})"
    if x.size > _SPELLED_OUT and x.tobytes() == np.full_like(x, x.flat[0]).tobytes():
        return f"np.full({x.shape}, {number(x.flat[0])}, {dtype})"
    if x.size > _SPELLED_OUT and np.array_equal(wide(x), ramp(x.shape)):
        return f"np.arange(1, {x.size + 1}, dtype={dtype}).reshape{x.shape}".replace(",)", ")")
    return f"np.array({_nested(x)}, {dtype})"


def placed_source(array: str, layout: Layout, margin: int | None = None) -> str:
    fields = (f"{name}={x}" for name, x in layout._asdict().items() if x != getattr(DENSE, name))
    where = f", testing.Layout({', '.join(fields)})" * (layout != DENSE)
    return f"testing.place({array}{where}{'' if margin is None else f', margin={margin}'})"


def report(broken: str, finding: str, mistake: str | None, names: str, program: Sequence[str]) -> str:
    """`names` says what the program leaves for its reader to define."""
    needs_ml_dtypes = any("ml_dtypes." in line for line in program)
    imports = [*["import ml_dtypes"] * needs_ml_dtypes, "import numpy as np", "from fusestep import testing"]
    paragraphs = [
        f"Property broken: {broken}.",
        finding,
        mistake and f"Likely mistake: {mistake}.",
        f"To reproduce, with {names}:",
        textwrap.indent("\n".join([*imports, "", *program]), "    "),
    ]
    return "\n\n".join(filter(None, paragraphs))
