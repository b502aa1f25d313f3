"""The Pallas kernels reach every element of an awkward leaf exactly once, and nothing beyond it."""

import jax
import numpy as np
import pytest
from portable_steps import PATHS, as_step, call, check

from fusestep.kernels.xla.portable import tiling
from fusestep.kernels.xla.protocol import MEDIUM, NONFINITE, Measuring
from fusestep.testing._floats import BF16, F16, F32
from support.problems import Problem, make_row

pytestmark = pytest.mark.usefixtures("quick_compiler")

# Each has a ragged last block: a vector, by rows, by columns too, stored transposed, and by a leading axis.
SHAPES = [(20001,), (150, 1000), (17, 8300), (9000, 20), (5, 96, 3, 128)]


def test_the_shapes_are_as_awkward_as_they_are_meant_to_be():
    plans = [tiling.plan([np.empty(shape, F32)]) for shape in SHAPES]
    ragged = [[axis for axis, size in enumerate(x.shape) if size % x.block[axis]] for x in plans]
    assert ragged == [[0], [0], [0, 1], [0, 1], [0]]
    assert [x.order for x in plans[3:]] == [(1, 0), (0, 2, 1, 3)]


def test_a_norm_counts_each_element_once():
    """Sums of ones are exact, and the interpreter pads with NaN."""
    measures = call(PATHS["pallas"].norm, Measuring(tuple(np.ones(shape, F32) for shape in SHAPES)))
    assert measures[:, MEDIUM].tolist() == [np.prod(shape) for shape in SHAPES]
    assert not measures[:, NONFINITE].any()


def test_an_update_reaches_each_element():
    rng = np.random.default_rng(0)
    check(
        PATHS["pallas"], Problem([make_row(rng, shape, (F32, BF16)[i % 2]) for i, shape in enumerate(SHAPES)])
    )


def test_the_last_element_can_skip_the_step():
    tensors = tuple(np.ones(shape, F32) for shape in SHAPES)
    for tensor, bad in zip(tensors, [np.inf, np.nan, -np.inf, np.nan, np.inf], strict=True):
        tensor.flat[-1] = bad
    assert call(PATHS["pallas"].norm, Measuring(tensors))[:, NONFINITE].all()


def test_leaves_that_a_kernel_cannot_take_go_to_jnp():
    rng = np.random.default_rng(0)
    rows = [
        make_row(rng, (), F32),
        make_row(rng, (0, 3), F32),
        make_row(rng, (9,), F16),
        make_row(rng, (2, 1), BF16),
    ]
    check(PATHS["pallas"], Problem(rows, clip_global_norm=1.0))


@pytest.mark.parametrize(
    ("shape", "dtype", "kernels"), [((8,), F32, 1), ((2, 1), F32, 1), ((2, 1), BF16, 0), ((9,), F16, 0)]
)
def test_the_pallas_path_uses_its_kernel_where_it_can(shape, dtype, kernels):
    step = as_step(Problem([make_row(np.random.default_rng(0), shape, dtype)]))
    assert str(jax.make_jaxpr(lambda: PATHS["pallas"].update(step))()).count("pallas_call") == kernels
