"""Hypothesis strategies. Hypothesis picks the structure and a seed; NumPy fills in the elements."""

import math

import numpy as np
from hypothesis import strategies as st

from . import floats
from .floats import FLOATS, NARROW
from .layouts import NAMED, Layout
from .problems import Problem, make_row

generators = st.integers(0, 2**32).map(np.random.default_rng)
dtypes = st.sampled_from(FLOATS)

shapes = st.one_of(
    st.tuples(st.integers(1, 300)),
    st.lists(st.integers(1, 9), min_size=2, max_size=4).map(tuple),
    st.sampled_from([(), (0,), (3, 0, 2), (1, 1), (2, 1025), (67, 33)]),
)

layouts = st.sampled_from(list(NAMED.values())) | st.builds(
    Layout,
    rotation=st.integers(0, 3),
    steps=st.lists(st.sampled_from([1, 1, -1, 2, -3]), min_size=1, max_size=3).map(tuple),
    misalignment=st.integers(0, 63),
)
layout_lists = st.lists(layouts, min_size=1, max_size=5)

# Mostly ordinary, since one NaN or overflow can skip a step and so hide the rest of an example.
flavours = st.sampled_from(("ordinary",) * 3 + floats.FLAVOURS)
finite_flavours = st.sampled_from(("ordinary",) * 2 + floats.FINITE_FLAVOURS)

rates = st.sampled_from([1e-3, 3e-5, 1.0, 0.0]) | st.floats(1e-9, 10)
weight_decays = st.sampled_from([0.01, 0.0]) | st.floats(1e-6, 2)
betas = st.tuples(
    st.sampled_from([0.9, 0.0, 0.99]) | st.floats(0.01, 0.999),
    st.sampled_from([0.999, 0.95, 0.0, 0.999999]) | st.floats(0.01, 0.99999),
)
epsilons = st.sampled_from([1e-8, 1e-6, 1e-15, 1e-3, 0.0])
steps = st.integers(1, 12) | st.sampled_from([1000, 10**6, 2**31 + 1, 2**40])
multipliers = st.sampled_from([1.0, 1.0, 2.0**-16, 1 / 3, 1e3, -0.7, 0.0])
thresholds = st.sampled_from([1.0, 0.1, 1e-7, 1e4]) | st.floats(1e-3, 100)
norm_thresholds = thresholds | st.just(math.inf)


@st.composite
def broadcast(draw, x):
    """A read-only view that repeats the first element of `x` along some of its axes."""
    kept = tuple(slice(None) if draw(st.booleans()) else slice(1) for _ in x.shape)
    return np.broadcast_to(x[(*kept, ...)], x.shape)


@st.composite
def tensors(draw, dtypes=dtypes, shapes=shapes, flavours=flavours, within=None):
    return floats.values(draw(generators), draw(shapes), draw(dtypes), draw(flavours), within=within)


def tensor_lists(**options):
    return st.lists(tensors(**options), max_size=4)


@st.composite
def _clipping(draw):
    options = {}
    if kind := draw(st.sampled_from([None, "clip_global_norm", "clip_tensor_norm"])):
        options[kind] = draw(norm_thresholds)
    extra = draw(st.sampled_from([None, None, "clip_value", "known_norm"]))
    if extra == "clip_value":
        options[extra] = draw(thresholds)
    elif extra == "known_norm" and kind != "clip_tensor_norm":
        options[extra] = draw(st.sampled_from([3.0, 0.0, 1e30, math.inf, math.nan]) | st.floats(1e-3, 1e3))
    return options


@st.composite
def problems(draw, *, for_optimizer=False):
    """Dense problems for `adamw_update`, or else for `AdamW`, which takes float16 but has fewer outputs."""
    param_dtypes = st.sampled_from([d for d in FLOATS if for_optimizer or d != floats.F16])
    rng, amsgrad, rows = draw(generators), draw(st.booleans()), []
    for _ in range(draw(st.integers(1, 3))):
        row = make_row(
            rng,
            draw(shapes),
            draw(param_dtypes),
            draw(st.none() | dtypes),
            flavours={name: draw(flavours) for name in ("param", "grad", "state")},
            amsgrad=amsgrad,
            cast_to=None if for_optimizer else draw(st.sampled_from([None, None, *NARROW])),
            step=draw(steps),
            lr=draw(rates),
            weight_decay=draw(weight_decays),
        )
        if draw(st.sampled_from([False] * 7 + [True])):
            row.grad = None
        rows.append(row)
    return Problem(
        rows,
        betas=draw(betas),
        eps=draw(epsilons),
        eps_style=draw(st.sampled_from(["torch", "keras"])),
        skip_nonfinite=draw(st.booleans()),
        grad_multiplier=draw(multipliers),
        zero_grads=not for_optimizer and draw(st.sampled_from([False, False, True])),
        **draw(_clipping()),
    )
