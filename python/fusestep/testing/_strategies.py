"""Private module: Hypothesis strategies. Hypothesis picks a structure and a seed; NumPy fills in elements."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.typing import DTypeLike

from .._engine.options import beta, integer, non_negative, real
from ..kernels.reference import DType, round_to
from ..kernels.tables import Array
from . import _choices
from ._floats import F64, FLOATS, edges, float_dtype, limits, spacing, values, wide
from ._layouts import NAMED, Layout

generators = st.integers(0, 2**32).map(np.random.default_rng)
dtypes: st.SearchStrategy[DType] = st.sampled_from(FLOATS)
flavours = st.sampled_from(_choices.LIKELY_FLAVOURS)

rates = st.sampled_from(_choices.RATES) | st.floats(1e-9, 10)
weight_decays = st.sampled_from(_choices.WEIGHT_DECAYS) | st.floats(1e-6, 2)
_first_betas = st.sampled_from(_choices.FIRST_BETAS) | st.floats(0.01, 0.999)
_second_betas = st.sampled_from(_choices.SECOND_BETAS) | st.floats(0.01, 0.99999)
betas = st.tuples(_first_betas, _second_betas)


def shapes(
    *, min_dims: int = 0, max_dims: int | None = None, min_side: int = 0, max_side: int | None = None
) -> st.SearchStrategy[tuple[int, ...]]:
    """Vectors of up to 300 elements, and shapes of up to four axes, empty and 0-d ones among them.

    With limits on the number of axes or on their lengths, any shape within those may be drawn.
    """
    if (min_dims, max_dims, min_side, max_side) == (0, None, 0, None):
        return st.one_of(
            st.tuples(st.integers(1, 300)),
            st.lists(st.integers(1, 9), min_size=2, max_size=4).map(tuple),
            st.sampled_from(_choices.ODD_SHAPES),
        )
    min_dims, min_side = integer("min_dims", min_dims, 0, 64), integer("min_side", min_side, 0, 2**62)
    most = integer("max_dims", max(min_dims, 4) if max_dims is None else max_dims, min_dims, 64)
    longest = integer("max_side", min_side + 9 if max_side is None else max_side, min_side, 2**62)
    return st.lists(st.integers(min_side, longest), min_size=min_dims, max_size=most).map(tuple)


def _ends(dtype: DType, min_value: float | None, max_value: float | None) -> tuple[float, float]:
    """The least and the greatest finite number of `dtype` within a range."""
    info = limits(dtype)
    low = -float(info.max) if min_value is None else max(real("min_value", min_value), -float(info.max))
    high = float(info.max) if max_value is None else min(real("max_value", max_value), float(info.max))

    def ceiling(x: float) -> float:
        gap = float(spacing(x, dtype))
        return math.ceil(x / gap) * gap

    if not (low <= high and ceiling(low) <= high):
        raise ValueError(f"no finite {dtype} lies from min_value={min_value} to max_value={max_value}")
    return ceiling(low), -ceiling(-high) + 0.0


@np.errstate(all="ignore")
def _into_range(x: Array, rng: np.random.Generator, low: float, high: float) -> Array:
    """A value outside the range changes its sign if that is enough. Otherwise it is drawn again, evenly."""
    exact, share = wide(x), np.clip(rng.uniform(-0.1, 1.1, x.shape), 0, 1)  # sometimes at an end
    choices = [exact + 0.0 if low == 0 else exact, -exact]
    inside = [(each >= low) & (each <= high) for each in choices]
    return round_to(np.select(inside, choices, np.clip(low * (1 - share) + high * share, low, high)), x.dtype)


def layouts() -> st.SearchStrategy[Layout]:
    """Layouts for `place`: dense, transposed, strided, reversed, misaligned by any bytes, and mixtures."""
    return st.sampled_from(list(NAMED.values())) | st.builds(
        Layout,
        rotation=st.integers(0, 3),
        steps=st.lists(st.sampled_from([1, 1, -1, 2, -3]), min_size=1, max_size=3).map(tuple),
        misalignment=st.integers(0, 63),
    )


def awkward_floats(
    dtype: DTypeLike = np.float32,
    *,
    finite: bool = False,
    min_value: float | None = None,
    max_value: float | None = None,
) -> st.SearchStrategy[float]:
    """Python floats that `dtype` holds exactly: any of its bit patterns, and often the edges of its range.

    The edges are ±0, subnormals, the smallest normal and the largest number, those whose squares underflow
    or overflow, and 1 with its neighbour. Unless `finite`, infinities and NaN are drawn too. With a
    `min_value` or a `max_value`, all are finite and within that range, and its ends are edges too.
    """
    kind = float_dtype("dtype", dtype)
    magnitudes = [*wide(round_to(wide(edges(kind)), kind)).tolist(), math.inf, math.nan]
    patterns = st.integers(0, 256**kind.itemsize - 1).map(
        lambda pattern: float(wide(np.array(pattern, f"u{kind.itemsize}").view(kind)))
    )
    floats = st.sampled_from([sign * x for x in magnitudes for sign in (1, -1)]) | patterns
    if min_value is not None or max_value is not None:
        ends = _ends(kind, min_value, max_value)
        moved = st.builds(
            lambda x, rng: float(_into_range(np.array(x, kind), rng, *ends)), floats, generators
        )
        return st.sampled_from(ends) | moved
    return floats.filter(math.isfinite) if finite else floats


def tensors(
    dtype: DTypeLike | st.SearchStrategy[DTypeLike] | None = None,
    shape: int | tuple[int, ...] | st.SearchStrategy[tuple[int, ...]] | None = None,
    *,
    finite: bool = False,
    within: DTypeLike | None = None,
    min_value: float | None = None,
    max_value: float | None = None,
) -> st.SearchStrategy[Array]:
    """Dense NumPy arrays of ordinary values, tiny ones, ones of any exponent, or with awkward ones mixed in.

    `dtype` and `shape` are each a value or a strategy; by default, any of float32, bfloat16, float16 and
    float64, and `shapes()`. Unless `finite`, some arrays hold infinities and NaN. Finite values also fit the
    range of the dtype `within`, for a kernel that narrows its input. With a `min_value` or a `max_value`,
    all values are finite and within that range.
    """
    kinds: st.SearchStrategy[DType]
    if isinstance(dtype, st.SearchStrategy):
        kinds = dtype.map(lambda each: float_dtype("dtype", each))
    else:
        kinds = dtypes if dtype is None else st.just(float_dtype("dtype", dtype))
    narrow = None if within is None else float_dtype("within", within)

    def make(rng: np.random.Generator, shape: Any, kind: DType, flavour: str) -> Array:
        x = values(rng, shape, kind, flavour, within=narrow)
        if min_value is None and max_value is None:
            return x
        reach = math.inf if narrow is None else float(limits(narrow).max)
        low = -reach if min_value is None else max(min_value, -reach)
        return _into_range(x, rng, *_ends(kind, low, reach if max_value is None else min(max_value, reach)))

    _ends(F64, min_value, max_value)
    return st.builds(
        make,
        generators,
        shapes() if shape is None else shape if isinstance(shape, st.SearchStrategy) else st.just(shape),
        kinds,
        st.sampled_from(_choices.LIKELY_FINITE_FLAVOURS) if finite else flavours,
    )


Range = tuple[float, float]


def _ranged(name: str, ends: Range | None, check: Callable[[str, Any], Any], otherwise: Any) -> Any:
    if ends is None:
        return otherwise
    if not isinstance(ends, tuple | list) or len(ends) != 2:
        raise TypeError(f"{name} must be a range, as (least, greatest), not {ends!r}")
    low, high = (check(name, end) for end in ends)
    if low > high:
        raise ValueError(f"{name} must be a range with its least value first, not {ends!r}")
    return st.sampled_from([low, high]) | (st.integers if isinstance(low, int) else st.floats)(low, high)


def hyperparameters(
    *,
    step: tuple[int, int] | None = None,
    lr: Range | None = None,
    beta1: Range | None = None,
    beta2: Range | None = None,
    eps: Range | None = None,
    weight_decay: Range | None = None,
) -> st.SearchStrategy[dict[str, Any]]:
    """The keywords of an AdamW step: `step`, `lr`, `betas`, `eps` and `weight_decay`.

    They include the usual values and the valid extremes, such as a rate, beta or decay of 0. An argument
    confines its scalar to a range, which is given as its two ends.
    """
    steps = st.sampled_from(_choices.STEPS)
    return st.fixed_dictionaries(
        {
            "step": _ranged("step", step, lambda name, x: integer(name, x, 1, 2**63 - 1), steps),
            "lr": _ranged("lr", lr, non_negative, rates),
            "betas": st.tuples(
                _ranged("beta1", beta1, beta, _first_betas), _ranged("beta2", beta2, beta, _second_betas)
            ),
            "eps": _ranged("eps", eps, non_negative, st.sampled_from(_choices.EPSILONS)),
            "weight_decay": _ranged("weight_decay", weight_decay, non_negative, weight_decays),
        }
    )
