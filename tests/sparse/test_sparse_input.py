"""The kinds of sparse gradient, what is refused, and the options that meet them."""

import copy
import mmap
import os

import numpy as np
import pytest
import scipy.sparse
import torch

import fusestep as fs
import fusestep.distribute
from fusestep.testing import assert_same_bits
from fusestep.testing._floats import BF16, F16, F32
from sparse.sparse_cases import dense_form, random_slices
from support.children import output_of
from support.snapshots import refused, snapshot

SHAPE = (6, 3)
SLICES = fs.IndexedSlices(np.arange(1, 13, dtype=F32).reshape(4, 3), [4, 1, 4, 0], SHAPE)


def coo(indices, values, shape=SHAPE):
    return torch.sparse_coo_tensor(
        torch.tensor([indices]), torch.as_tensor(values), shape, check_invariants=False
    )


def scipy_with_repeats():
    return scipy.sparse.coo_array((SLICES.values.ravel(), (np.repeat([4, 1, 4, 0], 3), [0, 1, 2] * 4)), SHAPE)


KINDS = {
    "no dense_shape": lambda: fs.IndexedSlices(SLICES.values, np.array([4, 1, 4, 0], np.uint8)),
    "a matrix of indices": lambda: fs.IndexedSlices(SLICES.values.reshape(2, 2, 3), [[4, 1], [4, 0]]),
    "Python's ints": lambda: fs.IndexedSlices(SLICES.values.astype(int).tolist(), [4, 1, 4, 0]),
    "torch": lambda: coo([4, 1, 4, 0], SLICES.values),
    "torch, coalesced bfloat16": lambda: coo([4, 1, 4, 0], SLICES.values).bfloat16().coalesce(),
    "scipy coo": scipy_with_repeats,
    "scipy csr matrix": lambda: scipy.sparse.csr_matrix(scipy_with_repeats()),
    **{
        f"scipy {form}": lambda form=form: scipy_with_repeats().asformat(form)
        for form in ("csc", "dok", "lil")
    },
}


def update(grads, params=None, **options):
    params = np.ones(SHAPE, F32) if params is None else params
    fs.adamw_update(params, grads, *np.zeros((2, *params.shape), F32), step=1, lr=0.1, **options)
    return params


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_sparse_gradient_goes_everywhere(kind):
    grad, expected = KINDS[kind](), update(dense_form(SLICES))
    expected[[2, 3, 5]] = 1
    assert_same_bits(update(grad, lazy_rows=True), expected)
    tree = {"a": [np.ones(SHAPE, F32), np.ones(2, F32)]}
    opt = fs.AdamW(tree, 0.1, lazy_rows=True)
    opt.accumulate({"a": [grad, None]})
    opt.step()
    assert_same_bits(tree["a"][0], expected)
    assert fs.global_norm(grad) == fs.global_norm([None, grad]) == fs.global_norm(dense_form(SLICES))
    fs.accumulate(sums := np.zeros(SHAPE, F32), grad)
    assert_same_bits(sums, dense_form(SLICES))

    variable, accumulator = fs.Variable(np.ones(SHAPE, F32)), fs.GradientAccumulator()
    fs.AdamWeightDecay(0.1, lazy_rows=True).apply_gradients([(grad, variable)])
    assert (variable.numpy() != 1).any(axis=1).tolist() == [True, True, False, False, True, False]
    accumulator([SLICES])
    accumulator([grad])
    assert (accumulator.gradients[0] == 2 * dense_form(SLICES)).all()


ROW = np.ones((1, 3), F32)
MISTAKES = {
    "past the end": (lambda: fs.IndexedSlices(ROW, [6]), IndexError, "index 6"),
    "negative": (lambda: fs.IndexedSlices(np.ones((2, 3), F32), [0, -1]), IndexError, "index -1"),
    "past int64": (lambda: fs.IndexedSlices(ROW, np.array([2**63], np.uint64)), IndexError, "out of range"),
    "the last int64": (lambda: fs.IndexedSlices(ROW, [2**63 - 1]), IndexError, "out of range"),
    "torch past the end": (lambda: coo([9], ROW), IndexError, "index 9"),
    "short rows": (lambda: fs.IndexedSlices(ROW[:, :2], [1]), ValueError, "rows of shape (2,)"),
    "too few indices": (lambda: fs.IndexedSlices(np.ones((2, 3), F32), [1]), ValueError, "shape (2, 3)"),
    "one number": (lambda: fs.IndexedSlices(np.float32(1), [1]), ValueError, "shape ()"),
    "another table": (lambda: fs.IndexedSlices(ROW, [1], (7, 3)), ValueError, "(7, 3)"),
    "scipy of another table": (lambda: scipy.sparse.csr_array((5, 3), dtype=F32), ValueError, "(5, 3)"),
    "int8 rows": (lambda: fs.IndexedSlices(ROW.astype(np.int8), [1]), TypeError, "int8"),
    "complex rows": (lambda: scipy_with_repeats().astype(np.complex64), TypeError, "complex64"),
    "sparse elements": (lambda: torch.ones(SHAPE).to_sparse(), ValueError, "only its rows may be sparse"),
    "meta": (lambda: coo([1], ROW).to("meta"), ValueError, "CPU only"),
}


