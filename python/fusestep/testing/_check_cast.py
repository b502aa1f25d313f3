"""Private module: `check_cast`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ..kernels.reference import DType, round_to
from ..kernels.tables import Array
from ._compare import different_bits, first_index
from ._floats import BF16, F16, F32, FLOATS, bits, edges, float_dtype, limits, values, wide
from ._layouts import DENSE, Layout, first_overrun, place
from ._shrink import shorter
from ._words import array_source, dtype_source, number, placed_source, report

Cast = Callable[[Array], object]

_DTYPES = (*FLOATS, np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2))
_SAMPLE = 2**16
_RETURNS, _KIND = (
    "valid input must not raise",
    "the result must have the target's dtype and the input's shape",
)
_INPUT = "the input, and the memory around it, must not be written"
_VALUES = "each value must be rounded once, to the nearest and with ties to even"


class _CastFailure(NamedTuple):
    x: Array
    layout: Layout
    broken: str
    finding: str
    wrong: Array | None = None
    raised: Exception | None = None


def _patterns(rng: np.random.Generator, dtype: DType) -> Array:
    """Every bit pattern of a narrow dtype, or a sample of a wide one's."""
    unsigned, count = np.dtype(f"u{dtype.itemsize}"), 256**dtype.itemsize
    words = np.arange(count) if count <= _SAMPLE else rng.integers(count, size=_SAMPLE, dtype=unsigned)
    return words.astype(unsigned).view(dtype)


def _with_neighbours(x: Array) -> Array:
    return np.concatenate([bits(x), bits(x) + 1, bits(x) - 1]).view(x.dtype)


def _spacing(x: Array, dtype: DType) -> Array:
    info = limits(dtype)
    return np.asarray(np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant))


def _hard_values(source: DType, target: DType) -> Array:
    """The ties between the target's numbers, and both dtypes' edges, each with its neighbours in the source.

    The neighbours of infinity and of zero include the NaNs whose payload a careless rounding loses.
    """
    rng = np.random.default_rng(0)
    numbers = np.concatenate([wide(_patterns(rng, target)), edges(target), edges(source), [np.inf]])
    ties = numbers + np.copysign(_spacing(numbers, target) / 2, numbers)
    near = round_to(np.concatenate([numbers, -numbers[-20:], ties, -ties[-20:]]), source)
    return np.concatenate([_with_neighbours(near), _patterns(rng, source)])


def _cases(source: DType, target: DType) -> Iterator[tuple[Array, Layout]]:
    rng = np.random.default_rng(1)
    lengths = (*range(34), *(block + rest for block in (64, 256, 1024) for rest in (-1, 0, 1)))
    for shape in (*((n,) for n in lengths), (), (5, 7), (3, 0, 2), (2, 3, 4)):
        yield values(rng, shape, source), DENSE
    yield _hard_values(source, target), DENSE
    for layout in (Layout(misalignment=source.itemsize), Layout(rotation=1), Layout(steps=(2,))):
        yield values(rng, (5, 37), source), layout


def _run(cast: Cast, x: Array, layout: Layout, target: DType) -> _CastFailure | None:
    placed = place(x, layout)
    try:
        result = np.asarray(cast(placed))
    except Exception as error:
        return _CastFailure(x, layout, _RETURNS, f"cast raised {type(error).__name__}: {error}", raised=error)
    if first_overrun(placed) is not None or (bits(placed) != bits(x)).any():
        return _CastFailure(x, layout, _INPUT, "They differ after the call.")
    if (result.dtype, result.shape) != (target, x.shape):
        finding = f"The result is {result.dtype}{result.shape}, not {target}{x.shape}."
        return _CastFailure(x, layout, _KIND, finding)
    expected = round_to(wide(x), target)
    if not (wrong := different_bits(result, expected)).any():
        return None
    index = first_index(wrong)
    was, got, right = (number(wide(each[index])[()]).replace("np.", "") for each in (x, result, expected))
    finding = f"x[{', '.join(map(str, index)) or '()'}] is {was} and became {got}; expected {right}."
    return _CastFailure(x, layout, _VALUES, f"{finding} Wrong: {wrong.sum()} of {x.size} elements.", wrong)


def _simpler(failure: _CastFailure) -> Iterator[tuple[Array, Layout]]:
    x, layout = failure.x, failure.layout
    if layout != DENSE:
        yield x, DENSE
    if failure.wrong is not None and x.size > 1:
        # Of the elements that fail, the one nearest to 1 is the easiest to read.
        wrong = x[failure.wrong]
        yield wrong[np.argsort(abs(np.log2(abs(wide(wrong)))))[:1]], layout
    for axis, length in enumerate(x.shape):
        yield from ((x[(*[slice(None)] * axis, slice(kept))], layout) for kept in shorter(length))


