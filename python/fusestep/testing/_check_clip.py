"""Private module: `check_clip`.

A norm of n squares that are summed in float32, in any order, is within n + 1 half roundings of the true one.
Its root, an added epsilon, the quotient, a reciprocal and the product take at most six roundings more.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..kernels.reference import round_to
from ..kernels.tables import Array
from ._bounds import Bounded, gamma
from ._compare import out_of_bounds
from ._floats import F32, NARROW, limits, values, wide
from ._layouts import DENSE, Layout
from ._report import describe, number
from ._shrink import cuts, shorter, shrink
from ._trial import (
    Arrays,
    Case,
    Failure,
    Function,
    Property,
    Source,
    Subject,
    first_failure,
    require_function,
    results_on,
    run,
)

Clip = Callable[[list[Array], float], object]

# PyTorch and others add this to the norm, so as not to divide by zero.
_EPSILON = 1e-6
_LAYOUTS = [Layout(misalignment=4), Layout(rotation=1), Layout(steps=(2,)), Layout(steps=(1, 2))]


def _norm(arrays: Iterable[Array], order: float = 2) -> float:
    return float(np.linalg.norm(np.concatenate([[0], *(wide(x).ravel() for x in arrays)]), order))


def _factors(arrays: list[Array], max_norm: float, norm: float | None = None) -> tuple[float, float]:
    """The least and the greatest factor that a correct clip may have, or one that finds another `norm`."""
    norm, elements = _norm(arrays) if norm is None else norm, sum(x.size for x in arrays)
    slack = 1 + gamma((elements + 1) / 2 + 6, F32)
    return min(max_norm / (norm + _EPSILON) / slack, 1), min(max_norm / norm * slack, 1) if norm else 1


def _scaled(x: Array, least: float, greatest: float) -> Bounded:
    error = abs(wide(x)) * (greatest - least) / 2 + float(limits(F32).smallest_normal)
    return Bounded(
        wide(x) * (least + greatest) / 2, error + gamma(1, F32) * abs(wide(x)) * greatest * (least < 1)
    )


def _clipped(arrays: list[Array], max_norm: float, norm: float | None = None) -> list[Bounded]:
    factors = _factors(arrays, max_norm, norm)
    return [_scaled(x, *factors) for x in arrays]


def _arguments(case: Case) -> tuple[list[Array], float]:
    return list(case.arrays.values()), case.scalars["max_norm"]


class _ClipSubject(Subject):
    function_name = "clip"
    dtype = F32
    promise = (
        "each array must be scaled in place by min(1, max_norm / the global norm), to within rounding error"
    )
    choices: Mapping[str, list[float]] = {"max_norm": [1.0, 0.5, 10.0, 1e-3]}

    def call(self, function: Function, arrays: Arrays, scalars: Mapping[str, Any]) -> Arrays:
        function(list(arrays.values()), scalars["max_norm"])
        return arrays

    def expected(self, case: Case) -> dict[str, Bounded]:
        return dict(zip(case.arrays, _clipped(*_arguments(case)), strict=True))

    def source(self, case: Case, name: str) -> Source:
        least, greatest = _factors(*_arguments(case))
        margin = (greatest - least) / (greatest + least) + gamma(2, F32)
        return Source(
            [f"arrays = [{', '.join(case.arrays)}]  # their norm is {_norm(case.arrays.values()):.8g}"],
            f"clip(arrays, {number(np.float64(case.scalars['max_norm']))})",
            f"{name}.astype(np.float64) * {(least + greatest) / 2!r}",
            f"testing.assert_within({name}, testing.Bounded(expected, abs(expected) * {margin:.3g}))",
        )


def _case(arrays: list[Array], max_norm: float, layouts: list[Layout] | None = None) -> Case:
    named = {f"x{n}": x for n, x in enumerate(arrays)}
    laid_out = dict(zip(named, layouts or [DENSE] * len(named), strict=True))
    return Case(named, laid_out, {"max_norm": max_norm}, _ClipSubject())


def _make(rng: np.random.Generator, shapes: list[Any], scale: float = 1) -> list[Array]:
    return [np.asarray(values(rng, shape, F32) * np.float32(scale)) for shape in shapes]


def _cases() -> Iterator[Case]:
    make = functools.partial(_make, np.random.default_rng(0))
    model = [(5, 7), (3,), (), (2, 3, 4), (0,), (33,)]
    for shapes in ([(3,)], [(2,), (3,)], model, [(0,)], [(2,)] * 300):
        arrays = make(shapes)
        for ratio in (0.1, 0.9, 0.999, 1.001, 1.1, 10):
            yield _case(arrays, ratio * _norm(arrays) or 1.0)
    for length in (*range(1, 34), *(block + rest for block in (64, 128, 256, 1024) for rest in (-1, 0, 1))):
        yield _case(make([(length,)]), 0.01)
    yield from (_case(make(model), 0.5, [layout] * len(model)) for layout in _LAYOUTS)
    yield from (_case(make(model, scale), 1.0) for scale in (0, 1e-30, 1e3, 1e10, 1e18, 1e20, 1e30))
    yield from (
        _case(make(model, scale), limit) for scale, limit in ((1e-3, 1e-3), (1e6, 1e6), (1, math.inf))
    )
    # The bound of a long sum is loose, so one element, at an end or in the middle, holds most of the norm.
    for length in (1025, 2**17 + 3):
        for at in (0, length // 2, -1):
            arrays = make([(length,), (3,)], 1e-3)
            arrays[0][at] = 100
            yield _case(arrays, 1.0)


def _smaller(failure: Failure) -> Iterator[Case]:
    case, (arrays, max_norm) = failure.case, _arguments(failure.case)
    for kept in shorter(len(arrays)):
        for part in (slice(kept), slice(-kept, None)):
            yield _case(arrays[part], max_norm, list(case.layouts.values())[part])
    for name in case.arrays:
        yield from cuts(case, [name])


def _guesses(arrays: list[Array], limit: float) -> Iterator[tuple[str, list[Bounded]]]:
    """Each usual mistake, and what a clip that makes it gives."""
    norm, elements, right = _norm(arrays), sum(x.size for x in arrays), _clipped(arrays, limit)
    untouched = [_scaled(x, 1, 1) for x in arrays]
    yield "the arrays are not scaled in place by the time that clip returns; its result is ignored", untouched
    yield "each array is clipped by its own norm", [_clipped([x], limit)[0] for x in arrays]
    yield "each element is clipped by value", [_scaled(np.clip(x, -limit, limit), 1, 1) for x in arrays]
    if norm:
        factors = [limit / norm * x for x in (_factors(arrays, norm)[0], 1 + gamma(elements + 6, F32))]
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
    yield from ((words, _clipped(arrays, limit, wrong_norm)) for words, wrong_norm in norms.items())
    yield "max_norm is ignored in favour of 1", _clipped(arrays, 1.0)
    yield "the last array is not scaled", [*right[:-1], untouched[-1]]
    yield "only the first array is scaled", [right[0], *untouched[1:]]


@np.errstate(all="ignore")
def _likely_mistake(clip: Clip, failure: Failure) -> str | None:
    case, norm = failure.case, _norm(failure.case.arrays.values())
    if set(case.layouts.values()) != {DENSE}:
        return "the arrays are taken to be contiguous and aligned, and such arrays pass"
    if failure.broken is not Property.VALUES:
        return "a loop runs past an end of its array" if failure.broken is Property.GUARDS else None
    ruined = all(not np.nan_to_num(x).any() for x in failure.after.values())
    if ruined and not norm:
        return "a norm of zero gives 0/0"
    smaller = case.with_arrays(**{name: x * np.float32(2**-50) for name, x in case.arrays.items()})
    if norm**2 > float(limits(F32).max) and not run(clip, smaller):
        return (
            "the squares overflow float32, so the norm is infinite; sum them in float64, or scale them first"
        )
    make = functools.partial(_make, np.random.default_rng(1), [(13,), (5, 7), (50,)])
    probes = [case, *(_case(make(scale), limit) for scale, limit in ((3, 0.7), (0.01, 0.7), (1, 8)))]
    if not (results := results_on(clip, probes)):
        return None
    got = [x for after in results for x in after.values()]
    guessed = [dict(_guesses(*_arguments(probe))) for probe in probes]
    for words in guessed[0]:
        predicted = [x for each in guessed for x in each[words]]
        if not any(out_of_bounds(*pair).any() for pair in zip(got, predicted, strict=True)):
            return words
    return None


def check_clip(clip: Clip) -> None:
    """Raises AssertionError unless `clip(arrays, max_norm)` clips a list of arrays by their global norm.

    The arrays are float32 and finite, may be strided, and must be scaled in place. The clip may sum in
    float32, and may add up to 1e-6 to the norm, but its norm must not overflow. A failure is shrunk, and the
    message has the broken property, the element, the likely mistake and a program that reproduces it.
    """
    __tracebackhide__ = True  # makes pytest point at the caller
    require_function("clip", clip)
    if failure := first_failure(clip, _cases()):
        failure = shrink(clip, failure, _smaller)
        raise AssertionError(describe(failure, _likely_mistake(clip, failure))) from failure.raised
