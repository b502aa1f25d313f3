"""Private module: `check_clip`.

A norm of n squares that are summed in float32, in any order, is within n + 1 half roundings of the true one.
Its root, an added epsilon, the quotient, a reciprocal and the product take at most six roundings more.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..kernels.reference import round_to
from ..kernels.tables import Array
from ._bounds import Bounded, gamma
from ._compare import first_index, out_of_bounds
from ._floats import F32, NARROW, limits, values, wide
from ._layouts import DENSE, Layout, first_overrun, place
from ._shrink import shorter
from ._words import array_source, number, placed_source, report

Clip = Callable[[list[Array], float], object]

# PyTorch and others add this to the norm, so as not to divide by zero.
_EPSILON = 1e-6
_LAYOUTS = [Layout(misalignment=4), Layout(rotation=1), Layout(steps=(2,)), Layout(steps=(1, 2))]
_MARGIN = 2**14


class _Case(NamedTuple):
    arrays: list[Array]
    max_norm: float
    layout: Layout = DENSE


class _ClipFailure(NamedTuple):
    case: _Case
    broken: str
    finding: str
    after: list[Array]
    which: int = 0  # the first array at fault
    raised: Exception | None = None


_RETURNS, _GUARDS = "valid input must not raise", "nothing outside the arrays may be written"
_VALUES = "each array must be scaled in place by min(1, max_norm / the global norm), to within rounding error"


def _norm(arrays: list[Array], order: float = 2) -> float:
    return float(np.linalg.norm(np.concatenate([[0], *(wide(x).ravel() for x in arrays)]), order))


def _factors(norm: float, max_norm: float, elements: int) -> tuple[float, float]:
    """The least and the greatest factor that a correct clip may have."""
    slack = 1 + gamma((elements + 1) / 2 + 6, F32)
    return min(max_norm / (norm + _EPSILON) / slack, 1), min(max_norm / norm * slack, 1) if norm else 1


def _scaled(x: Array, least: float, greatest: float) -> Bounded:
    error = abs(wide(x)) * (greatest - least) / 2 + float(limits(F32).smallest_normal)
    return Bounded(
        wide(x) * (least + greatest) / 2, error + gamma(1, F32) * abs(wide(x)) * greatest * (least < 1)
    )


def _expected(case: _Case, norm: float | None = None) -> list[Bounded]:
    elements = sum(x.size for x in case.arrays)
    factors = _factors(_norm(case.arrays) if norm is None else norm, case.max_norm, elements)
    return [_scaled(x, *factors) for x in case.arrays]


def _run(clip: Clip, case: _Case) -> _ClipFailure | None:
    after = [place(x, case.layout, margin=_MARGIN) for x in case.arrays]
    try:
        with np.errstate(all="ignore"):
            clip(list(after), case.max_norm)
    except Exception as error:
        return _ClipFailure(
            case, _RETURNS, f"clip raised {type(error).__name__}: {error}", after, raised=error
        )
    for which, x in enumerate(after):
        if (byte := first_overrun(x)) is not None:
            finding = (
                f"Byte {byte} from the first element of arrays[{which}] was written, and is not its own."
            )
            return _ClipFailure(case, _GUARDS, finding, after, which)
    for which, (x, expected) in enumerate(zip(after, _expected(case), strict=True)):
        if (wrong := out_of_bounds(x, expected)).any():
            index, norm = first_index(wrong), _norm(case.arrays)
            was, got = (number(each[index]).removeprefix("np.") for each in (case.arrays[which], x))
            finding = (
                f"arrays[{which}][{', '.join(map(str, index)) or '()'}] was {was} and became {got}; expected "
                f"{expected.value[index]:.8g} within {expected.error[index]:.2g}. The norm is {norm:.8g}."
            )
            return _ClipFailure(case, _VALUES, finding, after, which)
    return None


def _make(
    rng: np.random.Generator, shapes: list[Any], scale: float = 1, flavour: str = "ordinary"
) -> list[Array]:
    return [np.asarray(values(rng, shape, F32, flavour) * np.float32(scale)) for shape in shapes]


def _cases() -> Iterator[_Case]:
    make = functools.partial(_make, np.random.default_rng(0))
    model = [(5, 7), (3,), (), (2, 3, 4), (0,), (33,)]
    for shapes in ([(3,)], [(2,), (3,)], model, [(0,)], [(2,)] * 300):
        arrays = make(shapes)
        for ratio in (0.1, 0.9, 0.999, 1.001, 1.1, 10):
            yield _Case(arrays, ratio * _norm(arrays) or 1.0)
    for length in (*range(1, 34), *(block + rest for block in (64, 128, 256, 1024) for rest in (-1, 0, 1))):
        yield _Case(make([(length,)]), 0.01)
    yield from (_Case(make(model), 0.5, layout) for layout in _LAYOUTS)
    yield from (_Case(make(model, scale), 1.0) for scale in (0, 1e-30, 1e3, 1e10, 1e18, 1e20, 1e30))
    yield from (
        _Case(make(model, scale), limit) for scale, limit in ((1e-3, 1e-3), (1e6, 1e6), (1, math.inf))
    )
    # The bound of a long sum is loose, so one element, at an end or in the middle, holds most of the norm.
    for length in (1025, 2**17 + 3):
        for at in (0, length // 2, -1):
            arrays = make([(length,), (3,)], 1e-3)
            arrays[0][at] = 100
            yield _Case(arrays, 1.0)


def _simpler(case: _Case) -> Iterator[_Case]:
    arrays = case.arrays
    if case.layout != DENSE:
        yield case._replace(layout=DENSE)
    for kept in shorter(len(arrays)):
        yield from (case._replace(arrays=part) for part in (arrays[:kept], arrays[-kept:]))
    for which, x in enumerate(arrays):
        parts = [x.ravel()] * (x.ndim > 1)
        for axis, length in enumerate(x.shape):
            cuts = (cut for kept in shorter(length) for cut in (slice(kept), slice(-kept, None)))
            parts += (x[(*[slice(None)] * axis, cut)] for cut in cuts)
        yield from (case._replace(arrays=[*arrays[:which], part, *arrays[which + 1 :]]) for part in parts)


def _plainer(case: _Case) -> Iterator[_Case]:
    peak = _norm(case.arrays, math.inf)
    for limit in (1.0, float(f"{case.max_norm:.0e}"), case.max_norm):
        for fill in (2, 0.5, float(f"{peak:.0e}")):
            yield _Case([np.full_like(x, fill) for x in case.arrays], limit, case.layout)
        spikes = [np.where(abs(x) == peak, np.float32(f"{peak:.0e}"), np.float32(0)) for x in case.arrays]
        yield _Case(spikes, limit, case.layout)


def _shrink(clip: Clip, failure: _ClipFailure) -> _ClipFailure:
    def first(cases: Iterator[_Case]) -> _ClipFailure | None:
        failures = filter(None, (_run(clip, case) for case in cases))
        return next((each for each in failures if each.broken == failure.broken), None)

    for _ in range(2):
        while simpler := first(_simpler(failure.case)):
            failure = simpler
        failure = first(_plainer(failure.case)) or failure
    return failure


def _guesses(case: _Case) -> Iterator[tuple[str, list[Bounded]]]:
    """Each usual mistake, and what a clip that makes it gives."""
    arrays, limit, norm = case.arrays, case.max_norm, _norm(case.arrays)
    elements, right = sum(x.size for x in arrays), _expected(case)
    untouched = [_scaled(x, 1, 1) for x in arrays]
    yield "the arrays are not scaled in place by the time that clip returns; its result is ignored", untouched
    yield "each array is clipped by its own norm", [_expected(_Case([x], limit))[0] for x in arrays]
    yield "each element is clipped by value", [_scaled(np.clip(x, -limit, limit), 1, 1) for x in arrays]
    if norm:
        always = (limit / norm * x for x in (_factors(norm, norm, elements)[0], 1 + gamma(elements + 6, F32)))
        factors = tuple(always)
        yield "the factor is not capped at 1, so small gradients grow", [_scaled(x, *factors) for x in arrays]
    norms = {
        "the square root of the sum of squares is left out": norm**2,
        "the arrays' norms are added up, and not their squares": sum(_norm([x]) for x in arrays),
        "the largest of the arrays' norms is taken for the global one": max(_norm([x]) for x in arrays),
        "the norm is the largest magnitude": _norm(arrays, math.inf),
        "the norm is the sum of the magnitudes": _norm(arrays, 1),
        "the squares are averaged, and not summed": norm / math.sqrt(elements or 1),
        "the first array is left out of the norm": _norm(arrays[1:]),
        "the last array is left out of the norm": _norm(arrays[:-1]),
        "the norm is that of the last array alone": _norm(arrays[-1:]),
        **{
            f"the norm leaves out each array's tail, after its last {size} elements in a row": _norm(
                [x.ravel()[: x.size - x.size % size] for x in arrays]
            )
            for size in (4, 8, 16, 32)
        },
        **{f"the norm is rounded to {dtype}": float(round_to(wide(norm), dtype)) for dtype in NARROW},
    }
    yield from ((words, _expected(case, wrong_norm)) for words, wrong_norm in norms.items())
    yield "max_norm is ignored in favour of 1", _expected(case._replace(max_norm=1.0))
    yield "the last array is not scaled", [*right[:-1], untouched[-1]]
    yield "only the first array is scaled", [right[0], *untouched[1:]]


@np.errstate(all="ignore")
def _likely_mistake(clip: Clip, failure: _ClipFailure) -> str | None:
    case, norm = failure.case, _norm(failure.case.arrays)
    if case.layout != DENSE:
        return "the arrays are taken to be contiguous and aligned, and such arrays pass"
    if failure.broken != _VALUES:
        return "a loop runs past an end of its array" if failure.broken == _GUARDS else None
    ruined = all(not np.nan_to_num(x).any() for x in failure.after)
    if ruined and not norm:
        return "a norm of zero gives 0/0"
    smaller = case._replace(arrays=[x * np.float32(2**-50) for x in case.arrays])
    if norm**2 > float(limits(F32).max) and not _run(clip, smaller):
        return (
            "the squares overflow float32, so the norm is infinite; sum them in float64, or scale them first"
        )
    make = functools.partial(_make, np.random.default_rng(1), [(13,), (5, 7), (50,)])
    probes = [case, *(_Case(make(scale), limit) for scale, limit in ((3, 0.7), (0.01, 0.7), (1, 8)))]
    results = []
    for probe in probes:
        results.append(after := [x.copy() for x in probe.arrays])
        try:
            clip(list(after), probe.max_norm)
        except Exception:
            return None
    guessed = [dict(_guesses(probe)) for probe in probes]
    for words in guessed[0]:
        pairs = (zip(after, each[words], strict=True) for after, each in zip(results, guessed, strict=True))
        if not any(out_of_bounds(*pair).any() for pair in itertools.chain.from_iterable(pairs)):
            return words
    return None


def _program(failure: _ClipFailure) -> list[str]:
    case, which = failure.case, failure.which
    lines = [
        "arrays = [",
        *(f"    {placed_source(array_source(x), case.layout, _MARGIN)}," for x in case.arrays),
        "]",
    ]
    call = f"clip(arrays, {number(np.float64(case.max_norm))})"
    if failure.broken == _RETURNS:
        return [*lines, call]
    if failure.broken == _GUARDS:
        return [*lines, call, f"testing.assert_guards_intact(arrays[{which}])"]
    least, greatest = _factors(_norm(case.arrays), case.max_norm, sum(x.size for x in case.arrays))
    margin = (greatest - least) / (greatest + least) + gamma(2, F32)
    return [
        *lines,
        f"expected = arrays[{which}].astype(np.float64) * {(least + greatest) / 2!r}",
        call,
        f"testing.assert_within(arrays[{which}], testing.Bounded(expected, abs(expected) * {margin:.3g}))",
    ]


def check_clip(clip: Clip) -> None:
    """Raises AssertionError unless `clip(arrays, max_norm)` clips a list of arrays by their global norm.

    The arrays are float32 and finite, may be strided, and must be scaled in place. The clip may sum in
    float32, and may add up to 1e-6 to the norm, but its norm must not overflow. A failure is shrunk, and the
    message has the broken property, the element, the likely mistake and a program that reproduces it.
    """
    __tracebackhide__ = True  # makes pytest point at the caller
    if not callable(clip):
        raise TypeError(f"clip must be a function, not {type(clip).__name__}")
    if failure := next(filter(None, (_run(clip, case) for case in _cases())), None):
        failure = _shrink(clip, failure)
        mistake, names = _likely_mistake(clip, failure), "your function as `clip`"
        text = report(failure.broken, failure.finding, mistake, names, _program(failure))
        raise AssertionError(text) from failure.raised
