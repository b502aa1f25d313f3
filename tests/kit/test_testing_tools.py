"""The tools of fusestep.testing: comparisons that can fail, guards, strategies and arithmetic."""

import math
import operator

import numpy as np
import pytest
from hypothesis import find, given
from hypothesis import strategies as st

import fusestep as fs
from fusestep import testing
from fusestep.testing import (
    Arithmetic,
    Bounded,
    Layout,
    assert_guards_intact,
    assert_same_bits,
    assert_within,
    assert_within_ulps,
    exact,
    place,
)
from fusestep.testing._floats import BF16, F16, F32, F64, FLOATS, every_pattern, values, wide
from fusestep.testing._layouts import NAMED
from support.children import output_of, python
from support.planted import kernel
from support.snapshots import refused


@pytest.mark.parametrize(("actual", "expected"), [(np.nan, 1), (1, np.nan), (np.inf, -np.inf), (np.inf, 1)])
def test_non_finite_values_are_compared_too(actual, expected):
    actual, expected = np.array([actual], F32), np.array([expected], F32)
    with pytest.raises(AssertionError):
        assert_within(actual, Bounded(expected, 1e30))
    with pytest.raises(AssertionError):
        assert_within_ulps(actual, expected, 1)
    with pytest.raises(AssertionError):
        assert_same_bits(actual, expected)


def test_bits_tell_the_zeros_apart_but_not_nans():
    assert_same_bits(np.float32(np.nan), -np.float32(np.nan))
    with pytest.raises(AssertionError):
        assert_same_bits(np.float32(0), -np.float32(0))


def test_ulps_are_counted_across_zero():
    tiny = np.finfo(F32).smallest_subnormal
    assert_within_ulps(tiny, -tiny, 2)
    with pytest.raises(AssertionError):
        assert_within_ulps(tiny, -tiny, 1)


@pytest.mark.parametrize("layout", NAMED)
def test_a_write_beside_an_array_is_caught(layout):
    x = np.arange(12, dtype=F32).reshape(3, 4)
    placed = place(x, NAMED[layout])
    assert_same_bits(placed, x)
    assert_guards_intact(placed)
    np.lib.stride_tricks.as_strided(placed, (4, 5))[-1, -1] = 0
    with pytest.raises(AssertionError, match="overrun"):
        assert_guards_intact(placed)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_neighbours_are_one_ulp_apart_from_infinity_to_infinity(dtype):
    x = every_pattern(dtype)
    ordered = np.unique(wide(x)[~np.isnan(wide(x))]).astype(dtype)
    distances = testing.ulp_distance(ordered, np.full_like(ordered, -np.inf))
    assert distances.tolist() == list(range(ordered.size))


@pytest.mark.parametrize("margin", [0, 5, 1000])
def test_the_margin_does_not_move_the_alignment(margin):
    assert place(np.ones(3), Layout(misalignment=7), margin=margin).ctypes.data % 64 == 7


def test_ulp_distances_of_zeros_nans_and_the_widest_numbers():
    a = np.array([0.0, np.nan, np.nan, 1e308, -np.inf])
    b = np.array([-0.0, -np.nan, np.inf, np.nextafter(1e308, 0), np.inf])
    assert testing.ulp_distance(a, b).tolist() == [0, 0, np.inf, 1, 2 * 0x7FF0 * 2**48]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_awkward_floats_are_exact_and_reach_the_edges(dtype):
    @given(testing.awkward_floats(dtype, finite=True))
    def holds(x):
        assert math.isfinite(x) and float(dtype.type(x)) == x

    holds()
    smallest = float(np.array(1, f"u{dtype.itemsize}").view(dtype))
    assert find(testing.awkward_floats(dtype), lambda x: 0 < x <= smallest) == smallest
    assert math.isnan(find(testing.awkward_floats(dtype), math.isnan))


@given(testing.tensors("float64", (2, 9), finite=True, within=F16))
def test_tensors_keep_to_what_was_asked(x):
    assert (x.dtype, x.shape) == (F64, (2, 9)) and np.isfinite(x.astype(F16)).all()


@given(testing.tensors(F32), testing.hyperparameters())
def test_the_public_reference_is_the_one_behind_the_reference_back_end(x, options):
    arrays = [wide(x), wide(np.flip(x)), wide(x), np.array(abs(wide(x)))]
    expected = testing.adamw_reference(*arrays, **options)
    fs.adamw_update(*arrays, **options, backend="reference")
    for actual, value in zip([arrays[0], *arrays[2:]], expected, strict=True):
        assert_within_ulps(actual, value, 0)


