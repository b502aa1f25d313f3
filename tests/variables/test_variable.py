"""Creation, protocols and bad input, for plain and wrapped variables."""

import copy
import json
import operator
import pickle
import tracemalloc

import numpy as np
import pytest

import fusestep as fs
from fusestep.testing import assert_same_bits
from fusestep.testing._floats import BF16, F16, F32, F64, NARROW
from support.children import output_of
from support.snapshots import refused


def wrapped(value, **options):
    return fs.create_autocast_variable(fs.Variable(value, **options))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (0.5, "float32"),
        ([[1, 0.5]], "float32"),
        ([], "float32"),
        (range(3), "int32"),
        ([1, 2**31], "int64"),
        (True, "bool"),
        (1j, "complex128"),
        (np.float64(0.5), "float64"),
        ([np.ones(2, F16)], "float16"),
        (np.ones(2, ">f8"), "float64"),
        (np.ones((2, 3), np.int64).T, "int64"),
    ],
    ids=repr,
)
def test_python_numbers_get_tensorflows_dtypes_and_arrays_keep_theirs(value, dtype):
    for initial in (value, lambda: value):
        variable = fs.Variable(initial)
        assert (variable.dtype, variable.shape) == (dtype, np.shape(value))
        assert variable.numpy().tolist() == np.asarray(value).tolist()


def test_a_python_float_is_rounded_once():
    just_above_a_tie = 1 + 2.0**-8 + 2.0**-40
    assert fs.Variable(just_above_a_tie, dtype="bfloat16").numpy() == 1 + 2.0**-7
    assert fs.Variable(0.0, dtype=F64).assign(0.1).numpy() == 0.1


@pytest.mark.parametrize("dtype", [F32, np.int8])
def test_the_initial_value_is_copied(dtype):
    variable = fs.Variable(initial := np.ones(2, dtype))
    initial[0] = 5
    variable.assign_add([1, 1])
    assert (variable.numpy().tolist(), initial.tolist()) == ([2, 2], [5, 1])


def test_attributes_are_as_given_and_shared_with_a_wrapper():
    inner = fs.Variable(np.ones((2, 3)), name="w", synchronization="on_read", aggregation="mean")
    for v in (inner, fs.AutoCastVariable(inner), copy.deepcopy(inner), pickle.loads(pickle.dumps(inner))):
        assert isinstance(v, fs.Variable)
        assert (v.name, v.get_shape(), v.ndim, v.size, len(v), v.device) == ("w", (2, 3), 2, 6, 2, "cpu")
        assert v.trainable is False
        assert v.synchronization is fs.VariableSynchronization.ON_READ
        assert v.aggregation is fs.VariableAggregation.MEAN
    plain = fs.Variable(1.0)
    assert (plain.name, plain.trainable, plain.synchronization, plain.aggregation) == (
        "Variable",
        True,
        "auto",
        "none",
    )


@pytest.mark.parametrize(
    ("value", "options", "error", "fragment"),
    [
        (None, {}, TypeError, "NoneType"),
        ("text", {}, TypeError, "str"),
        (np.ma.ones(2), {}, TypeError, "masked"),
        (1.5, {"dtype": "int32"}, TypeError, "without loss"),
        (300, {"dtype": "uint8"}, ValueError, "out of range"),
        (1.0, {"dtype": object}, TypeError, "object"),
        (1.0, {"name": 3}, TypeError, "name"),
        (1.0, {"trainable": "yes"}, TypeError, "trainable"),
        (1.0, {"aggregation": "max"}, ValueError, "only_first_replica"),
        (1.0, {"aggregation": fs.VariableSynchronization.NONE}, ValueError, "VariableAggregation"),
        (1, {"backend": "fast"}, ValueError, "backend"),
    ],
)
def test_a_bad_argument_is_named(value, options, error, fragment):
    with refused(error, fragment):
        fs.Variable(value, **options)


def slices(values, indices=(0,), dense_shape=None):
    return fs.IndexedSlices(values, indices, dense_shape)


