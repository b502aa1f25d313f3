"""Strategies for fusestep's own options and whole problems, on top of those in fusestep.testing."""

import math

import numpy as np
from hypothesis import strategies as st

from fusestep import testing
from fusestep.testing._choices import EPSILONS, STEPS
from fusestep.testing._floats import F16, FLOATS, NARROW
from fusestep.testing._strategies import betas, dtypes, flavours, generators, rates, weight_decays

from .problems import Problem, make_row

layout_lists = st.lists(testing.layouts(), min_size=1, max_size=5)
steps = st.sampled_from([*STEPS, 2**31 + 1, 2**40])
multipliers = st.sampled_from([1.0, 1.0, 2.0**-16, 1 / 3, 1e3, -0.7, 0.0])
thresholds = st.sampled_from([1.0, 0.1, 1e-7, 1e4]) | st.floats(1e-3, 100)
norm_thresholds = thresholds | st.just(math.inf)


@st.composite
def broadcast(draw, x):
    """A read-only view that repeats the first element of `x` along some of its axes."""
    kept = tuple(slice(None) if draw(st.booleans()) else slice(1) for _ in x.shape)
    return np.broadcast_to(x[(*kept, ...)], x.shape)


def tensor_lists(**options):
    return st.lists(testing.tensors(**options), max_size=4)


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
    param_dtypes = st.sampled_from([d for d in FLOATS if for_optimizer or d != F16])
    rng, amsgrad, rows = draw(generators), draw(st.booleans()), []
    for _ in range(draw(st.integers(1, 3))):
        row = make_row(
            rng,
            draw(testing.shapes()),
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
        eps=draw(st.sampled_from([*EPSILONS, 0.0])),
        eps_style=draw(st.sampled_from(["torch", "keras"])),
        skip_nonfinite=draw(st.booleans()),
        grad_multiplier=draw(multipliers),
        zero_grads=not for_optimizer and draw(st.sampled_from([False, False, True])),
        **draw(_clipping()),
    )
