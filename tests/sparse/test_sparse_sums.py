"""Sums of sparse gradients stay sparse, and have the bits of dense sums."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fusestep as fs
from fusestep.testing import assert_same_bits
from fusestep.testing._floats import BF16, F32, F64
from sparse.sparse_cases import dense_form, everything, random_slices
from support.interrupts import interrupt_at
from support.snapshots import refused, snapshot

SHAPE = (12, 5)
kinds = st.sampled_from(["sparse", "sparse", "sparse", "dense", None])
events = st.lists(st.tuples(kinds, kinds) | st.sampled_from(["step", "reset", "reload"]), max_size=16)


def gradient(rng, kind):
    if kind == "dense":
        return rng.standard_normal(SHAPE).astype(F32)
    return kind and random_slices(rng, SHAPE, int(rng.integers(0, 6)))


def as_dense(grad):
    return dense_form(grad) if isinstance(grad, fs.IndexedSlices) else grad


@settings(max_examples=60)
@given(events=events, dtype=st.sampled_from([F32, F64, BF16]), lazy_rows=st.booleans())
def test_any_run_of_micro_batches_steps_as_their_dense_sum_does(events, dtype, lazy_rows):
    """The twin is given each sum whole, with its listed rows if all of its terms were sparse."""
    rng, precision = np.random.default_rng(0), F64 if dtype == F64 else F32
    params, twin_params = ({name: np.ones(SHAPE, dtype) for name in "ab"} for _ in range(2))
    opt, twin = (fs.AdamW(p, 0.1, clip_global_norm=1e3, lazy_rows=lazy_rows) for p in (params, twin_params))
    terms = {"a": [], "b": []}

    def total(grads):
        if not grads:
            return None
        dense = sum((as_dense(grad).astype(precision) for grad in grads), np.zeros(SHAPE, precision))
        if any(isinstance(grad, np.ndarray) for grad in grads):
            return dense
        rows = np.unique(np.concatenate([grad.indices for grad in grads]))
        return fs.IndexedSlices(dense[rows], rows)

    for event in [*events, "step"]:
        if event == "reload":
            opt.load_state_dict(opt.state_dict())
        elif event == "reset":
            opt.reset_accumulation()
            terms = {"a": [], "b": []}
        elif event != "step":
            opt.accumulate(
                grads := {name: gradient(rng, kind) for name, kind in zip("ab", event, strict=True)}
            )
            terms = {name: terms[name] + [grad] * (grad is not None) for name, grad in grads.items()}
        elif opt.accumulated:
            expected = twin.step({name: total(grads) for name, grads in terms.items()})
            assert opt.step().tensor_norms == expected.tensor_norms
            assert snapshot(everything(opt, params)) == snapshot(everything(twin, twin_params))
            terms = {"a": [], "b": []}


@settings(max_examples=40)
@given(events=events)
def test_an_accumulator_s_gradients_are_the_dense_sums(events):
    rng, sparse, dense = np.random.default_rng(0), fs.GradientAccumulator(), fs.GradientAccumulator()
    for event in [(None, None), *events]:
        if event == "reset":
            sparse.reset(), dense.reset()
        elif isinstance(event, str):
            assert snapshot(sparse.gradients) == snapshot(dense.gradients)
        else:
            sparse(grads := [gradient(rng, kind) for kind in event])
            dense(list(map(as_dense, grads)))
    assert (snapshot(sparse.gradients), sparse.step) == (snapshot(dense.gradients), dense.step)


def test_a_sum_keeps_its_own_copy_of_a_gradient():
    values, indices, params = np.ones((1, 5), F32), np.array([3]), np.ones(SHAPE, F32)
    opt = fs.AdamW(params, clip_global_norm=9, lazy_rows=True)
    opt.accumulate(fs.IndexedSlices(values, indices))
    values[:], indices[:] = 7, 0
    assert opt.step().grad_norm == np.sqrt(5)
    assert np.flatnonzero(params[:, 0] != 1).tolist() == [3]


def test_the_memory_of_a_sum_follows_its_distinct_rows():
    opt = fs.AdamW(np.ones((1000, 16), F32))
    empty, grad = opt.state_nbytes, fs.IndexedSlices(np.ones((10, 16), F32), np.arange(10))
    for _ in range(200):
        opt.accumulate(grad)
    assert 0 < opt.state_nbytes - empty <= 3 * (grad.values.nbytes + 8 * 10)


def test_an_accumulator_allocates_nothing_for_the_rows_that_are_not_listed():
    accumulator, grad = (
        fs.GradientAccumulator(),
        fs.IndexedSlices(np.ones((2, 64), F32), [5, 2**39], (2**40, 64)),
    )
    tracemalloc.start()
    try:
        for _ in range(3):
            accumulator([grad])
            accumulator([grad])
            accumulator.reset()
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def moved_rows(grad):
    table = fs.Variable(np.ones(SHAPE, F32))
    fs.AdamWeightDecay(0.1, weight_decay_rate=0.5, lazy_rows=True).apply_gradients([(grad, table)])
    array = np.ones(SHAPE, F32)
    fs.AdamW(array, lazy_rows=True).step(grad)
    moved = np.flatnonzero((table.numpy() != 1).any(axis=1)).tolist()
    assert moved == np.flatnonzero((array != 1).any(axis=1)).tolist()
    return moved


def test_a_step_from_an_accumulator_s_gradients_stays_lazy():
    accumulator, row = fs.GradientAccumulator(), np.ones((1, 5), F32)
    # Row 7 is listed, though its sum is zero.
    for grad in (fs.IndexedSlices(row, [7], SHAPE), fs.IndexedSlices(-row, [7]), fs.IndexedSlices(row, [2])):
        accumulator([grad])
    (total,) = accumulator.gradients
    assert isinstance(total, np.ndarray)
    assert type(total.sum()) is np.float32
    assert type(pickle.loads(pickle.dumps(total))) is np.ndarray
    [(clipped, _)] = fs.make_global_gradient_clipnorm_fn(0.1)([(total, None)])
    for grad in (total, total / accumulator.step, total.astype(np.float16), total.copy(), clipped):
        assert moved_rows(grad) == [2, 7]
    other = fs.GradientAccumulator()
    other([fs.IndexedSlices(0 * row, [9], SHAPE)])
    (both,) = other.gradients
    assert moved_rows(total + both) == [2, 7, 9]
    both += total
    assert moved_rows(both) == [2, 7, 9]
    total[4, 1] = 1
    assert moved_rows(total) == [2, 4, 7]

    accumulator.reset()
    accumulator([None])
    assert moved_rows(accumulator.gradients[0]) == []
    accumulator([np.zeros(SHAPE, F32)])
    assert moved_rows(accumulator.gradients[0]) == list(range(12))


def pending_optimizer():
    params = {"table": np.ones(SHAPE, F32), "bias": np.ones(2, F32)}
    opt, rng = fs.AdamW(params, clip_global_norm=1, lazy_rows=True), np.random.default_rng(0)
    for _ in range(2):
        opt.accumulate({"table": random_slices(rng, SHAPE, 3), "bias": np.ones(2, F32)})
    return opt, params


def test_a_pending_sparse_sum_is_saved_with_its_rows(tmp_path):
    (opt, params), (resumed, resumed_params) = pending_optimizer(), pending_optimizer()
    opt.save(tmp_path / "state")
    resumed.reset_accumulation()
    resumed.load(tmp_path / "state")
    assert opt.step().grad_norm == resumed.step().grad_norm
    assert snapshot(everything(resumed, resumed_params)) == snapshot(everything(opt, params))
    assert (params["table"] == 1).any()


@pytest.mark.parametrize(
    ("key", "spoil"),
    [
        ("sum_indices/table", lambda indices: indices + 12),
        ("sum_indices/table", lambda indices: indices - 12),
        ("sum_indices/table", lambda indices: indices[::-1]),
        ("sum_indices/table", lambda indices: indices.astype(F32)),
        ("sum_values/table", lambda values: values[1:]),
    ],
)
def test_a_damaged_sparse_sum_is_refused(key, spoil):
    opt, _ = pending_optimizer()
    state = opt.state_dict()
    with refused(ValueError, key, unchanged=opt):
        opt.load_state_dict(state | {key: spoil(state[key])})
    with refused(ValueError, "sum_values/table", unchanged=opt):
        opt.load_state_dict({name: entry for name, entry in state.items() if name != "sum_values/table"})


@pytest.mark.parametrize("kind", ["sparse", "dense"])
def test_an_interrupted_addition_has_happened_wholly_or_not_at_all(kind):
    grads = {"table": gradient(np.random.default_rng(1), kind), "bias": np.ones(2, F32)}

    def outcome(opt, params):
        opt.step()
        return snapshot(everything(opt, params))

    added = pending_optimizer()
    added[0].accumulate(grads)
    outcomes = {2: outcome(*pending_optimizer()), 3: outcome(*added)}
    for position in itertools.count():
        opt, params = pending_optimizer()
        with interrupt_at(position, "_engine/sparse_sums.py") as place:
            opt.accumulate(grads)
        assert outcomes[opt.accumulated] == outcome(opt, params), place
        if not place:
            break
    assert position > 20


def test_a_refused_dense_term_leaves_a_sum_sparse():
    opt, params = pending_optimizer()
    with refused(ValueError, "['bias']", unchanged=opt):
        opt.accumulate({"table": np.ones(SHAPE, F32), "bias": np.ones(3, F32)})
    twin, expected = pending_optimizer()
    opt.step(), twin.step()
    assert_same_bits(params["table"], expected["table"])


def test_a_sum_of_an_accumulators_gradients_keeps_their_rows():
    inner, outer = fs.GradientAccumulator(), fs.GradientAccumulator()
    inner([fs.IndexedSlices(np.ones((2, SHAPE[1]), F32), [3, 7], SHAPE)])
    outer(inner.gradients)
    table = np.ones(SHAPE, F32)
    fs.AdamW([table], weight_decay=0.5, lazy_rows=True).step(outer.gradients)
    assert np.flatnonzero((table != 1).any(axis=1)).tolist() == [3, 7]