@pytest.mark.parametrize("lazy_rows", [False, True])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_bad_sparse_gradient_is_named_before_anything_is_written(mistake, lazy_rows):
    make, error, cause = MISTAKES[mistake]
    params, m, v, sums = ({name: np.ones(SHAPE, F32) for name in "abc"} for _ in range(4))
    grads = {"a": np.ones(SHAPE, F32), "b": SLICES, "c": make()}
    opt, pending = (fs.AdamW(params, lazy_rows=lazy_rows) for _ in range(2))
    pending.accumulate({"a": SLICES, "b": SLICES, "c": SLICES})
    for call in (
        lambda: fs.adamw_update(params, grads, m, v, step=1, lazy_rows=lazy_rows),
        lambda: fs.accumulate(sums, grads),
        lambda: opt.step(grads),
        lambda: opt.accumulate(grads),
        lambda: pending.accumulate(grads),
    ):
        with refused(error, cause, "['c']", unchanged=[params, m, v, sums, opt, pending]):
            call()


@pytest.mark.parametrize("indices", [[0.0], [True], np.ones(1, F32), torch.ones(1)], ids=repr)
def test_indices_must_be_integers(indices):
    with refused(TypeError, "integers"):
        fs.IndexedSlices(ROW, indices)


def test_only_gradients_that_are_read_may_be_sparse():
    grad, params = coo([1], ROW), np.ones(SHAPE, F32)
    for call in (
        lambda: fs.clip_by_global_norm_([grad], 1),
        lambda: fs.AdamW([grad]),
        lambda: fs.AdamW(SLICES),
    ):
        with refused(TypeError, "is sparse"):
            call()
    with refused(ValueError, "zero_grads", "sparse", unchanged=params):
        update(SLICES, params, zero_grads=True)
    with refused(ValueError, "no axis"):
        update(fs.IndexedSlices([1.0], [0]), np.ones((), F32))
    with refused(IndexError, "index 6"):
        fs.global_norm(fs.IndexedSlices(ROW, [6], SHAPE))
    with refused(TypeError, "lazy_rows"):
        update(SLICES, lazy_rows="yes")


def test_a_call_forgets_the_indices_of_the_last():
    shuffled = fs.IndexedSlices(np.arange(18, dtype=F32).reshape(SHAPE) - 9, [5, 4, 3, 2, 1, 0], SHAPE)
    grads = [SLICES, dense_form(SLICES), shuffled, dense_form(shuffled), SLICES]
    params, expected = np.ones(SHAPE, F32), np.ones(SHAPE, F32)
    opt, dense = fs.AdamW(params), fs.AdamW(expected)
    for grad in grads:
        as_dense = grad if isinstance(grad, np.ndarray) else dense_form(grad)
        opt.step(grad), dense.step(as_dense)
        assert_same_bits(update(grad), update(as_dense))
    assert_same_bits(params, expected)


@pytest.mark.parametrize("lazy_rows", [False, True])
def test_no_rows_is_a_gradient_of_zeros_that_counts_as_a_step(lazy_rows):
    params = np.ones(SHAPE, F32)
    opt = fs.AdamW(params, 0.5, weight_decay=0.5, clip_global_norm=1, lazy_rows=lazy_rows)
    for grad in (fs.IndexedSlices(ROW[:0], []), scipy.sparse.csr_array(SHAPE, dtype=F32)):
        assert opt.step(grad).grad_norm == 0
    assert (params == (1 if lazy_rows else 0.75**2)).all()
    assert opt.state_dict()["step/0"] == 2


def test_a_listed_row_of_zeros_is_stepped():
    params = update(fs.IndexedSlices(0 * ROW, [2]), lazy_rows=True, weight_decay=5)
    assert params[:, 0].tolist() == [1, 1, 0.5, 1, 1, 1]


