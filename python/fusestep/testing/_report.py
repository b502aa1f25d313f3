"""Private module: puts a failure into words, and into a program that shows it again."""

import math
import textwrap
from typing import Any

import numpy as np

from ..kernels.tables import Array
from ._cases import INPUTS, OUTPUTS
from ._layouts import DENSE, Layout
from ._shrink import ramp
from ._trial import Failure, Property

_SPELLED_OUT = 8
_REPETITIONS = 10

CHANGED_MODE = (
    "Property broken: the floating-point mode must be left as it was.\n\n"
    "Since a call of update, this thread flushes subnormals or rounds otherwise, in all its arithmetic.\n\n"
    "Likely mistake: MXCSR or FPCR is set and not restored, or a library linked with -ffast-math is loaded."
)


def _number(x: Any) -> str:
    """The fewest digits that identify `x` in its dtype, whatever NumPy's print options are."""
    if not np.isfinite(x):
        return str(float(x)).replace("inf", "np.inf").replace("nan", "np.nan")
    return repr(float(np.format_float_scientific(x)))


def _nested(x: Array) -> str:
    return f"[{', '.join(_nested(row) for row in x)}]" if x.ndim else _number(x[()])


def _array(x: Array) -> str:
    dtype = f"np.{x.dtype}"
    if x.size == 0:
        return f"np.empty({x.shape}, {dtype})"
    if x.size > _SPELLED_OUT and x.tobytes() == np.full_like(x, x.flat[0]).tobytes():
        return f"np.full({x.shape}, {_number(x.flat[0])}, {dtype})"
    if x.size > _SPELLED_OUT and np.array_equal(x, ramp(x.shape)):
        return f"np.arange(1, {x.size + 1}, dtype={dtype}).reshape{x.shape}".replace(",)", ")")
    return f"np.array({_nested(x)}, {dtype})"


def _layout(layout: Layout) -> str:
    fields = (f"{name}={x}" for name, x in layout._asdict().items() if x != getattr(DENSE, name))
    return f"testing.Layout({', '.join(fields)})"


def _reproduction(failure: Failure) -> list[str]:
    case, name = failure.case, failure.name
    strays = failure.broken is Property.GUARDS or any(x != DENSE for x in case.layouts.values())
    lines = []
    for each in INPUTS:
        layout = f", {_layout(case.layouts[each])}" * (case.layouts[each] != DENSE)
        lines += [
            f"{each} = testing.place({_array(case.arrays[each])}{layout}{f', margin={case.margin}' * strays})"
        ]
    lines += [f"options = dict({', '.join(f'{key}={x}' for key, x in case.keywords().items())})"]
    call = "update(p, g, m, v, **options)"
    if failure.broken is Property.RETURNS:
        return [*lines, call]
    if failure.broken is Property.GUARDS:
        return [*lines, call, f'testing.assert_guards_intact({name}, "{name}")']
    if failure.broken is Property.GRADIENT:
        return [*lines, "before = g.copy()", call, 'testing.assert_same_bits(g, before, "g")']
    style = ', eps_style="keras"' * (case.eps_style == "keras")
    bounds = f"expected = testing.adamw_bounds(p, g, m, v, **options{style})"
    return [*lines, bounds, call, f'testing.assert_within({name}, expected[{OUTPUTS.index(name)}], "{name}")']


def _finding(failure: Failure) -> str:
    name, case = failure.name, failure.case
    if failure.raised:
        return f"update raised {type(failure.raised).__name__}: {failure.raised}"
    if failure.broken is Property.GUARDS:
        return (
            f"Byte {failure.overrun_byte} from the first element of {name} was written, and is in none "
            f"of its elements (shape {case.shape}, strides {failure.after[name].strides})."
        )
    index = failure.index
    element = f"{name}[{', '.join(map(str, index)) or '()'}]"
    was, got = (_number(x[name][index]).removeprefix("np.") for x in (case.arrays, failure.after))
    count = f"Wrong in {name}: {np.sum(failure.wrong[name])} of {math.prod(case.shape)} elements."
    if failure.broken is Property.GRADIENT:
        return f"{element} was {was} and became {got}. {count}"
    value, error = (float(x[index]) for x in failure.expected[name])
    bound = f" within {error:.2g}" if error else ""
    return f"{element} was {was} and became {got}; expected {value!r}{bound}. {count}"


def describe(failure: Failure, mistake: str | None, *, repeatable: bool) -> str:
    broken, program = failure.broken, _reproduction(failure)
    if not repeatable:
        broken = Property.REPEATS
        program = [f"for _ in range({_REPETITIONS}):", *(f"    {line}" for line in program)]
    program = ["import numpy as np", "from fusestep import testing", "", *program]
    paragraphs = [
        f"Property broken: {broken.value}.",
        _finding(failure),
        mistake and f"Likely mistake: {mistake}.",
        "To reproduce, with your function as `update`:",
        textwrap.indent("\n".join(program), "    "),
    ]
    return "\n\n".join(filter(None, paragraphs))
