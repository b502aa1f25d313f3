"""Private module: Hypothesis strategies. Hypothesis picks a structure and a seed; NumPy fills in elements."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.typing import DTypeLike

from ..kernels.reference import DType, round_to
from ..kernels.tables import Array
from . import _choices
from ._floats import FLOATS, edges, float_dtype, values, wide
from ._layouts import NAMED, Layout

generators = st.integers(0, 2**32).map(np.random.default_rng)
dtypes = st.sampled_from(FLOATS)
flavours = st.sampled_from(_choices.LIKELY_FLAVOURS)

rates = st.sampled_from(_choices.RATES) | st.floats(1e-9, 10)
weight_decays = st.sampled_from(_choices.WEIGHT_DECAYS) | st.floats(1e-6, 2)
betas = st.tuples(
    st.sampled_from(_choices.FIRST_BETAS) | st.floats(0.01, 0.999),
    st.sampled_from(_choices.SECOND_BETAS) | st.floats(0.01, 0.99999),
)


def shapes() -> st.SearchStrategy[tuple[int, ...]]:
    """Vectors of up to 300 elements, and shapes of up to four axes, empty and 0-d ones among them."""
    return st.one_of(
        st.tuples(st.integers(1, 300)),
        st.lists(st.integers(1, 9), min_size=2, max_size=4).map(tuple),
        st.sampled_from(_choices.ODD_SHAPES),
    )


def layouts() -> st.SearchStrategy[Layout]:
    """Layouts for `place`: dense, transposed, strided, reversed, misaligned by any bytes, and mixtures."""
    return st.sampled_from(list(NAMED.values())) | st.builds(
        Layout,
        rotation=st.integers(0, 3),
        steps=st.lists(st.sampled_from([1, 1, -1, 2, -3]), min_size=1, max_size=3).map(tuple),
        misalignment=st.integers(0, 63),
    )


def awkward_floats(dtype: DTypeLike = np.float32, *, finite: bool = False) -> st.SearchStrategy[float]:
    """Python floats that `dtype` holds exactly: any of its bit patterns, and often the edges of its range.

    The edges are ±0, subnormals, the smallest normal and the largest number, those whose squares underflow
    or overflow, and 1 with its neighbour. Unless `finite`, infinities and NaN are drawn too.
    """
    kind = float_dtype("dtype", dtype)
    magnitudes = [*wide(round_to(wide(edges(kind)), kind)).tolist(), math.inf, math.nan]
    patterns = st.integers(0, 256**kind.itemsize - 1).map(
        lambda pattern: float(wide(np.array(pattern, f"u{kind.itemsize}").view(kind)))
    )
    floats = st.sampled_from([sign * x for x in magnitudes for sign in (1, -1)]) | patterns
    return floats.filter(math.isfinite) if finite else floats


def tensors(
    dtype: DTypeLike | st.SearchStrategy[DTypeLike] | None = None,
    shape: int | tuple[int, ...] | st.SearchStrategy[tuple[int, ...]] | None = None,
    *,
    finite: bool = False,
    within: DTypeLike | None = None,
) -> st.SearchStrategy[Array]:
    """Dense NumPy arrays of ordinary values, tiny ones, ones of any exponent, or with awkward ones mixed in.

    `dtype` and `shape` are each a value or a strategy; by default, any of float32, bfloat16, float16 and
    float64, and `shapes()`. Unless `finite`, some arrays hold infinities and NaN. Finite values also fit the
    range of the dtype `within`, for a kernel that narrows its input.
    """
    if dtype is not None and not isinstance(dtype, st.SearchStrategy):
        dtype = st.just(float_dtype("dtype", dtype))
    kinds: st.SearchStrategy[DType] = (
        dtypes if dtype is None else dtype.map(lambda each: float_dtype("dtype", each))
    )
    return st.builds(
        values,
        generators,
        shapes() if shape is None else shape if isinstance(shape, st.SearchStrategy) else st.just(shape),
        kinds,
        st.sampled_from(_choices.LIKELY_FINITE_FLAVOURS) if finite else flavours,
        within=st.just(None if within is None else float_dtype("within", within)),
    )


def hyperparameters() -> st.SearchStrategy[dict[str, Any]]:
    """The keywords of an AdamW step: `step`, `lr`, `betas`, `eps` and `weight_decay`.

    They include the usual values and the valid extremes, such as a rate, beta or decay of 0.
    """
    return st.fixed_dictionaries(
        {
            "step": st.sampled_from(_choices.STEPS),
            "lr": rates,
            "betas": betas,
            "eps": st.sampled_from(_choices.EPSILONS),
            "weight_decay": weight_decays,
        }
    )
