"""What Python writes for the C library is what the header declares, whichever reader wrote it."""

import contextlib
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusestep as fs
from fusestep import _arrays, testing
from fusestep._arrays import reader
from fusestep._arrays.structure import Structure
from fusestep.kernels import protocol, tables
from fusestep.kernels.library import constant, ffi, load
from fusestep.testing import Layout, place
from fusestep.testing._floats import F32
from support import strategies
from support.problems import assert_same_problem, run_function
from support.producers import Exporter, as_torch
from support.snapshots import refused


@pytest.mark.parametrize("name", ["tensor", "group", "row", "result"])
def test_a_record_is_laid_out_as_its_struct(name):
    record, struct = getattr(tables, name.upper()), ffi.typeof(f"fusestep_{name}")

    def kind(ctype):
        if ctype.kind == "pointer" or ctype.cname.startswith("uint"):
            return "u"
        return "f" if ctype.cname == "double" else "i"

    declared = {key: (np.dtype(f"{kind(f.type)}{ffi.sizeof(f.type)}"), f.offset) for key, f in struct.fields}
    assert (dict(record.fields), record.itemsize) == (declared, ffi.sizeof(struct))


def test_the_constants_are_the_headers():
    def declared(enum, prefix="FUSESTEP_"):
        return {name.removeprefix(prefix): value for name, value in ffi.typeof(enum).relements.items()}

    private = {"MISSING_KERNEL": constant("FS_MISSING_KERNEL")}
    assert {"OK": 0, **protocol.Status.__members__} == declared("fusestep_status") | private
    constants = declared("enum fusestep_dtype") | declared("enum fusestep_group_flags")
    assert {name: getattr(tables, name) for name in constants} == constants
    assert load().FUSESTEP_TENSOR_READ_ONLY == tables.READ_ONLY
    assert all(constants[tables.numpy_dtype(code).name.upper()] == code for code in tables.DTYPE_NAMES)


@contextlib.contextmanager
def native_reader_knowing_no_arrays():
    reader.meet_new_libraries()
    known = reader.known
    types = list(known.ndarray_types), list(known.tensor_types)
    known.ndarray_types = known.tensor_types = [ffi.NULL] * 2
    try:
        yield
    finally:
        known.ndarray_types, known.tensor_types = types


def without_the_native_reader(call):
    with native_reader_knowing_no_arrays():
        return call()


def left_to_python(arrays):
    reader.meet_new_libraries()
    reader.visit((_arrays.blank_column("x", Structure("x", len(arrays))),), (arrays,), True, rows := [])
    return rows


def descriptors(arrays):
    def meaningful(d):
        if 0 in d.shape:
            return d.dtype, d.shape, d.read_only
        return d._replace(strides=[stride for n, stride in zip(d.shape, d.strides, strict=True) if n > 1])

    column = _arrays.read("x", arrays)
    return [column.tensors[i] and meaningful(column.tensors[i]) for i in range(len(arrays))]


@st.composite
def any_array(draw):
    x = draw(testing.tensors())
    forwards = place(x, Layout(draw(st.integers(0, 2)), (draw(st.integers(1, 3)),)))
    return draw(
        st.sampled_from(
            [
                place(x, draw(testing.layouts())),
                draw(strategies.broadcast(x)),
                as_torch(forwards),
                torch.nn.Parameter(as_torch(forwards)),
                as_torch(forwards).expand(2, *x.shape),
                Exporter(forwards),
                np.zeros(x.shape, np.int16),
                torch.zeros(9, dtype=torch.int16)[3:],
                np.ones((1,) * 60, F32),
                None,
            ]
        )
    )


@given(arrays=st.lists(any_array(), max_size=8))
def test_the_native_reader_agrees_with_the_python_readers(arrays):
    assert descriptors(arrays) == without_the_native_reader(lambda: descriptors(arrays))


def test_the_native_reader_takes_ordinary_arrays_and_leaves_the_rest():
    x = np.ones(3, F32)
    arrays = (
        x,
        as_torch(x),
        torch.nn.Parameter(as_torch(x)),
        None,
        Exporter(x),
        np.ma.array(x),
        x.view(np.int32),
    )
    assert left_to_python(arrays) == [4, 5, 6]


def test_the_native_reader_takes_mapped_and_unpickled_arrays_but_not_swapped_ones(tmp_path):
    mapped = np.memmap(tmp_path / "x", F32, "w+", shape=3)
    arrays = (mapped, pickle.loads(pickle.dumps(np.ones(3, F32))), np.ones(3, F32.newbyteorder()))
    assert left_to_python(arrays) == [2]


def test_more_axes_than_the_native_reader_has_room_for():
    arrays = [library.ones((1,) * 40 + (2,)) for library in (np, torch) * 20]
    assert descriptors(arrays) == without_the_native_reader(lambda: descriptors(arrays))


@given(problem=strategies.problems(), convert=st.sampled_from([as_torch, lambda x: x]))
def test_a_step_is_the_same_without_the_native_reader(problem, convert):
    fast, slow = problem.placed(), problem.placed()
    run_function(fast.map(convert))
    without_the_native_reader(lambda: run_function(slow.map(convert)))
    assert_same_problem(slow, fast)


@native_reader_knowing_no_arrays()
def test_versions_and_moves_are_tracked_without_the_native_reader():
    opt = fs.AdamW([p := torch.ones(3), np.ones(3)])
    opt.step([torch.ones(3), None])
    assert p._version > 0
    p.data = p.data.clone()
    with refused(ValueError, "params[0]", unchanged=[opt, p]):
        opt.step([torch.ones(3), None])