def test_dense_and_sparse_tensors_share_one_norm_and_one_skip():
    params = [np.ones(SHAPE, F32), np.ones(1, F32)]
    opt = fs.AdamW(params, clip_global_norm=1, lazy_rows=True)
    result = opt.step([fs.IndexedSlices(np.array([[1, 0, 0], [2, 0, 0]], F32), [3, 3]), np.full(1, 4, F32)])
    assert (result.grad_norm, result.tensor_norms) == (5, [3, 4])
    before = snapshot(params)
    # Only the sum of these two rows overflows.
    assert opt.step([fs.IndexedSlices(np.full((2, 3), 3e38, F32), [3, 3]), np.ones(1, F32)]).skipped
    assert opt.step([SLICES, np.full(1, np.nan, F32)]).skipped
    assert snapshot(params) == before


def test_lazy_rows_with_8_bit_moments_need_whole_blocks():
    params = {"table": np.ones((4, 48), F32)}
    grads = {"table": fs.IndexedSlices(np.ones((1, 48), F32), [1])}
    opt = fs.AdamW(params, lazy_rows=True, moment_bits=8)
    with refused(ValueError, "multiple of 32", "params['table']", unchanged=[params, opt]):
        opt.step(grads)
    assert not opt.step({"table": np.ones((4, 48), F32)}).skipped
    assert not fs.AdamW(params, moment_bits=8).step(grads).skipped


def test_cast_out_receives_every_row(backend):
    params = update(SLICES, cast_out=(out := np.zeros(SHAPE, F16)), lazy_rows=True, backend=backend)
    assert_same_bits(out, params.astype(F16))


def test_a_copy_of_an_optimizer_stays_lazy():
    params, opt = copy.deepcopy((table := np.ones(SHAPE, F32), fs.AdamW(table, lazy_rows=True)))
    opt.weight_decay = 0.5
    opt.step(SLICES)
    assert (params[2] == 1).all()
    assert (params[0] < 1).all()


def test_a_table_far_larger_than_memory_steps_in_its_files(tmp_path):
    """The files have holes, so they take only the blocks that are written."""
    shape, paths = (2**31 + 5, 32), [tmp_path / name for name in ("table", "m", "v", "residual")]
    dtypes = [BF16, F32, F32, np.int16]
    arrays = [np.memmap(path, dtype, "w+", shape=shape) for path, dtype in zip(paths, dtypes, strict=True)]
    table, m, v, residual = arrays
    for array in arrays:
        array.base.madvise(mmap.MADV_RANDOM)
    rows = [2**31 + 4, 0, 2**30, 0]
    grad = fs.IndexedSlices(np.ones((4, 32), F32), rows)
    fs.adamw_update(table, grad, m, v, residual=residual, step=1, lr=0.5, clip_global_norm=99, lazy_rows=True)
    for array in arrays:
        array.flush()
    assert (np.memmap(paths[0], BF16, "r", shape=shape)[rows] == -0.5).all()
    assert not table[[1, 2**30 + 1]].astype(F32).any()
    assert sum(os.stat(path).st_blocks for path in paths) * 512 < 2**26


@pytest.mark.parametrize("lazy_rows", [False, True])
def test_adam_weight_decay_clips_the_rows_as_stored(lazy_rows):
    grad = random_slices(np.random.default_rng(0), SHAPE, 5)
    table, expected = (fs.Variable(np.ones(SHAPE, F32)) for _ in range(2))
    opt = fs.AdamWeightDecay(
        0.1, weight_decay_rate=0.5, clipvalue=0.1, global_clipnorm=9, lazy_rows=lazy_rows
    )
    opt = fs.AdamWeightDecay.from_config(opt.get_config())
    assert ("lazy_rows" in opt.get_config()) == lazy_rows
    clamped = fs.IndexedSlices(grad.values.clip(-0.1, 0.1), grad.indices, SHAPE)
    assert opt.apply_gradients([(grad, table)]).grad_norm == fs.global_norm(clamped.values)
    fs.AdamWeightDecay(0.1, weight_decay_rate=0.5).apply_gradients([(dense_form(clamped), expected)])
    stepped = np.isin(np.arange(6), grad.indices) | (not lazy_rows)
    assert_same_bits(table.numpy(), np.where(stepped[:, None], expected.numpy(), 1))


def test_lazy_rows_refuse_a_strategy_s_variables():
    strategy = fs.distribute.MirroredStrategy()
    with strategy.scope():
        table, opt = fs.Variable(np.ones(SHAPE, F32)), fs.AdamWeightDecay(lazy_rows=True)
    with refused(ValueError, "lazy_rows", "outside the strategy's scope", unchanged=table):
        strategy.run(lambda: opt.apply_gradients([(SLICES, table)]))


def test_scipy_is_never_imported():
    code = """
        import sys
        fs.AdamW(np.ones((3, 2))).step(fs.IndexedSlices([[1.0, 2.0]], [1]))
        print("scipy" in sys.modules)
    """
    assert output_of(code).strip() == "False"