@pytest.mark.parametrize("flavour", ["ordinary", "any exponent", "edges"])
def test_arithmetic_encloses_a_formula_of_the_users_without_warnings(flavour):
    a, b = (values(np.random.default_rng(seed), 10**4, F32, flavour) for seed in (0, 1))
    ops, x, y = Arithmetic(F32), exact(a), exact(b)
    expected = ops.divide(ops.subtract(x, y), ops.sqrt(ops.add(ops.multiply(x, x), ops.multiply(y, y))))
    with np.errstate(all="ignore"):
        actual = (a - b) / np.sqrt(a * a + b * b)
    assert_within(actual, expected)
    # Six roundings, of which the root halves two, and so under five in all.
    with pytest.raises(AssertionError):
        assert_within(actual * F32.type(1 + 10 * 2.0**-24), expected)


@np.errstate(all="ignore")
def test_arithmetic_encloses_what_infinities_make_of_rounding_errors():
    ops, (tiny, huge, one, infinity) = Arithmetic(F32), np.array([1e-30, 1e30, 1, np.inf], F32)
    underflowed = ops.multiply(exact(tiny), exact(tiny))
    assert_within(tiny * tiny * infinity, ops.multiply(underflowed, exact(infinity)))
    assert_within(infinity * (tiny * tiny), ops.multiply(exact(infinity), underflowed))
    lost = ops.subtract(ops.subtract(exact(one), exact(1e-10)), exact(one))
    assert_within(infinity / (one - F32.type(1e-10) - one), ops.divide(exact(infinity), lost))
    overflowed = ops.multiply(exact(huge), exact(huge))
    assert_within(np.nan, ops.clamp(ops.divide(overflowed, overflowed), 0.5))
    with pytest.raises(AssertionError):
        assert_within(np.nan, ops.multiply(exact(infinity), ops.convert(exact(tiny))))


def test_only_an_arithmetic_that_flushes_lets_a_subnormal_be_read_as_zero():
    operands = exact(F32.type(1e-40)), exact(F32.type(1e30))
    assert_within(0, Arithmetic(F32, flush_subnormals=True).multiply(*operands))
    with pytest.raises(AssertionError):
        assert_within(0, Arithmetic(F32).multiply(*operands))


X = np.ones(2, F32)


async def unawaited(*arrays, **options):
    pass


@pytest.mark.parametrize(
    ("call", "error", "fragment"),
    [
        (lambda: testing.check_adamw(None), TypeError, "update"),
        (lambda: testing.check_adamw(kernel, dtype=F16), TypeError, "float32 or float64"),
        (lambda: testing.check_adamw(kernel, dtype=None), TypeError, "dtype"),
        (lambda: testing.check_adamw(kernel, layouts="dense"), ValueError, "contiguous"),
        (lambda: testing.check_adamw(kernel, layouts=Layout()), TypeError, "Layouts, not Layout"),
        (
            lambda: testing.check_adamw(lambda p, g, m, v, t: None),
            TypeError,
            "must take (p, g, m, v, *, step",
        ),
        (lambda: testing.check_adamw(unawaited), TypeError, "finish before it returns"),
        (lambda: testing.check_adamw(kernel, eps_style="jax"), ValueError, "eps_style"),
        (lambda: testing.check_adamw(kernel, examples=-1), ValueError, "examples"),
        (lambda: testing.check_adamw(kernel, seed=0.5), TypeError, "seed"),
        (lambda: testing.adamw_reference(X, X[:1], X, X, step=1), ValueError, "g has shape"),
        (lambda: testing.adamw_reference(X, X, X, X, step=0), ValueError, "step"),
        (lambda: testing.adamw_bounds(X.astype(int), X, X, X, step=1), TypeError, "p must be"),
        (lambda: testing.adamw_bounds(X, X, X, X, step=1, betas=(0.9, 1)), ValueError, "betas"),
        (lambda: testing.adamw_bounds(X, X, X, -X, step=1), ValueError, "v must not be negative"),
        (lambda: Arithmetic(F32).multiply(0.1, exact(X)), TypeError, "exact()"),
        (lambda: Arithmetic(F32).subtract(exact(X), X), TypeError, "exact()"),
        (lambda: Arithmetic(F32).clamp(exact(X), -1), ValueError, "limit"),
        (lambda: place(X, Layout(steps=2)), TypeError, "steps"),
        (lambda: testing.ulp_distance(X, wide(X)), ValueError, "float64"),
        (lambda: testing.tensors(int), TypeError, "dtype"),
        (lambda: assert_within_ulps(X, X, math.nan), ValueError, "ulps"),
        (lambda: assert_within(X, X), TypeError, "Bounded"),
        (lambda: assert_guards_intact(X), ValueError, "place"),
        (lambda: place(X, Layout(steps=(0,))), ValueError, "steps"),
    ],
)
def test_bad_input_is_refused_in_words(call, error, fragment):
    with refused(error, fragment):
        call()


