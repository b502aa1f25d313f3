"""A sparse step against the dense one, bit for bit, for each dtype and state format."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fusestep as fs
from fusestep import testing
from fusestep.testing import assert_guards_intact, assert_same_bits, place
from fusestep.testing._floats import BF16, F16, F32, F64, FLOATS
from sparse.sparse_cases import dense_form, everything, random_slices
from support.backends import threads
from support.compact import FORMATS
from support.snapshots import snapshot

EVERY_FORMAT = [(dtype, None, None) for dtype in FLOATS] + FORMATS
seeds = st.integers(0, 2**32).map(np.random.default_rng)
ANY_ROWS = [(), (0,), (1,), (7,), (50,), (3, 11), (64,), (600,)]
BLOCK_ROWS = [(32,), (3, 32), (544,)]
CLIPS = [{}, {"clip_value": 0.5}, {"clip_global_norm": 0.25}, {"clip_value": 2, "clip_tensor_norm": 0.25}]


def check_against_the_dense_step(backend, form, rng, row, count, grad_dtype, layout, options):
    dtype, master_bits, moment_bits = form
    shape = (9, *row)
    start = {"bias": rng.standard_normal(5).astype(dtype), "table": rng.standard_normal(shape).astype(dtype)}
    warm_up = {name: rng.standard_normal(param.shape).astype(F32) for name, param in start.items()}
    slices = random_slices(rng, shape, count, grad_dtype)
    if dtype == F64 and options.keys() & {"clip_global_norm", "clip_tensor_norm"}:
        # The squares of eighths sum exactly. The last bit of another norm depends on the order of the sum.
        slices = fs.IndexedSlices(np.round(slices.values * 8) / 8, slices.indices, shape)

    def run(grad, lazy_rows):
        params = {"bias": start["bias"].copy(), "table": place(start["table"], layout)}
        bits = {"master_bits": master_bits, "moment_bits": moment_bits}
        opt = fs.AdamW(
            params, 0.05, weight_decay=0.3, lazy_rows=lazy_rows, backend=backend, **bits, **options
        )
        opt.step(warm_up)
        before = everything(opt, params)
        norm = opt.step({"bias": np.ones(5, F32), "table": grad}, grad_multiplier=0.75).grad_norm
        assert_guards_intact(params["table"])
        return before, everything(opt, params), norm

    before, dense, norm = run(dense_form(slices), False)
    _, default, default_norm = run(slices, False)
    _, lazy, lazy_norm = run(slices, True)
    assert snapshot(default) == snapshot(dense)
    # Each addition of a square rounds once in float64.
    assert (
        lazy_norm == default_norm == (norm and pytest.approx(norm, rel=(slices.values.size + 8) * 2.0**-53))
    )
    others = np.setdiff1d(np.arange(9), slices.indices)
    for key, expected in dense.items():
        if key.endswith("/table") and expected.ndim and expected.size:
            expected = expected.copy()
            expected.reshape(9, -1)[others] = before[key].reshape(9, -1)[others]
        assert snapshot(lazy[key]) == snapshot(expected), key


@pytest.mark.parametrize("form", EVERY_FORMAT, ids=lambda form: "-".join(map(str, form)))
@settings(max_examples=15)
@given(
    data=st.data(),
    rng=seeds,
    count=st.integers(0, 14),
    grad_dtype=st.sampled_from(FLOATS),
    layout=testing.layouts(),
    clips=st.sampled_from(CLIPS),
    amsgrad=st.booleans(),
)
def test_the_default_is_the_dense_step_and_lazy_rows_are_its_listed_rows(
    form, data, rng, count, grad_dtype, layout, clips, amsgrad
):
    row = data.draw(st.sampled_from(BLOCK_ROWS if form[2] == 8 else ANY_ROWS))
    check_against_the_dense_step(
        None, form, rng, row, count, grad_dtype, layout, clips | {"amsgrad": amsgrad}
    )


@pytest.mark.parametrize(("form", "row"), [((F32, None, None), (50,)), ((BF16, 24, 8), (96,))], ids=str)
@settings(max_examples=3)
@given(rng=seeds, layout=testing.layouts())
def test_that_holds_on_every_back_end(backend, form, row, rng, layout):
    check_against_the_dense_step(backend, form, rng, row, 8, F32, layout, {"clip_global_norm": 0.25})


@pytest.mark.parametrize("lazy_rows", [False, True])
@pytest.mark.parametrize("bits", [None, 8])
def test_the_bits_are_the_same_on_any_number_of_threads(lazy_rows, bits):
    rng, shape = np.random.default_rng(0), (9000, 96)
    uniform = random_slices(rng, shape, 7000)
    skewed = fs.IndexedSlices(uniform.values, rng.zipf(1.2, 7000) % 9000, shape)

    def run(count, form=lambda slices: slices):
        params = {"table": np.ones(shape, F32)}
        opt = fs.AdamW(params, clip_global_norm=1, lazy_rows=lazy_rows, moment_bits=bits)
        with threads(count):
            norms = [opt.step({"table": form(slices)}).grad_norm for slices in (uniform, skewed)]
        return snapshot(everything(opt, params)), norms

    alone = run(1)
    assert run(2) == run(5) == alone
    assert alone[1] == [fs.global_norm(uniform), fs.global_norm(skewed)]
    assert (run(2, dense_form)[0] == alone[0]) != lazy_rows


@pytest.mark.parametrize("dtype", [F16, F32, F64], ids=str)
def test_repeats_are_summed_at_full_precision_in_the_order_listed(backend, dtype):
    """Half a unit in the last place is lost after `big`, but not before it, nor from a 16-bit row."""
    big, small = {F16: (2048, 1), F32: (1, 2.0**-24), F64: (1, 2.0**-53)}[dtype]
    last, first = (np.array(order, dtype)[:, None] for order in ([big, small, small], [small, small, big]))
    norms = [fs.global_norm(fs.IndexedSlices(rows, [3, 3, 3]), backend=backend) for rows in (last, first)]
    assert norms == [big + 2 * small if dtype == F16 else big, big + 2 * small]


@pytest.mark.parametrize("overwrite", [False, True])
def test_accumulate_adds_the_dense_form(backend, overwrite):
    rng = np.random.default_rng(0)
    slices, start = random_slices(rng, (40, 21), 30), rng.standard_normal((40, 21)).astype(F32)
    actual, expected = [start.copy(), np.ones(2, F32)], [start.copy(), np.ones(2, F32)]
    options = {"scale": 0.3, "overwrite": overwrite, "backend": backend}
    norm = fs.accumulate(actual, [slices, None], **options)
    assert norm == fs.accumulate(expected, [dense_form(slices), None], **options)
    assert_same_bits(actual[0], expected[0])


@pytest.mark.parametrize("lazy_rows", [False, True])
def test_a_step_allocates_for_its_rows_and_not_for_its_table(lazy_rows):
    def peak(rows):
        opt = fs.AdamW(np.zeros((rows, 16), F32), clip_global_norm=1, lazy_rows=lazy_rows)
        slices = random_slices(np.random.default_rng(0), (rows, 16), 64)
        opt.step(slices)
        tracemalloc.start()
        try:
            opt.step(slices)
            opt.accumulate(slices)
            opt.accumulate(slices)
            opt.step()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)
    # The smaller table alone has 64,000 bytes.
    assert peak(200_000) < peak(1000) + 16_000
