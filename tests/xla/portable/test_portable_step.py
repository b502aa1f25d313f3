"""The jnp path and the Pallas kernels against the specification, within the bounds of docs/tpu.md."""

import jax
import numpy as np
import pytest
from portable_steps import ON_TPU, PATHS, as_step, call, check, run, verify

import fusestep.jax
from fusestep.kernels import reference
from fusestep.kernels.xla.protocol import Outcome, XlaClipping
from fusestep.testing import assert_same_bits
from fusestep.testing._bounds import gamma
from fusestep.testing._floats import BF16, F16, F32, F64, FLAVOURS, every_pattern, wide
from support.portable_bounds import norm_roundings
from support.problems import Problem, Row, assert_same_problem, make_row

SHAPE = (7, 150)
OPTIONS = {
    "plain": {},
    "global norm": {"clip_global_norm": 0.5},
    "value and tensor norm": {"clip_value": 0.7, "clip_tensor_norm": 3.0, "eps_style": "keras"},
    "value and skip": {"clip_value": 0.7, "skip_nonfinite": True, "betas": (0.5, 0.9999), "eps": 1e-3},
}
# The paths share their scalars, and compiling is slow, so tests of those take only this one.
JNP = PATHS["jnp"]


@pytest.fixture(params=PATHS)
def path(request):
    return PATHS[request.param]


def mixed_problem(seed=0, *, flavours=None, step=3, lr=1e-2, **options):
    """A leaf of each format. Problems with the same options share a compilation."""
    rng = np.random.default_rng(seed)
    kinds = [(F32, F32, True, 0.1), (BF16, BF16, False, 0.1), (F16, F16, False, 0.0)]
    rows = [
        make_row(
            rng, SHAPE, dtype, grad, flavours=flavours, amsgrad=amsgrad, step=step, lr=lr, weight_decay=decay
        )
        for dtype, grad, amsgrad, decay in kinds
    ]
    return Problem(rows, **options)


def from_rest(grad, *, step=1, **options):
    grad = np.asarray(grad, F32)
    return Problem([Row(np.ones_like(grad), grad, *np.zeros((2, *grad.shape), F32), step=step)], **options)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_every_element_follows_the_specification(path, options):
    for seed, flavour in enumerate(FLAVOURS):
        for varied in ("param", "grad", "state"):
            step, multiplier = (1, 2, 1023, 10**6, 77)[seed], (1, -0.37, 2**-16, 3, 1)[seed]
            flavours = {varied: flavour}
            check(
                path, mixed_problem(seed, flavours=flavours, step=step, grad_multiplier=multiplier, **options)
            )


def test_the_bounds_notice_a_step_that_is_slightly_wrong():
    problem = mixed_problem(clip_global_norm=0.5)
    wrong = run(JNP, mixed_problem(clip_global_norm=0.5, lr=1.001e-2))
    with pytest.raises(AssertionError, match=r"param\[0\]"):
        verify(problem, *wrong)


def test_every_scalar_may_be_traced():
    # These betas are exact in float32.
    options = {"betas": (0.875, 1 - 2**-12), "clip_value": 0.75, "clip_global_norm": 2.0}
    for step in (1, 1023, 10**6):
        check(JNP, mixed_problem(step=step, **options), traced=True)


@pytest.mark.skipif(ON_TPU, reason="a TPU has no float64")
def test_float64_parameters_keep_their_precision_beside_others():
    rng = np.random.default_rng(0)
    rows = [make_row(rng, SHAPE, F64, step=5), make_row(rng, SHAPE, F64, F32, step=5)]
    with jax.enable_x64(True):
        check(JNP, Problem(rows, clip_global_norm=1.0, grad_multiplier=0.1))
        _, outcome = check(JNP, Problem([rows[0], make_row(rng, SHAPE, BF16, step=5)], clip_tensor_norm=1.0))
    assert outcome.grad_norm.dtype == F64


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("options", ["global norm", "value and skip"])
def test_one_bad_element_skips_the_step(path, options, bad):
    for row in range(3):
        problem = mixed_problem(flavours={"param": "edges", "state": "edges"}, **OPTIONS[options])
        problem.rows[row].grad[-1, -1] = bad
        assert check(path, problem)[1].skipped


