"""The optimizer's bookkeeping: structure, counts, schedules, accumulation and warnings."""

import math
import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fusestep as fs
from fusestep.kernels.reference import arithmetic_dtype
from fusestep.testing import Bounded, assert_same_bits, assert_within
from fusestep.testing._bounds import gamma
from fusestep.testing._floats import BF16, F16, F32, F64, FLOATS, values
from support import strategies
from support.snapshots import refused, snapshot


def ones(*dtypes):
    return [np.ones(3, dtype) for dtype in dtypes]


def assert_moved_by(weights, distance, steps=1):
    """Under a constant gradient a weight of 1 moves by the rate, and each step rounds it about once."""
    assert_within(weights, Bounded(np.full(3, 1 - distance), gamma(steps + 1, F32)))


def test_dicts_match_by_key_whatever_their_order(backend):
    params = {"b": np.ones(3, F32), "a": np.ones((2, 2), F32)}
    opt = fs.AdamW(params, weight_decay={"a": 0.5, "b": 0}, lr_scale={"b": 2, "a": 1}, backend=backend)
    opt.step({"a": np.zeros((2, 2), F32), "b": np.ones(3, F32)})
    assert_moved_by(params["b"], 2e-3)
    assert_within(params["a"], Bounded(np.full((2, 2), 1 - 0.5e-3), gamma(2, F32)))
    assert list(opt.master_weights()) == list(opt.moments()[0]) == ["a", "b"]


def test_dicts_are_processed_in_sorted_order():
    rng = np.random.default_rng(0)
    grads = {f"w{i:02}": values(rng, 9, F64) for i in range(50)}
    for _ in range(20):
        shuffled = {str(key): grads[key] for key in rng.permutation(list(grads))}
        assert fs.global_norm(shuffled) == fs.global_norm(grads.values())


@pytest.mark.parametrize("wrap", [list, tuple, iter, lambda xs: dict(enumerate(xs)).values()])
def test_any_iterable_holds_parameters_or_gradients(wrap):
    params = ones(F32, F32)
    opt = fs.AdamW(wrap(params), weight_decay=wrap([0, 0]))
    for _ in range(2):
        opt.step(wrap(ones(F32, F32)))
    for p in params:
        assert_moved_by(p, 2e-3, steps=2)


def test_one_array_gives_one_array_back():
    opt = fs.AdamW(np.ones((4, 2), BF16))
    assert [x.shape for x in (opt.master_weights(), *opt.moments())] == [(4, 2)] * 3


def test_what_the_optimizer_returns_is_a_full_precision_copy():
    opt = fs.AdamW(params := ones(*FLOATS))
    opt.step(ones(*FLOATS))
    before = snapshot([opt, params])
    for copies in (opt.master_weights(), *opt.moments()):
        assert [x.dtype for x in copies] == [arithmetic_dtype(dtype) for dtype in FLOATS]
    for copies in (opt.master_weights(), *opt.moments(), opt.state_dict().values()):
        for x in copies:
            x[...] = 7
    assert snapshot([opt, params]) == before


@pytest.mark.parametrize("dtypes", [(F32, F32), (BF16, F16)], ids=str)
def test_a_parameter_without_a_gradient_keeps_its_own_count_and_gets_no_decay(backend, dtypes):
    params = ones(*dtypes)
    opt = fs.AdamW(params, weight_decay=[0, 0.1], backend=backend)
    for _ in range(99):
        opt.step([*ones(F32), None])
    assert (opt.master_weights()[1] == 1).all()
    opt.step(ones(F32, F32))
    assert [opt.state_dict()[f"step/{i}"] for i in (0, 1)] == [100, 1]
    assert_moved_by(opt.master_weights()[1], 1e-3 + 1e-4, steps=2)


def test_a_schedule_sees_unskipped_steps_from_zero(backend):
    seen, (p,) = [], ones(F32)

    def halving(steps):
        seen.append(steps)
        return 1e-3 / 2**steps

    opt = fs.AdamW(p, halving, weight_decay=0, skip_nonfinite=True, backend=backend)
    for g in (1, math.inf, 1):
        opt.step(np.full(3, g, F32))
    assert seen == [0, 1, 1] and opt.lr is halving
    assert_moved_by(p, 1.5e-3, steps=2)


def test_the_rate_can_be_set_between_steps(backend):
    opt = fs.AdamW(p := np.ones(3, F32), weight_decay=0, backend=backend)
    for lr in (1e-3, 0, np.float32(2.5e-4), lambda _: np.array(2.5e-4)):
        opt.lr = lr
        opt.step(np.ones(3, F32))
    assert opt.steps == 4
    assert_moved_by(p, 1.5e-3, steps=4)


@pytest.mark.parametrize(
    ("schedule", "error"),
    [
        (lambda _: math.nan, ValueError),
        (lambda _: -1.0, ValueError),
        (lambda _: None, TypeError),
        (lambda steps: 1 / steps, ZeroDivisionError),
    ],
)
def test_a_failing_schedule_leaves_the_pending_sum(schedule, error):
    opt = fs.AdamW(params := ones(F32), schedule)
    opt.accumulate(ones(F32))
    with refused(error, unchanged=[opt, params]):
        opt.step()


