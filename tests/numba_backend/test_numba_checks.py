"""The Numba back end has checks of its own. They refuse just what the C library refuses."""

import dataclasses
import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import fusestep as fs
from fusestep import _arrays
from fusestep.kernels.native.cpu import NativeBackend
from fusestep.kernels.numba_backend import overlap
from fusestep.kernels.numba_backend.backend import NumbaBackend
from fusestep.kernels.protocol import Clipping, Context, Refusal, Status, Step
from fusestep.kernels.tables import RESULT, Group, Groups, Rows, Tally, new_records
from fusestep.testing._floats import BF16, F16, F32, F64, FLOATS
from support.snapshots import refused

SHAPE = (3, 11)


def column(*arrays):
    tensors = _arrays.read("x", list(arrays)).tensors
    tensors.owners.append(arrays)
    return tensors


def verdict(method, *arguments):
    """What both checkers say, which must be the same."""
    verdicts = []
    for checker in (NativeBackend(check_only=True), NumbaBackend(check_only=True)):
        try:
            getattr(checker, method)(Context(), *arguments)
            verdicts.append(None)
        except Refusal as refusal:
            # Only the wording of a bad dtype uses the set of good ones.
            refusal.dtypes *= refusal.status == Status.BAD_DTYPE
            verdicts.append(dataclasses.astuple(refusal))
    assert verdicts[1] == verdicts[0]
    return verdicts[0]


def ones(dtype=F32, shape=SHAPE):
    return np.ones(shape, dtype)


def replacements(x):
    """Arrays that may or may not do in the place of `x`."""
    x = ones() if x is None else x
    yield None
    for dtype in (*FLOATS, np.int16, np.int8, np.uint8):
        yield ones(dtype, x.shape)
    for shape in ((), (0,), (33,), (11, 3), (1, *x.shape), (5, 11)):
        yield ones(x.dtype, shape)
    yield np.broadcast_to(x.copy(), x.shape)
    yield as_strided(x.copy(), x.shape, (0,) * x.ndim)
    yield as_strided(x.copy(), x.shape, (2**60,) * x.ndim)
    yield np.flip(x.copy())


def one_change_at_a_time(arrays):
    for name, x in arrays.items():
        for other in (*replacements(x), *arrays.values()):
            yield {key: column(other if key == name else y) for key, y in arrays.items()}


def step_of(columns, group=None, rate=0.1, count=0, **options):
    groups = Groups([group or Group(0.9, 0.999, 1e-8, 0.01, amsgrad=True)], [0])
    groups.rates[:] = rate
    rows = Rows(groups, column(count) if isinstance(count, np.ndarray) else np.array([count], np.int64))
    options.setdefault("clipping", Clipping())
    return Step(**{"masters": None} | columns, rows=rows, result=new_records(RESULT, 1), **options)


def step_arrays(dtype=F32, master=None, m=F32, v=F32):
    arrays = {"params": ones(dtype), "grads": ones(), "m": ones(m), "v": ones(v), "v_max": ones(v)}
    scales = {f"{name}_scales": ones(np.uint8, 2) if m == np.int8 else None for name in ("m", "v", "v_max")}
    return arrays | {"masters": master and ones(master), "cast_out": ones(F16)} | scales


@pytest.mark.parametrize(
    ("formats", "options"),
    [
        ((F32,), {}),
        ((F64, None, F64, F64), {"zero_grads": True}),
        ((F16, np.float32), {}),
        ((BF16, np.int16), {}),
        ((BF16, np.int8, np.int8, np.uint8), {"compact": True}),
        ((BF16, None, BF16, BF16), {"compact": True}),
    ],
    ids=str,
)
def test_a_step_refuses_the_same_tensors(formats, options):
    verdicts = [verdict("check", step_of(c, **options)) for c in one_change_at_a_time(step_arrays(*formats))]
    expected = {None, Status.MISSING_TENSOR, Status.BAD_DTYPE, Status.SHAPE_MISMATCH}
    assert {v and v[0] for v in verdicts} == expected | {Status.READ_ONLY, Status.OVERLAP, Status.BAD_LAYOUT}


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"group": Group(1.0, 0.9, 0, 0, amsgrad=True)}, "beta1"),
        ({"group": Group(0.9, math.nan, 0, 0, amsgrad=True)}, "beta2"),
        ({"group": Group(0.9, 0.9, -1, 0, amsgrad=True)}, "eps"),
        ({"group": Group(0.9, 0.9, 0, math.inf, amsgrad=True)}, "weight_decay"),
        ({"group": Group(0.9, 0.9, 0, 0)}, "v_max"),
        *(({"rate": rate}, "lr") for rate in (-1, 1e39, math.nan)),
        *(({"count": count}, "steps") for count in (-1, 2**63 - 1)),
        *(({"count": np.array(count, F32)}, "steps") for count in (-1, 0.5, 2.0**63, math.nan)),
        ({"grad_multiplier": 1e39}, "grad_multiplier"),
        ({"known_norm": -1.0}, "known_norm"),
        ({"known_norm": 1.0, "clipping": Clipping(value=1.0)}, "known_norm"),
        ({"clipping": Clipping(None, 1.0, 1.0)}, "flags"),
        ({"clipping": Clipping(value=math.nan)}, "max_value"),
        ({"clipping": Clipping(global_norm=-1.0)}, "max_norm"),
        ({"grad_indices": {0: np.array([0, 2, 1])}}, "grad_indices"),
        ({"grad_indices": {0: np.array([0, 1, 3])}}, "grad_indices"),
        ({"grad_indices": {0: np.array([0, 1, 2])}, "zero_grads": True}, "grad_indices"),
    ],
    ids=str,
)
def test_a_step_refuses_the_same_options(options, field):
    columns = {name: column(x) for name, x in step_arrays().items()}
    assert verdict("check", step_of(columns, **options))[1] == field


