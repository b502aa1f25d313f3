"""Private module: puts a failure into words, and into a program that shows it again."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..kernels.reference import DType
from ..kernels.tables import Array
from ._floats import bits, ramp, wide
from ._layouts import DENSE, Layout
from ._trial import Failure, Property

_SPELLED_OUT = 8
_REPETITIONS = 10

CHANGED_MODE = (
    "Property broken: the floating-point mode must be left as it was.\n\n"
    "Since a call of update, this thread flushes subnormals or rounds otherwise, in all its arithmetic.\n\n"
    "Likely mistake: MXCSR or FPCR is set and not restored, or a library linked with -ffast-math is loaded."
)


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def are(names: Sequence[str]) -> str:
    return f"{listed(names)} {'are' if names[1:] else 'is'}"


def number(x: Any) -> str:
    """The fewest digits that identify `x` in its dtype, whatever NumPy's print options are."""
    if not np.isfinite(wide(x)):
        return str(float(wide(x))).replace("inf", "np.inf").replace("nan", "np.nan")
    return repr(float(np.format_float_scientific(x) if isinstance(x, np.floating) else x))


def _dtype_source(dtype: DType) -> str:
    return f"np.{dtype}" if issubclass(dtype.type, np.floating) else f"ml_dtypes.{dtype}"


def _nested(x: Array) -> str:
    return f"[{', '.join(_nested(x[i, ...]) for i in range(len(x)))}]" if x.ndim else number(x[()])


def array_source(x: Array) -> str:
    dtype = _dtype_source(x.dtype)
    if (np.isnan(wide(x)) & (bits(x) != bits(np.array(np.nan, x.dtype)))).any():
        # Digits cannot give the payload of a NaN.
        return f"np.array({bits(x).tolist()}, np.{bits(x).dtype}).view({dtype})"
    if x.size == 0:
        return f"np.empty({x.shape}, {dtype})"
    if x.size > _SPELLED_OUT and x.tobytes() == np.full_like(x, x.flat[0]).tobytes():
        return f"np.full({x.shape}, {number(x.flat[0])}, {dtype})"
    if x.size > _SPELLED_OUT and np.array_equal(wide(x), ramp(x.shape)):
        return f"np.arange(1, {x.size + 1}, dtype={dtype}).reshape{x.shape}".replace(",)", ")")
    return f"np.array({_nested(x)}, {dtype})"


def _placed_source(x: Array, layout: Layout, margin: int | None) -> str:
    fields = (f"{name}={n}" for name, n in layout._asdict().items() if n != getattr(DENSE, name))
    where = f", testing.Layout({', '.join(fields)})" * (layout != DENSE)
    return f"testing.place({array_source(x)}{where}{'' if margin is None else f', margin={margin}'})"


def _reproduction(failure: Failure) -> list[str]:
    case, name = failure.case, failure.name
    strays = failure.broken is Property.GUARDS or any(x != DENSE for x in case.layouts.values())
    margin = case.margin if strays else None
    setup, call, expected, assertion = case.subject.source(case, name)
    lines = [f"{each} = {_placed_source(x, case.layouts[each], margin)}" for each, x in case.arrays.items()]
    lines += setup
    if failure.raised:
        return [*lines, call]
    if failure.broken is Property.GUARDS:
        return [*lines, call, f'testing.assert_guards_intact({name}, "{name}")']
    if failure.expected:
        return [*lines, f"expected = {expected}", call, assertion]
    return [*lines, f"before = {name}.copy()", call, f'testing.assert_same_bits({name}, before, "{name}")']


def _finding(failure: Failure) -> str:
    name, case = failure.name, failure.case
    if failure.raised:
        return f"{case.subject.function_name} raised {type(failure.raised).__name__}: {failure.raised}"
    before, after = case.arrays[name], failure.after[name]
    if failure.broken is Property.GUARDS:
        return (
            f"Byte {failure.overrun_byte} from the first element of {name} was written, and is in none "
            f"of its elements (shape {after.shape}, strides {after.strides})."
        )
    if failure.broken is Property.KIND:
        right = failure.expected[name].value
        return f"The result is {after.dtype}{after.shape}, not {right.dtype}{right.shape}."
    index = failure.index
    was, got, expectation = before[index], after[index], ""
    if failure.expected:
        value, error = (float(x[index]) for x in failure.expected[name])
        expectation = f"; expected {value!r}" + (f" within {error:.2g}" if error else "")
        if not error:  # then every digit counts, as in a tie
            was, got = np.float64(was), np.float64(got)
    element = f"{name}[{', '.join(map(str, index)) or '()'}]"
    words = f"{element} was {number(was)} and became {number(got)}{expectation}".replace("np.", "")
    return f"{words}. Wrong in {name}: {np.sum(failure.wrong[name])} of {after.size} elements."


def describe(failure: Failure, mistake: str | None, *, repeatable: bool = True) -> str:
    subject, broken, program = failure.case.subject, failure.broken, _reproduction(failure)
    if not repeatable:
        broken = Property.REPEATS
        program = [f"for _ in range({_REPETITIONS}):", *(f"    {line}" for line in program)]
    needs_rule, needs_ml_dtypes = (any(x in line for line in program) for x in ("(rule, ", "ml_dtypes."))
    imports = [*["import ml_dtypes"] * needs_ml_dtypes, "import numpy as np", "from fusestep import testing"]
    names = f"{'your rule as `rule` and ' * needs_rule}your function as `{subject.function_name}`"
    paragraphs = [
        f"Property broken: {broken.value.format(promise=subject.promise)}.",
        _finding(failure),
        mistake and f"Likely mistake: {mistake}.",
        f"To reproduce, with {names}:",
        textwrap.indent("\n".join([*imports, "", *program]), "    "),
    ]
    return "\n\n".join(filter(None, paragraphs))
