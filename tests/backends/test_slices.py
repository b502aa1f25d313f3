"""Gathers, scatters and steps with sparse gradients: whatever works on slices along the first axis."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusestep as fs
from fusestep import _arrays, testing
from fusestep._engine.engine import Engine
from fusestep._engine.table import BoundTable
from fusestep.kernels.protocol import SCATTER_OPS, Clipping, StepOptions
from fusestep.kernels.reference import arithmetic_dtype
from fusestep.kernels.tables import Group, Groups, Rows
from fusestep.testing import assert_guards_intact, assert_same_bits, place
from fusestep.testing._floats import BF16, F32, F64, FLAVOURS, FLOATS, values
from support.backends import threads
from support.snapshots import refused

few = settings(max_examples=50)
seeds = st.integers(0, 2**32).map(np.random.default_rng)
dtypes = st.sampled_from(FLOATS)
# Narrower than a vector, astride groups and blocks, and wider than a block.
slice_shapes = st.sampled_from([(), (0,), (1,), (3,), (33,), (5, 7), (2, 1, 9), (512,), (700,), (30, 41)])


def scatter(target, indices, updates, op, backend=None):
    columns = _arrays.read("target", target), _arrays.read("updates", updates)
    Engine(backend).scatter(columns[0], np.array(indices, np.int64), columns[1], op)


def step(
    params,
    grads,
    m,
    v,
    indices=None,
    *,
    clipping=(),
    masters=None,
    backend=None,
    grad_multiplier=1.0,
    **options,
):
    groups = Groups([Group(0.9, 0.999, 1e-8, 0.1)], [0] * len(params))
    groups.rates[:] = 0.01
    p, m, v = (_arrays.read(name, x) for name, x in zip("pmv", (params, m, v), strict=True))
    state = {"m": m, "v": v, "masters": masters and _arrays.read("masters", masters)}
    rows = Rows(groups, np.zeros(len(params), np.int64))
    options = StepOptions(Clipping(*clipping), **options)
    table = BoundTable(Engine(backend), p, state, rows, options, keeps_repeats=True)
    listed = indices or {}
    table.read_grads(
        [fs.IndexedSlices(g, listed[row]) if row in listed else g for row, g in enumerate(grads)]
    )
    return table.step(grad_multiplier)


@few
@given(
    rng=seeds,
    shape=slice_shapes,
    index_shape=st.sampled_from([(), (0,), (1,), (9,), (40,), (2, 3), (2, 0)]),
    formats=st.tuples(dtypes, dtypes),
    layouts=st.tuples(testing.layouts(), testing.layouts()),
    flavour=st.sampled_from(FLAVOURS),
)
def test_a_gather_is_a_cast_of_the_chosen_rows(backend, rng, shape, index_shape, formats, layouts, flavour):
    x = place(values(rng, (6, *shape), formats[0], flavour), layouts[0])
    indices = rng.integers(0, 6, index_shape)
    out = place(np.zeros(index_shape + shape, formats[1]), layouts[1])
    assert fs.gather(x, indices, out=out, backend=backend) is out
    expected = fs.cast(np.asarray(x[indices]), formats[1], backend="reference")
    assert_same_bits(out, expected)
    assert_guards_intact(out)
    assert_same_bits(fs.gather(x, indices, dtype=formats[1], backend=backend), expected)


@pytest.mark.parametrize("shape", [(), (77,), (150_001,)])
def test_a_gather_of_many_chunks(compiled_backend, shape):
    rng = np.random.default_rng(0)
    x, indices = values(rng, (9, *shape), F32), rng.integers(0, 9, 400_000 // np.prod(shape, dtype=int))
    with threads(3):
        assert_same_bits(fs.gather(x, indices, backend=compiled_backend), x[indices])


@pytest.mark.parametrize("indices", [[2, 0], [[2], [0]]])
def test_a_gather_of_pytorch_tensors_advances_the_version(indices):
    x, indices = torch.arange(12.0).reshape(3, 4), torch.tensor(indices)
    out = torch.empty(*indices.shape, 4, dtype=torch.bfloat16)
    fs.gather(x, indices, out=out)
    assert torch.equal(out, x[indices].bfloat16()) and out._version > 0
    with refused(TypeError, "out must be given"):
        fs.gather(x, indices)


@pytest.mark.parametrize(
    ("indices", "error", "words"),
    [
        ([0, 3], IndexError, "index 3 is out of range for x"),
        ([0, -1], IndexError, "index -1"),
        (np.array([0, 2**63], np.uint64), IndexError, str(2**63)),
        ([0.0, 1.0], TypeError, "integers"),
        ([True, False], TypeError, "integers"),
        (np.ma.array([0, 1]), TypeError, "masked"),
        ([0, 1, 2], ValueError, "out has shape (2, 4)"),
        ([[0, 1]], ValueError, "out has shape (2, 4)"),
    ],
)
def test_a_gather_refuses_bad_indices(backend, indices, error, words):
    out = np.zeros((2, 4), F32)
    with refused(error, words, unchanged=[out]):
        fs.gather(np.ones((3, 4), F32), indices, out=out, backend=backend)


def test_a_gather_refuses_bad_arrays(backend):
    x = np.arange(12, dtype=F32).reshape(3, 4)
    for indices, out in (([1, 0], x[:2]), (1, x[0])):
        with refused(ValueError, "out overlaps x", unchanged=[x]):
            fs.gather(x, indices, out=out, backend=backend)
    with refused(ValueError, "out is read-only"):
        fs.gather(x, [0], out=np.broadcast_to(F32.type(0), (1, 4)), backend=backend)
    with refused(TypeError, "out has dtype float32"):
        fs.gather(x, [0], dtype=BF16, out=np.zeros((1, 4), F32), backend=backend)
    with refused(ValueError, "x has no axis"):
        fs.gather(np.array(1.0), [0], backend=backend)
    with refused(TypeError, "x must be an array"):
        fs.gather(None, [0], backend=backend)


@np.errstate(all="ignore")
def scattered(x, indices, updates, op):
    x = x.copy()
    for index, u in zip(indices, updates.astype(arithmetic_dtype(x.dtype)), strict=True):
        old = x[index].astype(u.dtype)
        extremes = np.where(u < old, u, old), np.where(u > old, u, old)
        x[index] = (u, old + u, old - u, old * u, old / u, *extremes)[SCATTER_OPS.index(op)]
    return x


@few
@given(
    rng=seeds,
    shape=slice_shapes,
    count=st.integers(0, 9),
    dtype=dtypes,
    op=st.sampled_from(SCATTER_OPS),
    layouts=st.tuples(testing.layouts(), testing.layouts()),
    flavour=st.sampled_from(FLAVOURS),
    one_update=st.booleans(),
)
def test_a_scatter_applies_its_entries_in_order(
    backend, rng, shape, count, dtype, op, layouts, flavour, one_update
):
    x, indices = place(values(rng, (4, *shape), dtype, flavour), layouts[0]), rng.integers(0, 4, count)
    updates = place(values(rng, () if one_update else (count, *shape), dtype, flavour), layouts[1])
    if op == "div":
        updates[updates.astype(F64) == 0] = 2
    updates = np.broadcast_to(updates, (count, *shape))
    expected = scattered(x, indices, updates, op)
    scatter(x, indices, updates, op, backend)
    assert_same_bits(x, expected)
    assert_guards_intact(x)


@pytest.mark.parametrize("count", [2, 5])
def test_threads_keep_a_scatters_duplicates_in_order(compiled_backend, count):
    rng = np.random.default_rng(0)
    x, indices = values(rng, (50, 200), F32), rng.integers(0, 50, 2000)
    updates = values(rng, (2000, 200), F32)
    expected = x.copy()
    np.add.at(expected, indices, updates)
    with threads(count):
        scatter(x, indices, updates, "add", compiled_backend)
    assert_same_bits(x, expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_scatter_checks_its_last_entry_before_it_writes_its_first(backend, dtype):
    x, updates = np.ones((3, 600), dtype), np.full((2, 600), 2, dtype)
    with refused(IndexError, "index 3", unchanged=[x]):
        scatter(x, [0, 3], updates, "add", backend)
    with refused(ValueError, "updates has shape (2, 599)", unchanged=[x]):
        scatter(x, [0, 1], updates[:, 1:], "add", backend)
    with refused(ValueError, "overlaps", unchanged=[x]):
        scatter(x, [0, 1], x[1:], "add", backend)
    with refused(TypeError, "updates has dtype", unchanged=[x]):
        scatter(x, [0, 1], updates.astype(F32 if dtype == F64 else F64), "add", backend)
    for zero in (0.0, -0.0):
        updates[-1, -1] = zero
        with refused(ValueError, "zero", unchanged=[x]):
            scatter(x, [0, 1], updates, "div", backend)


@few
@given(
    rng=seeds,
    shape=slice_shapes,
    count=st.integers(0, 7),
    formats=st.tuples(st.sampled_from([F32, F64, BF16]), dtypes),
    layouts=st.tuples(testing.layouts(), testing.layouts()),
    clipping=st.sampled_from([(), (0.5,), (None, 0.5), (0.75, None, 2.0)]),
)
def test_a_sparse_step_without_duplicates_is_the_dense_one(
    backend, rng, shape, count, formats, layouts, clipping
):
    dtype, shape = formats[0], (7, *shape)
    # Eighths, whose squares sum exactly in any order.
    slices = place((rng.integers(-9, 10, (count, *shape[1:])) / 8).astype(formats[1]), layouts[1])
    indices, dense, other = rng.permutation(7)[:count], np.zeros(shape, formats[1]), np.ones(3, F32)
    dense[indices] = slices
    start = (
        values(rng, shape, dtype),
        values(rng, shape, arithmetic_dtype(dtype)),
        np.ones(shape, arithmetic_dtype(dtype)),
    )

    def run(grad, grad_indices):
        p, m, v = ([other.copy(), place(x, layouts[0])] for x in start)
        masters = [None, np.zeros(shape, np.int16)] if dtype == BF16 else None
        options = {"clipping": clipping, "masters": masters, "backend": backend, "grad_multiplier": 0.5}
        norm = step(p, [other, grad], m, v, grad_indices, **options).grad_norm
        assert_guards_intact(p[1])
        return norm, [*p, *m, *v]

    (norm, arrays), (dense_norm, dense_arrays) = run(slices, {1: indices}), run(dense, None)
    assert norm == dense_norm
    for actual, expected in zip(arrays, dense_arrays, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(("rows", "width", "count"), [(300_000, 1, 7), (900, 333, 2000), (3, 100_001, 5)])
def test_duplicates_are_clipped_as_stored_and_then_summed(backend, rows, width, count):
    rng = np.random.default_rng(0)
    indices, slices = rng.integers(0, rows, count), rng.integers(-9, 10, (count, width)).astype(F32)
    indices[-1] = indices[0]
    clamped, dense = np.clip(slices, -5, 5), np.zeros((rows, width), F32)
    norm = np.sqrt(np.sum(clamped.astype(F64) ** 2))
    np.add.at(dense, indices, clamped / 4)
    actual, expected = ([[np.ones((rows, width), F32)] for _ in "pmv"] for _ in range(2))
    with threads(3):
        p, m, v = actual
        result = step(p, [slices], m, v, {0: indices}, clipping=(5, None, norm / 4), backend=backend)
    step(expected[0], [dense], *expected[1:], backend=backend)
    assert result.grad_norm == norm
    for (a,), (b,) in zip(actual, expected, strict=True):
        assert_same_bits(a, b)


def test_a_sparse_step_skips_and_refuses_like_a_dense_one(backend):
    p, m, v = ([np.ones((5, 2), F32)] for _ in range(3))
    slices = np.array([[1, 2], [3, np.inf]], F32)
    assert step(p, [slices], m, v, {0: [4, 1]}, skip_nonfinite=True, backend=backend).skipped
    with refused(IndexError, "index 5", "p[0]"):
        step(p, [slices], m, v, {0: [5, 1]}, backend=backend)
    with refused(ValueError, "grads[0] has values of shape (2, 2)"):
        step(p, [slices], m, v, {0: [1]}, backend=backend)
    assert all((x == 1).all() for (x,) in (p, m, v))


def test_an_empty_array_of_floats_is_no_index_but_an_empty_list_is():
    x = np.ones((3, 2), np.float32)
    assert fs.gather(x, []).shape == (0, 2)
    with pytest.raises(TypeError, match="indices must be integers, not float32"):
        fs.gather(x, np.empty(0, np.float32))
