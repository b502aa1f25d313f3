"""Private module: `check_cast`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ..kernels.reference import DType, arithmetic_dtype, round_to
from ..kernels.tables import Array
from ._bounds import Bounded
from ._compare import different_bits
from ._floats import (
    BF16,
    F16,
    F32,
    FLOATS,
    bits,
    edges,
    every_pattern,
    float_dtype,
    limits,
    spacing,
    values,
    wide,
)
from ._layouts import DENSE, Layout
from ._report import array_source, describe
from ._shrink import shrink, smaller_alike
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
)

Cast = Callable[[Array], object]

_DTYPES = (*FLOATS, np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2))
_SAMPLE = 2**16


class _CastSubject(Subject):
    """The input and the result are both called `x`."""

    function_name = "cast"
    promise = "each value must be rounded once, to the nearest and with ties to even"

    def __init__(self, source: DType, target: DType) -> None:
        self.dtype, self._target = arithmetic_dtype(source), target

    def call(self, function: Function, arrays: Arrays, scalars: Mapping[str, Any]) -> Arrays:
        return {"x": np.asarray(function(arrays["x"]))}

    def expected(self, case: Case) -> dict[str, Bounded]:
        return {"x": Bounded(round_to(wide(case.arrays["x"]), self._target), np.zeros(case.shape))}

    def judge(self, case: Case, passed: Arrays, after: Arrays) -> Failure | None:
        """It compares bits, since a bound would not tell the zeros apart."""
        if (written := np.asarray(bits(passed["x"]) != bits(case.arrays["x"]))).any():
            return Failure(case, Property.INPUT, passed, "x", {"x": written})
        result, expected = after["x"], self.expected(case)
        if (result.dtype, result.shape) != (self._target, case.shape):
            return Failure(case, Property.KIND, after, "x", expected=expected)
        if (wrong := different_bits(result, expected["x"].value)).any():
            return Failure(case, Property.VALUES, after, "x", {"x": wrong}, expected)
        return None

    def source(self, case: Case, name: str) -> Source:
        expected = array_source(self.expected(case)["x"].value)
        return Source([], "result = cast(x)", expected, "testing.assert_same_bits(result, expected)")


def _patterns(rng: np.random.Generator, dtype: DType) -> Array:
    """Every bit pattern of a narrow dtype, or a sample of a wide one's."""
    if (count := 256**dtype.itemsize) <= _SAMPLE:
        return every_pattern(dtype)
    return rng.integers(count, size=_SAMPLE, dtype=np.dtype(f"u{dtype.itemsize}")).view(dtype)


def _with_neighbours(x: Array) -> Array:
    return np.concatenate([bits(x), bits(x) + 1, bits(x) - 1]).view(x.dtype)


def _hard_values(source: DType, target: DType) -> Array:
    """The ties between the target's numbers, and both dtypes' edges, each with its neighbours in the source.

    The neighbours of infinity and of zero include the NaNs whose payload a careless rounding loses.
    """
    rng = np.random.default_rng(0)
    numbers = np.concatenate([wide(_patterns(rng, target)), edges(target), edges(source), [np.inf]])
    ties = numbers + np.copysign(spacing(numbers, target) / 2, numbers)
    near = round_to(np.concatenate([numbers, -numbers[-20:], ties, -ties[-20:]]), source)
    return np.concatenate([_with_neighbours(near), _patterns(rng, source)])


def _inputs(source: DType, target: DType) -> Iterator[tuple[Array, Layout]]:
    rng = np.random.default_rng(1)
    lengths = (*range(34), *(block + rest for block in (64, 256, 1024) for rest in (-1, 0, 1)))
    for shape in (*((n,) for n in lengths), (), (5, 7), (3, 0, 2), (2, 3, 4)):
        yield values(rng, shape, source), DENSE
    yield _hard_values(source, target), DENSE
    for layout in (Layout(misalignment=source.itemsize), Layout(rotation=1), Layout(steps=(2,))):
        yield values(rng, (5, 37), source), layout


def _smaller(failure: Failure) -> Iterator[Case]:
    x = failure.case.arrays["x"]
    if failure.wrong and x.size > 1:
        # Of the elements that fail, the one nearest to 1 is the easiest to read.
        wrong = x[failure.wrong["x"]]
        yield failure.case.with_arrays(x=wrong[np.argsort(abs(np.log2(abs(wide(wrong)))))[:1]])
    yield from smaller_alike(failure)