@pytest.mark.parametrize(
    ("method", "arrays", "rest"),
    [
        ("norm", [ones()], [None]),
        ("accumulate", [ones(), ones(BF16)], [1.0, False, None]),
        ("clip", [ones()], [Clipping(1.0)]),
        ("scale", [ones()], [0.5]),
        ("cast", [ones(BF16), ones(F16), ones(np.int16), ones(), None, None], []),
        ("cast", [ones(np.int8), ones(BF16), None, ones(np.int8), ones(np.uint8, 2), None], []),
    ],
)
def test_the_other_calls_refuse_the_same_tensors(method, arrays, rest):
    verdicts = [verdict(method, *c.values(), *rest) for c in one_change_at_a_time(dict(enumerate(arrays)))]
    assert None in verdicts and any(verdicts)


def test_the_other_calls_refuse_the_same_options():
    x, y, far = column(ones()), column(ones()), np.array([0, 3, 1])
    assert verdict("accumulate", x, y, 1e39, False, None)[1] == "scale"
    assert verdict("accumulate", column(ones(F64)), y, 1e39, False, None) is None
    assert verdict("accumulate", x, y, 1.0, True, Tally(1))[1] == "terms"
    assert verdict("clip", x, Clipping(1.0, 1.0))[1] == "flags"
    assert verdict("clip", x, Clipping(None, math.nan))[1] == "threshold"
    assert verdict("gather", x, far, y)[0] == verdict("scatter", x, far, y, "add")[0] == Status.BAD_INDEX
    assert verdict("scatter", x, far % 3, column(-0.0 * ones()), "div")[1] == "updates"


def test_totals_that_would_wrap_are_refused():
    for name in ("steps", "skipped_steps", "skips_in_a_row"):
        step = step_of({key: column(x) for key, x in step_arrays().items()})
        step.result[name] = 2**63 - 1
        assert verdict("check", step)[1] == "result"
    for name in ("batches", "terms"):
        getattr(tally := Tally(1), name)[0] = 2**63 - 1
        assert verdict("accumulate", column(ones()), column(ones()), 1.0, False, tally)[1] == name


@st.composite
def views(draw, memory):
    shape = draw(st.lists(st.integers(1, 4), max_size=3))
    strides = [draw(st.sampled_from([4, 8, 12, 16, 20, 48, 64, 6, 0, -4, -16, -48])) for _ in shape]
    return np.ndarray(shape, F32, memory, 512 + 2 * draw(st.integers(0, 100)), strides)


@settings(max_examples=400)
@given(data=st.data(), rows=st.integers(1, 2))
def test_any_views_of_one_buffer_get_the_same_verdict(data, rows):
    memory = np.zeros(2048, np.uint8)
    sums = [data.draw(views(memory)) for _ in range(rows)]
    grads = [np.ndarray(x.shape, F32, memory, 512 + data.draw(st.integers(0, 200)), x.strides) for x in sums]
    verdict("accumulate", column(*sums), column(*grads), 1.0, False, None)


def test_the_columns_of_a_matrix_are_told_apart_without_comparing_pairs():
    matrix = np.full((3, 2, 2000), 2, F32)
    columns = [matrix[..., i] for i in range(matrix.shape[-1])]
    with mock.patch.object(overlap, "_shares_memory", wraps=overlap._shares_memory) as compare:
        fs.clip_by_value_(columns, 1, backend="numba")
        with refused(ValueError, "grads[2000]", "grads[7]", "overlap", unchanged=matrix):
            fs.clip_by_value_([*columns, matrix[1:, 0, 7]], 0.5, backend="numba")
    assert (matrix == 1).all() and compare.call_count == 1


def test_a_search_that_gives_up_refuses():
    memory = np.zeros(2**22, F32)
    a, b = (
        as_strided(memory[i:], (9, 9, 9), s)
        for i, s in enumerate([(36_676, 4_004, 404), (40_012, 3_908, 388)])
    )
    with mock.patch.object(overlap, "_MAX_TRIES", 1), refused(ValueError, "may overlap"):
        fs.clip_by_value_([a, b], 1, backend="numba")
