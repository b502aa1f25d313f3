"""What the recorded cases leave open about the accumulator and the clip functions."""

import numpy as np
import pytest

import fusestep as fs
from fusestep.testing import assert_same_bits
from fusestep.testing._floats import BF16, F32, F64, FLOATS
from support.snapshots import refused, snapshot

ONES = np.ones((3, 2), F32)


def test_sums_are_at_full_precision_sparse_or_dense(backend):
    accumulator = fs.GradientAccumulator(backend=backend)
    accumulator([np.full(2, 256, BF16), np.ones(2), 1.0, fs.IndexedSlices(np.full(1, 256, BF16), [1], [2])])
    accumulator([np.ones(2, BF16), np.full(2, 2.0**-40), 2, fs.IndexedSlices(np.ones(2, BF16), [1, 1])])
    expected = np.full(2, 257, F32), np.full(2, 1 + 2.0**-40, F64), np.float32(3), np.float32([0, 258])
    for actual, total in zip(accumulator.gradients, expected, strict=True):
        assert_same_bits(actual, total)


def test_slices_of_python_ints_are_gradients_like_those_of_python_floats():
    slices, accumulator = fs.IndexedSlices([3, 4], [1, 1], [2]), fs.GradientAccumulator()
    accumulator([slices])
    ((clipped, _),) = fs.make_gradient_clipvalue_fn(3.5)([(slices, "w")])
    assert (accumulator.gradients[0].tolist(), clipped.values.tolist()) == ([0, 7], [3, 3.5])
    assert fs.Variable([0, 0]).scatter_add(slices).numpy().tolist() == [0, 7]


def test_gradients_are_snapshots_and_a_reset_keeps_what_was_seen():
    accumulator = fs.GradientAccumulator()
    accumulator(iter([ONES, None]))
    first, _ = accumulator.gradients
    accumulator.reset()
    accumulator([None, None])
    assert snapshot([first, accumulator.gradients]) == snapshot([ONES, [0 * ONES, None]])
    with refused(ValueError, "earlier ones had shape (3, 2)"):
        accumulator([ONES.T, None])


@pytest.mark.parametrize(
    ("last", "error", "fragment"),
    [
        ([], ValueError, "earlier there were 3"),
        ([ONES.astype(int)], TypeError, "gradients[2]"),
        ([fs.IndexedSlices(ONES, [0, 1, 2])], ValueError, "needs a dense_shape"),
        ([fs.IndexedSlices(ONES, [0, 1, 3], (3, 2))], IndexError, "out of range"),
        ([fs.IndexedSlices(ONES.astype(int), [0, 1, 2], (3, 2))], TypeError, "gradients[2]"),
    ],
)
def test_a_bad_gradient_adds_nothing(last, error, fragment):
    accumulator = fs.GradientAccumulator()
    accumulator([ONES, None, None])
    with refused(error, fragment):
        accumulator([ONES, ONES, *last])
    assert snapshot(accumulator.gradients) == snapshot([ONES, None, None]) and accumulator.step == 1


@pytest.mark.parametrize("wrong", [ONES, {"w": ONES}, fs.Variable(ONES)], ids=lambda x: type(x).__name__)
def test_one_array_is_not_taken_for_a_list_of_its_rows(wrong):
    with refused(TypeError, "must be a list"):
        fs.GradientAccumulator()(wrong)


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (fs.make_gradient_clipvalue_fn, 1),
        (fs.make_gradient_clipnorm_fn, 2),
        (fs.make_global_gradient_clipnorm_fn, 4),
    ],
)
def test_clip_functions_keep_dtypes_and_take_read_only_gradients(make, limit, backend):
    grads = [np.broadcast_to(np.array(8, dtype), (2, 2)) for dtype in FLOATS]
    clipped = make(limit, backend=backend)(zip(grads, "abcd", strict=True))
    assert snapshot(clipped) == snapshot(
        [(np.ones((2, 2), d), v) for d, v in zip(FLOATS, "abcd", strict=True)]
    )
