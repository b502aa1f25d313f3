"""Under autocast, NumPy neither sums in 16 bits nor smuggles rounded values into the storage."""

import pickle

import numpy as np
import pytest

import fusestep as fs
from support.snapshots import refused

COUNT = 4096
# Exact in both 16-bit formats, as are the expected results. A 16-bit running sum would stall far below them.
VALUES = np.tile(np.float32([1, 3]), COUNT // 2)

SUMS = {
    "sum": (np.sum, 2 * COUNT),
    "mean": (np.mean, 2),
    "var": (np.var, 1),
    "std": (np.std, 1),
    "average": (np.average, 2),
    "nanmean": (np.nanmean, 2),
    "cumsum": (lambda w: np.cumsum(w)[-1], 2 * COUNT),
    "add.reduce": (np.add.reduce, 2 * COUNT),
    "einsum": (lambda w: np.einsum("i->", w), 2 * COUNT),
    "dot": (lambda w: np.dot(w, w), 5 * COUNT),
    "matmul": (lambda w: w @ w, 5 * COUNT),
    "norm": (lambda w: np.linalg.norm(abs(w - 2) * 512), 512 * 64),
    "a product's mean": (lambda w: (w * 2).mean(), 4),
    "a slice's sum": (lambda w: w[::2].sum(), COUNT // 2),
    "an axis": (lambda w: np.mean(w.value().reshape(-1, 2), axis=0)[1], 3),
}


@pytest.fixture(params=["bfloat16", "float16"])
def scope(request):
    with fs.enable_auto_cast_variables(request.param):
        yield request.param


def wrapped(x):
    return fs.create_autocast_variable(fs.Variable(x))


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_rounds_once(scope, name):
    compute, expected = SUMS[name]
    assert float(compute(wrapped(VALUES))) == expected


def test_a_sum_has_the_read_dtype_unless_another_is_asked_for(scope):
    w = wrapped(VALUES)
    assert np.mean(w).dtype == np.sum(w).dtype == scope and np.mean(w, dtype=np.float64).dtype == np.float64


@pytest.mark.parametrize(
    "constrain",
    [
        lambda w: w + 0,
        lambda w: np.clip(w, -5.0, 5.0),
        lambda w: np.clip(w, np.float32(-5), np.float32(5)),
        lambda w: np.maximum(w, np.zeros(2, np.float32)),
        lambda w: np.where([True, False], w, np.ones(2)),
        lambda w: w.value() * np.ones(2, np.float32),
        lambda w: np.concatenate([w[:1], np.ones(1)]),
    ],
)
def test_values_from_a_rounded_read_are_not_assigned_to_their_own_storage(scope, constrain):
    w = wrapped([1.0003, 2.0003])
    with refused(ValueError, "round", "outside the scope", unchanged=w):
        w.assign(constrain(w))
    with refused(ValueError, "round", unchanged=w):
        w.scatter_update(fs.IndexedSlices(constrain(w), [0, 1]))


def test_the_cures_and_other_writes_are_allowed(scope):
    w, other, start = wrapped([1.0003, 7.0]), wrapped([0.0, 0.0]), np.float32(1.0003)
    w.assign(np.clip(w.numpy(), -5, 5))
    assert w.numpy().tolist() == [start, 5]
    w.assign_sub(w.value() * np.float32([0, 0.5]))
    assert w.numpy().tolist() == [start, 2.5]
    other.assign(w.value() * np.ones(2, np.float32))
    w.assign(w.value().astype(np.float32))
    assert w.numpy().tolist() == other.numpy().tolist() == [1, 2.5]


def test_a_read_pickles_and_prints_as_a_plain_array(scope):
    read = wrapped([1.0]).value()
    assert type(pickle.loads(pickle.dumps(read))) is np.ndarray and repr(read) == repr(np.asarray(read))