def test_a_gradient_that_overflows_once_multiplied_skips_the_step(path):
    problem = mixed_problem(grad_multiplier=1e10, **OPTIONS["value and skip"])
    assert not check(path, problem)[1].skipped
    problem.rows[0].grad[0, 0] = 1e30
    assert check(path, problem)[1].skipped


def test_at_a_rate_of_zero_only_the_moments_move(path):
    for flavour in ("edges", "non-finite"):
        problem = mixed_problem(flavours={"param": flavour, "grad": "non-finite"}, lr=0.0)
        after, _ = check(path, problem)
        assert not np.array_equal(after.rows[0].m, problem.rows[0].m, equal_nan=True)


def test_the_callers_skip_decides():
    problem = from_rest([6, 8], clip_global_norm=1.0, grad_multiplier=-0.5)
    after, outcome = check(JNP, problem)
    assert outcome.grad_norm == 5 and after.rows[0].m[0] < 0
    after, outcome = run(JNP, problem, skip=np.True_)
    assert outcome.skipped and outcome.steps == 0
    assert_same_problem(after, problem)


def test_measures_that_are_handed_in_replace_the_pass():
    step = as_step(from_rest([3, 4], clip_global_norm=1.0))
    other_shard = call(JNP.norm, step.measuring._replace(tensors=(np.array([12, 0], F32),)))
    outcome = call(JNP.update, step._replace(measures=call(JNP.norm, step.measuring) + other_shard))
    assert outcome.grad_norm == pytest.approx(13, rel=gamma(norm_roundings(2), F32))


def test_thresholds_of_zero_and_infinity():
    problem = from_rest([3, 4])
    after, outcome = run(JNP, problem, clipping=XlaClipping(global_norm=F32.type(0)))
    assert not outcome.skipped and not after.rows[0].m.any()
    after, _ = run(JNP, problem, clipping=XlaClipping(global_norm=F32.type(np.inf)))
    assert_same_bits(after.rows[0].m, F32.type(1 - 0.9) * problem.rows[0].grad)


def test_the_count_stops_at_its_largest_value():
    largest = np.iinfo(np.int32).max
    after, outcome = run(JNP, from_rest([1, 1], step=largest + 1))
    expected, _ = check(JNP, from_rest([1, 1], step=largest))
    assert outcome.steps == largest
    assert_same_problem(after, expected)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_masters_are_joined_and_split_exactly_for_every_weight(path, dtype):
    """With no gradient and no decay, a step stores the very weight that it read."""
    rng, param = np.random.default_rng(0), every_pattern(dtype).reshape(256, 256)
    with np.errstate(all="ignore"):
        row = make_row(rng, param.shape, dtype, weight_decay=0.0)
        row.param, row.grad[...], row.m[...] = param, 0, 0
        if dtype == F16:
            row.master = (wide(param) * (1 + rng.uniform(-1, 1, param.shape) * 2**-10)).astype(F32)
        else:
            row.master[0::4], row.master[1::4] = -(2**15), 2**15 - 1
        weight = reference.join_master(row.param, row.master)
        expected = reference.split_master(reference.flush(weight, dtype), dtype)
        after = run(path, Problem([row]))[0].rows[0]
        # Adding zero drops its sign, which flushing may.
        assert_same_bits(after.param + dtype.type(0), expected[0] + dtype.type(0), "param")
        assert_same_bits(
            after.master + after.master.dtype.type(0), expected[1] + after.master.dtype.type(0), "master"
        )


@pytest.mark.parametrize("backend", ["jnp", "custom_call"] if ON_TPU else ["jnp"])
def test_the_optimizer_takes_this_step(backend):
    rng = np.random.default_rng(0)
    problem = Problem([make_row(rng, SHAPE, BF16, step=4)], clip_global_norm=0.5)
    (row,), after = problem.rows, problem.map(np.copy)
    tx = fusestep.jax.adamw(row.lr, weight_decay=row.weight_decay, clip_global_norm=0.5, backend=backend)
    state = tx.init(row.param)._replace(count=np.int32(3), m=row.m, v=row.v, master=row.master)
    param, state = jax.tree.map(np.array, jax.jit(tx.step)(row.param, row.grad, state))
    vars(after.rows[0]).update(param=param, m=state.m, v=state.v, master=state.master)
    verify(problem, after, Outcome((), state.count, state.grad_norm, state.skipped))