def _shrink(cast: Cast, failure: _CastFailure, target: DType) -> _CastFailure:
    def first(cases: Iterator[tuple[Array, Layout]]) -> _CastFailure | None:
        failures = filter(None, (_run(cast, *case, target) for case in cases))
        return next((each for each in failures if each.broken == failure.broken), None)

    while simpler := first(_simpler(failure)):
        failure = simpler
    return first(iter([(np.ones_like(failure.x), failure.layout)])) or failure


def _guesses(x: Array, target: DType) -> Iterator[tuple[str, Array]]:
    """Each usual mistake, and what a cast that makes it gives, in float64."""
    exact, info = wide(x), limits(target)
    right, spacing, largest = wide(round_to(exact, target)), _spacing(exact, target), float(info.max)
    roundings: dict[str, Callable[[Array], Array]] = {
        "the low bits are cut off, and not rounded": np.trunc,
        "ties are rounded away from zero": lambda n: np.trunc(n + np.copysign(0.5, n)),
        "ties are rounded towards zero": lambda n: np.ceil(abs(n) - 0.5),
        "values are rounded up": np.ceil,
        "values are rounded down": np.floor,
    }
    for words, rounding in roundings.items():
        rounded = np.copysign(rounding(exact / spacing) * spacing, exact)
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


def _likely_mistake(cast: Cast, failure: _CastFailure, target: DType) -> str | None:
    if failure.layout != DENSE:
        return "the input is taken to be contiguous and aligned, and such input passes"
    if failure.wrong is None:
        return None
    if (done := int(np.argmax(failure.wrong))) and failure.wrong.flat[done:].all():
        return f"the tail is skipped: of {failure.x.size} elements, only the first {done} are converted"
    probe = np.concatenate([failure.x.ravel(), _hard_values(failure.x.dtype, target)])
    try:
        got = wide(np.reshape(np.asarray(cast(probe.copy())), probe.shape))
    except Exception:
        return None
    wrong, is_nan = different_bits(got, wide(round_to(wide(probe), target))), np.isnan(wide(probe))
    if not wrong[: failure.x.size].any():
        return (
            "this length is at fault, as when a tail is skipped: a longer array gets these "
            f"{failure.x.size} right"
        )
    if not (wrong & ~is_nan).any():
        return "NaN becomes a number or infinity, as when its payload is rounded like a fraction"
    for words, guess in _guesses(probe, target):
        judged = ~np.isnan(guess)
        if judged[: failure.x.size].all() and not different_bits(got, guess)[judged].any():
            return words
    return None


def _program(failure: _CastFailure, target: DType) -> list[str]:
    x = failure.x
    # Digits cannot give the payload of a NaN.
    by_bits = f"np.array({bits(x).tolist()}, np.{bits(x).dtype}).view({dtype_source(x.dtype)})"
    lines = [f"x = {placed_source(by_bits if np.isnan(wide(x)).any() else array_source(x), failure.layout)}"]
    if failure.broken == _INPUT:
        checks = ["testing.assert_same_bits(x, before)", "testing.assert_guards_intact(x)"]
        return [*lines, "before = x.copy()", "cast(x)", *checks]
    return [*lines, f"testing.assert_same_bits(cast(x), {array_source(round_to(wide(x), target))})"]


def check_cast(cast: Cast, source: DTypeLike, target: DTypeLike) -> None:
    """Raises AssertionError unless `cast(array)` rounds arrays of `source` to `target` as IEEE 754 says.

    Each dtype is float64, float32, float16, bfloat16, float8_e4m3fn or float8_e5m2. The result must have the
    right bits, except that any NaN will do. A failure is shrunk, and the message has the broken property, the
    element, the likely mistake and a program that reproduces it.
    """
    __tracebackhide__ = True  # makes pytest point at the caller
    if not callable(cast):
        raise TypeError(f"cast must be a function, not {type(cast).__name__}")
    source, target = float_dtype("source", source, _DTYPES), float_dtype("target", target, _DTYPES)
    with np.errstate(all="ignore"):
        failures = filter(None, (_run(cast, *case, target) for case in _cases(source, target)))
        if failure := next(failures, None):
            failure = _shrink(cast, failure, target)
            mistake, names = _likely_mistake(cast, failure, target), "your function as `cast`"
            text = report(failure.broken, failure.finding, mistake, names, _program(failure, target))
            raise AssertionError(text) from failure.raised