BAD_CALLS = {
    "no broadcasting": (F32, lambda v: v.assign_add(1), ValueError, "shape ()"),
    "a float into integers": (np.int32, lambda v: v.assign(v / 2), TypeError, "without loss"),
    "complex into floats": (F32, lambda v: v.assign(v * 1j), TypeError, "without loss"),
    "wrapping around": (np.uint8, lambda v: v.scatter_add(slices(-1)), ValueError, "out of range"),
    "adding booleans": (bool, lambda v: v.assign_add(v), TypeError, "not defined"),
    "ordering complex numbers": (complex, lambda v: v.scatter_min(slices(1)), TypeError, "not defined"),
    "a dense scatter": (F32, lambda v: v.scatter_add(np.ones((3, 2))), TypeError, "IndexedSlices"),
    "another dense_shape": (F32, lambda v: v.scatter_add(slices(1, [0], (4, 2))), ValueError, "dense_shape"),
    "float indices": (F32, lambda v: v.sparse_read([0.0]), TypeError, "integers"),
    "a mask for indices": (F32, lambda v: v.scatter_nd_add([[True]], [[1, 1]]), TypeError, "integers"),
    "a huge index": (F32, lambda v: v.sparse_read(np.uint64([2**64 - 1])), IndexError, "out of range"),
    "too many coordinates": (F32, lambda v: v.gather_nd([[0, 0, 0]]), ValueError, "too few axes"),
    "no coordinates": (F32, lambda v: v.gather_nd(0), ValueError, "last axis"),
    "a divisor that rounds to zero": (F16, lambda v: v.scatter_div(slices(1e-10)), ValueError, "zero"),
    "another batch": (F32, lambda v: v.batch_scatter_update(slices([[1]], [[0]])), ValueError, "batch"),
    "a batched index": (
        F32,
        lambda v: v.batch_scatter_update(slices([[5]] * 3, [[0], [1], [2]])),
        IndexError,
        "2",
    ),
    "a reference": (F32, lambda v: np.asarray(v, copy=False), ValueError, "copy"),
    "NumPy's out": (F32, lambda v: np.add(v, 1, out=v), TypeError, "assign"),
    "NumPy's at": (F32, lambda v: np.add.at(v, 0, 1), TypeError, "assign"),
    "item assignment": (F32, lambda v: v.__setitem__(0, 1), AttributeError, "__setitem__"),
    "a function that works in place": (F32, lambda v: fs.clip_by_value_(v, 0.5), TypeError, "not Variable"),
    "hashing": (F32, hash, TypeError, "unhashable"),
}