def _guesses(x: Array, target: DType) -> Iterator[tuple[str, Array]]:
    """Each usual mistake, and what a cast that makes it gives, in float64."""
    exact, info = wide(x), limits(target)
    right, gap, largest = wide(round_to(exact, target)), spacing(exact, target), float(info.max)
    roundings: dict[str, Callable[[Array], Array]] = {
        "the low bits are cut off, and not rounded": np.trunc,
        "ties are rounded away from zero": lambda n: np.trunc(n + np.copysign(0.5, n)),
        "ties are rounded towards zero": lambda n: np.ceil(abs(n) - 0.5),
        "values are rounded up": np.ceil,
        "values are rounded down": np.floor,
    }
    for words, rounding in roundings.items():
        rounded = np.copysign(rounding(exact / gap) * gap, exact)
        # What such a cast does past the largest number, or with NaN, is another question.
        yield words, np.where(abs(exact) <= largest, rounded, np.nan)
    for dtype in (F32, BF16, F16):
        yield (
            f"values are rounded twice, first to {dtype}",
            wide(round_to(wide(round_to(exact, dtype)), target)),
        )
    for tiny in (right, exact):
        yield (
            "subnormal results are flushed to zero",
            np.where(abs(tiny) < info.smallest_normal, 0 * right, right),
        )
    subnormal = abs(exact) < float(limits(x.dtype).smallest_normal)
    yield "subnormal inputs are read as zero", np.where(subnormal, 0 * right, right)
    saturated = np.where(abs(exact) > largest, np.copysign(largest, exact), right)
    for guess in (saturated, np.where(np.isinf(exact), right, saturated)):
        yield "a value that is too large saturates, and does not overflow", guess
    yield "the sign of zero is lost", right + 0.0


def _likely_mistake(cast: Cast, failure: Failure, target: DType) -> str | None:
    x = failure.case.arrays["x"]
    if failure.case.layouts["x"] != DENSE:
        return "the input is taken to be contiguous and aligned, and such input passes"
    if failure.broken is not Property.VALUES:
        return None
    if (done := int(np.argmax(failure.wrong["x"]))) and failure.wrong["x"].flat[done:].all():
        return f"the tail is skipped: of {x.size} elements, only the first {done} are converted"
    probe = np.concatenate([x.ravel(), _hard_values(x.dtype, target)])
    try:
        got = wide(np.reshape(np.asarray(cast(probe.copy())), probe.shape))
    except Exception:
        return None
    wrong, is_nan = different_bits(got, wide(round_to(wide(probe), target))), np.isnan(wide(probe))
    if not wrong[: x.size].any():
        return f"this length is at fault, as when a tail is skipped: a longer array gets these {x.size} right"
    if not (wrong & ~is_nan).any():
        return "NaN becomes a number or infinity, as when its payload is rounded like a fraction"
    for words, guess in _guesses(probe, target):
        judged = ~np.isnan(guess)
        if judged[: x.size].all() and not different_bits(got, guess)[judged].any():
            return words
    return None


def check_cast(cast: Cast, source: DTypeLike, target: DTypeLike) -> None:
    """Raises AssertionError unless `cast(array)` rounds arrays of `source` to `target` as IEEE 754 says.

    Each dtype is float64, float32, float16, bfloat16, float8_e4m3fn or float8_e5m2. The result must have the
    right bits, except that any NaN will do. A failure is shrunk, and the message has the broken property, the
    element, the likely mistake and a program that reproduces it.
    """
    __tracebackhide__ = True  # makes pytest point at the caller
    require_function("cast", cast)
    source, target = float_dtype("source", source, _DTYPES), float_dtype("target", target, _DTYPES)
    subject = _CastSubject(source, target)
    cases = (Case({"x": x}, {"x": layout}, {}, subject) for x, layout in _inputs(source, target))
    with np.errstate(all="ignore"):
        if failure := first_failure(cast, cases):
            failure = shrink(cast, failure, _smaller)
            mistake = _likely_mistake(cast, failure, target)
            raise AssertionError(describe(failure, mistake)) from failure.raised
