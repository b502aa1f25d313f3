"""Private module: puts a failure into words, and into a program that shows it again."""

import math

import numpy as np

from ._layouts import DENSE
from ._trial import Failure, Property
from ._words import array_source, listed, number, placed_source, report

_REPETITIONS = 10

CHANGED_MODE = (
    "Property broken: the floating-point mode must be left as it was.\n\n"
    "Since a call of update, this thread flushes subnormals or rounds otherwise, in all its arithmetic.\n\n"
    "Likely mistake: MXCSR or FPCR is set and not restored, or a library linked with -ffast-math is loaded."
)


def _reproduction(failure: Failure) -> list[str]:
    case, name = failure.case, failure.name
    strays = failure.broken is Property.GUARDS or any(x != DENSE for x in case.layouts.values())
    lines = [
        f"{each} = {placed_source(array_source(x), case.layouts[each], case.margin if strays else None)}"
        for each, x in case.arrays.items()
    ]
    keywords = (f"{key}={x!r}".replace("=inf", "=np.inf") for key, x in case.keywords().items())
    lines += [f"options = dict({', '.join(keywords)})"]
    call = (
        f"update({', '.join(x if x in case.arrays else 'None' for x in case.subject.arguments)}, **options)"
    )
    if failure.broken is Property.RETURNS:
        return [*lines, call]
    if failure.broken is Property.GUARDS:
        return [*lines, call, f'testing.assert_guards_intact({name}, "{name}")']
    if failure.broken is Property.GRADIENT:
        return [*lines, "before = g.copy()", call, 'testing.assert_same_bits(g, before, "g")']
    check = f'testing.assert_within({name}, expected[{case.outputs.index(name)}], "{name}")'
    return [*lines, f"expected = {case.subject.bounds_call()}", call, check]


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
    was, got = (number(x[name][index]).removeprefix("np.") for x in (case.arrays, failure.after))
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
    needs_rule = any("(rule, " in line for line in program)
    names = f"{'your rule as `rule` and ' * needs_rule}your function as `update`"
    words = broken.value.format(outputs=listed(failure.case.outputs))
    return report(words, _finding(failure), mistake, names, program)