@pytest.mark.parametrize(("dtype", "call", "error", "fragment"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_changes_nothing(dtype, call, error, fragment):
    variable = fs.Variable(np.ones((3, 2), dtype))
    with refused(error, fragment, unchanged=variable):
        call(variable)


def test_scalars_convert_like_numbers():
    count, zero = fs.Variable(3), wrapped(0.0)
    assert (int(count), float(count), "abcd"[count], f"{count:02d}") == (3, 3.0, "d", "03")
    assert count and not zero
    assert (count * 2).dtype == np.int32 and count / 2 == 1.5
    assert (zero == "zero") is False
    for call in (len, iter):
        with pytest.raises(TypeError):
            call(zero)
    with refused(ValueError, "too few axes"):
        zero.scatter_add(slices(1))


def test_assignments_return_the_variable_or_a_new_wrapper_and_scatters_the_same():
    plain, wrapper = fs.Variable([1.0]), wrapped([1.0])
    assert plain.assign([2]) is plain and wrapper.scatter_add(slices(1)) is wrapper
    again = wrapper.assign_add([1], use_locking=True, name="ignored")
    assert again is not wrapper and type(again) is fs.AutoCastVariable
    assert again.assign_sub([5], read_value=False) is None and plain.load([7]) is None
    assert (wrapper.numpy(), plain.numpy()) == (-2, 7)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"])
def test_an_augmented_assignment_is_refused_since_it_would_write_nothing(name):
    for variable in fs.Variable([[2.0]]), wrapped([[2.0]]):
        with refused(TypeError, "v.assign", unchanged=variable):
            getattr(operator, f"i{name}")(variable, np.ones((1, 1)))


def test_the_most_negative_integer_divides_toward_zero():
    variable = fs.Variable(np.int8([-128, 127, -7]))
    variable.scatter_div(slices([3, -128, -2, 2], [0, 1, 2, 0]))
    assert variable.numpy().tolist() == [-21, 0, 3]


def test_a_batched_scatter_takes_several_batch_axes_and_trailing_ones():
    rng = np.random.default_rng(0)
    expected, indices, updates = (
        np.zeros((2, 3, 4, 2)),
        rng.integers(0, 4, (2, 3, 5)),
        rng.random((2, 3, 5, 2)),
    )
    variable = fs.Variable(expected).batch_scatter_update(slices(updates, indices))
    for a, b, j in np.ndindex(indices.shape):
        expected[a, b, indices[a, b, j]] = updates[a, b, j]
    assert_same_bits(variable.numpy(), expected)


@pytest.mark.parametrize("dtype", [F32, np.int32])
def test_empty_variables_and_indices_are_ordinary(dtype):
    for shape in ((0, 2), (2, 0)):
        variable = fs.Variable(np.zeros(shape, dtype))
        assert variable.scatter_add(slices(1, [])).sparse_read([]).shape == (0, shape[1])
        assert variable.gather_nd(np.zeros((3, 0), int)).shape == (3, *shape)


def test_slices_become_dense_with_their_duplicates_summed():
    sparse = slices([[1.0, 2], [3, 4]], [2, 2], np.array([3, 2]))
    assert np.asarray(-sparse).tolist() == [[0, 0], [0, 0], [-4, -6]]
    assert json.dumps(sparse.dense_shape) == "[3, 2]" and "dense_shape=(3, 2)" in repr(sparse)
    with refused(ValueError, "dense_shape"):
        np.asarray(slices([1.0]))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_numpy_functions_get_the_read_dtype_and_leave_an_output_its_own(dtype):
    variable, total = wrapped([[1.0001, 2.0]]), np.full((1, 2), 1e-4, F32)
    with fs.enable_auto_cast_variables(dtype):
        read = variable.value()
        for function in (np.exp, np.max, np.transpose, lambda x: np.concatenate([x, x]), lambda x: x[:, [1]]):
            assert_same_bits(function(variable), function(read))
        assert_same_bits(variable @ np.ones((2, 1)), np.array([[3]], dtype))
        assert_same_bits(np.ones(1) @ variable, read[0])
        assert_same_bits(variable * fs.Variable(2.0), read + read)
        total += variable
        assert pickle.loads(pickle.dumps(variable)).numpy()[0, 0] == np.float32(1.0001)
    assert_same_bits(total, np.float32([[1, 2]]) + np.float32(1e-4))


@pytest.mark.parametrize("read", [lambda v: v[5], lambda v: v.sparse_read([5]), lambda v: v.gather_nd([[5]])])
def test_a_partial_read_casts_only_what_it_returns(read):
    variable = wrapped(np.ones((1024, 1024), F32))
    with fs.enable_auto_cast_variables(BF16):
        read(variable)
        tracemalloc.start()
        try:
            assert read(variable).dtype == BF16
            assert tracemalloc.get_traced_memory()[1] < variable.size * BF16.itemsize / 8
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("width", [96, 100, 4128])
def test_a_gather_is_right_where_a_row_straddles_two_chunks(width, compiled_backend):
    rng = np.random.default_rng(0)
    table, rows = rng.standard_normal((50, width), F32), rng.integers(0, 50, 200_000 // width)
    with fs.enable_auto_cast_variables(BF16):
        actual = wrapped(table, backend=compiled_backend).sparse_read(rows)
    assert_same_bits(actual, table[rows].astype(BF16))


def test_reprs_show_what_a_read_gives():
    variable = wrapped([1.0001], name="w")
    with fs.enable_auto_cast_variables("float16"):
        assert repr(variable) == (
            "<AutoCastVariable 'w' shape=(1,) dtype=float32 dtype_to_cast_to=float16, "
            "numpy=array([1.], dtype=float16)>"
        )
        assert variable.true_dtype == F32
    assert f"{fs.Variable(1)}" == "<Variable 'Variable' shape=() dtype=int32, numpy=array(1, dtype=int32)>"


def test_only_float_variables_are_wrapped_and_twice_is_as_once():
    for wrong in (np.ones(2), fs.Variable(1j), fs.Variable(True)):
        with refused(ValueError, "variable"):
            fs.create_autocast_variable(wrong)
    twice = fs.create_autocast_variable(once := wrapped(1.0))
    twice.assign(2)
    assert once == 2 and type(twice) is fs.AutoCastVariable


def test_a_wrapper_remains_an_instance_of_a_subclass_and_finds_its_state():
    class Scaled(fs.Variable):
        def __init__(self, value, scale):
            super().__init__(value)
            self.scale = scale

        def scaled(self):
            return self * self.scale

    wrapper = fs.create_autocast_variable(inner := Scaled(1.0, 3)).assign(2)
    assert isinstance(wrapper, Scaled) and isinstance(wrapper, fs.AutoCastVariable) and inner == 2
    with fs.enable_auto_cast_variables(F16):
        assert_same_bits(wrapper.scaled(), np.float16(6))
        assert_same_bits(inner.scaled(), np.float32(6))


def test_a_scope_ends_with_an_exception_and_refuses_what_it_cannot_cast_to():
    variable = wrapped(1.0)
    with pytest.raises(KeyError), fs.enable_auto_cast_variables(F16):
        raise KeyError
    assert variable.value().dtype == F32
    assert fs.enable_auto_cast_variables(F64)(variable.value)().dtype == F64
    for wrong in ("flaot16", "float8_e4m3fn"):
        with refused(TypeError, wrong):
            fs.enable_auto_cast_variables(wrong)


def test_float32_training_loads_no_other_library():
    code = """
    import sys
    bias = fs.AutoCastVariable(fs.Variable([1.0], name="bias"))
    fs.create_optimizer(0.1, 9, 1).apply_gradients([(bias * 2, bias)])
    print(sorted({"jax", "ml_dtypes", "numba", "safetensors", "torch"} & sys.modules.keys()))
    """
    assert output_of(code) == "[]"