def test_only_the_listed_names_are_public_and_each_is_documented():
    assert {name for name in dir(testing) if not name.startswith("_")} == set(testing.__all__)
    assert all(getattr(testing, name).__doc__ for name in testing.__all__)


def test_the_kit_needs_no_framework_or_assert_statement_and_leaves_no_trace(tmp_path):
    code = """
        import os, pickle, random, sys
        os.chdir(sys.argv[1])
        sys.modules.update(dict.fromkeys(["pytest", "torch", "jax", "numba"]))
        from hypothesis import settings

        def state():
            return settings().show_changed(), random.getstate(), pickle.dumps(np.random.get_state())

        before = state()
        try:
            fs.testing.check_adamw(lambda *arrays, **options: None)
        except AssertionError as error:
            print("not updated in place" in str(error), state() == before, os.listdir())
    """
    assert output_of(code, tmp_path, PYTHONOPTIMIZE="1", PYTHONWARNINGS="error") == "True True []"


def test_only_the_strategies_need_hypothesis_and_they_say_what_to_install():
    code = "import sys; sys.modules['hypothesis'] = None; from fusestep.testing import _command, check_adamw"
    child = python("-c", code + "; print('imported'); from fusestep.testing import tensors")
    message = "fusestep.testing.tensors needs Hypothesis: pip install 'fusestep[testing]'\n"
    assert child.stdout == "imported\n"
    assert child.stderr.endswith(message) and child.stderr.count("Traceback") == 1
    assert not hasattr(testing, "tensor")


@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul, operator.lt, operator.ge])
@pytest.mark.parametrize("other", [exact(2.0), 2, np.ones(2), np.float32(2)], ids=lambda x: type(x).__name__)
def test_a_bounded_is_not_joined_repeated_or_broadcast_as_a_tuple(operation, other):
    for operands in ((exact(1.0), other), (other, exact(1.0))):
        with pytest.raises(TypeError, match="Bounded"):
            operation(*operands)


@given(st.data(), st.sampled_from([(0, None), (None, -0.3), (0.1, 0.11), (-1e30, 1e30)]))
def test_the_strategies_keep_to_their_ranges(data, ends):
    limits = {"min_value": ends[0], "max_value": ends[1]}
    x = data.draw(
        testing.tensors(shape=testing.shapes(min_dims=2, max_dims=3, min_side=2, max_side=4), **limits)
    )
    assert x.ndim in (2, 3) and set(x.shape) <= {2, 3, 4}
    numbers = np.append(x.astype(np.float64), data.draw(testing.awkward_floats(x.dtype, **limits)))
    assert np.isfinite(numbers).all()
    assert ends[0] is None or numbers.min() >= ends[0]
    assert ends[1] is None or numbers.max() <= ends[1]
    drawn = data.draw(testing.hyperparameters(step=(5, 9), lr=(1e-4, 1e-3), beta2=(0.9, 0.9)))
    assert 5 <= drawn["step"] <= 9 and 1e-4 <= drawn["lr"] <= 1e-3 and drawn["betas"][1] == 0.9


@pytest.mark.parametrize(
    "make",
    [
        lambda: testing.tensors(min_value=2, max_value=1),
        lambda: testing.awkward_floats(F16, min_value=1.0001, max_value=1.0002),
        lambda: testing.shapes(min_dims=3, max_dims=2),
        lambda: testing.hyperparameters(beta1=(0.5, 1)),
        lambda: testing.hyperparameters(lr=(1, 0)),
    ],
)
def test_an_empty_or_invalid_range_is_refused(make):
    with pytest.raises(ValueError, match=r"must be|no finite"):
        make()