def test_a_result_stays_valid_after_later_steps():
    opt = fs.AdamW(np.ones(2, F32), clip_global_norm=1)
    results = [opt.step(np.array(grad, F32)) for grad in ([3, 4], [math.inf, 0], [5, 12])]
    assert [(r.grad_norm, r.skipped) for r in results] == [(5, False), (math.inf, True), (13, False)]
    assert {(type(r), type(r.grad_norm), type(r.skipped)) for r in results} == {(fs.StepResult, float, bool)}


def test_thirty_two_skips_in_a_row_warn_once(backend):
    opt = fs.AdamW(np.ones(1, F32), skip_nonfinite=True, backend=backend)
    warned_at = []
    for index, g in enumerate([math.nan] * 31 + [1] + [math.nan] * 70):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            opt.step(np.array([g], F32))
        warned_at += [(index, warning.category, warning.filename) for warning in caught]
    assert warned_at == [(63, RuntimeWarning, __file__)]


@given(
    rng=strategies.generators,
    dtypes=st.lists(strategies.dtypes, min_size=1, max_size=3),
    rounds=st.lists(st.integers(1, 4), min_size=1, max_size=3),
    clip=st.sampled_from(["clip_value", "clip_tensor_norm", "clip_global_norm"]),
    also_clamps=st.booleans(),
)
def test_an_accumulated_step_is_the_step_of_the_sum(backend, rng, dtypes, rounds, clip, also_clamps):
    params = [values(rng, (3, 23), dtype) for dtype in dtypes]
    twins = [p.copy() for p in params]
    options = {"clip_value": 0.5 if also_clamps else None, clip: 0.5, "backend": backend}
    opt, direct = fs.AdamW(params, **options), fs.AdamW(twins, **options)
    for count in rounds:
        sums = [None] * len(params)
        for _ in range(count):
            grads = [values(rng, p.shape, p.dtype) if rng.random() < 0.7 else None for p in params]
            opt.accumulate(grads)
            for i, g in enumerate(grads):
                if g is not None:
                    sums[i] = g.astype(arithmetic_dtype(g.dtype)) + (0 if sums[i] is None else sums[i])
        assert opt.accumulated == count
        results = opt.step(grad_multiplier=1 / count), direct.step(sums, grad_multiplier=1 / count)
        assert results[0].grad_norm == results[1].grad_norm
        assert snapshot([opt, params]) == snapshot([direct, twins])


def test_micro_batches_are_summed_in_float32_and_count_as_one_step(backend):
    opt = fs.AdamW(np.ones(1, BF16), clip_global_norm=math.inf, backend=backend)
    for g in [256] + [1] * 256:
        opt.accumulate(np.array([g], BF16))
    assert (opt.accumulated, opt.steps) == (257, 0)
    assert opt.step().grad_norm == 512
    assert (opt.accumulated, opt.steps) == (0, 1)


@pytest.mark.parametrize("drop", [fs.AdamW.step, fs.AdamW.reset_accumulation])
@pytest.mark.parametrize("next_grad", [None, np.zeros(3, F32)], ids=["None", "zeros"])
def test_a_skipped_or_dropped_sum_leaves_no_trace(backend, drop, next_grad):
    opt = fs.AdamW(ones(F32, F32), clip_global_norm=1, backend=backend)
    opt.accumulate([np.full(3, math.nan, F32), *ones(F32)])
    drop(opt)
    assert (opt.accumulated, opt.steps) == (0, 0)
    opt.accumulate([next_grad, np.array([3, 4, 0], F32)])
    assert opt.step().grad_norm == 5


def test_a_step_needs_either_gradients_or_a_sum():
    opt = fs.AdamW(params := ones(F32))
    with refused(RuntimeError, "accumulate", unchanged=[opt, params]):
        opt.step()
    opt.accumulate(ones(F32))
    with refused(RuntimeError, "accumulate", unchanged=[opt, params]):
        opt.step(ones(F32))


@pytest.mark.parametrize(
    ("dtype", "state", "total"), [(F32, 8, 4), (BF16, 10, 4), (F16, 12, 4), (F64, 16, 8)]
)
def test_state_is_as_small_as_promised_and_a_sum_exists_only_once_used(dtype, state, total):
    p = np.ones(100, dtype)
    opt = fs.AdamW(p)
    opt.step(p.copy())
    assert opt.state_nbytes == 100 * state
    opt.accumulate(p)
    assert opt.state_nbytes == 100 * (state + total)
    assert fs.AdamW(p, amsgrad=True).state_nbytes == 100 * (state + total)


def test_accumulating_copies_the_gradient():
    opt, grad = fs.AdamW(np.ones(2, F32), betas=(0, 0)), np.array([3, 4], F32)
    opt.accumulate(grad)
    grad[...] = 0
    opt.step()
    assert_same_bits(opt.moments()[0], np.array([3, 4], F32))


def test_a_pickled_result_names_no_private_module():
    saved = pickle.dumps(fs.AdamW(np.ones(2), clip_global_norm=1).step(np.array([3.0, 4.0])))
    assert b"fusestep._" not in saved and pickle.loads(saved).grad_norm == 5
