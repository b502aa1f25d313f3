"""`fusestep.numba`, called from compiled code."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from numba import njit
from numba.core.errors import TypingError

import fusestep as fs
from fusestep.kernels.library import ffi
from fusestep.numba import accumulate, adamw_update, sum_squares
from fusestep.testing import assert_guards_intact, assert_same_bits, place
from fusestep.testing._floats import F32, F64, FLAVOURS, values
from support.children import output_of, python
from support.snapshots import refused

LENGTHS = [*range(67), 2**16 - 1, 2**17 + 33]
OPTIONS = {"lr": 0.3, "betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.2, "grad_multiplier": -1 / 3}


@njit
def with_defaults(p, g, m, v, step):
    adamw_update(p, g, m, v, step=step)


# The caller's fast-math must not reach the kernels.
@njit(fastmath=True)
def with_options(p, g, m, v, v_max, step, lr, betas, eps, weight_decay, grad_multiplier, eps_style):
    adamw_update(p, g, m, v, step, lr, betas, eps, weight_decay, eps_style, v_max, grad_multiplier)


@njit
def measure_and_add(total, grad, scale, overwrite):
    return sum_squares(grad), accumulate(total, grad, scale=scale, overwrite=overwrite)


def arrays(length, dtypes, flavour="ordinary"):
    rng = np.random.default_rng(length)
    return [place(values(rng, length, dtype, flavour)) for dtype in dtypes]


def assert_all_same(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        assert_same_bits(x, y)
        assert_guards_intact(x)


def test_an_update_with_the_defaults_has_the_bits_of_the_function():
    for length in LENGTHS:
        actual, expected = (arrays(length, [F32] * 4, FLAVOURS[length % len(FLAVOURS)]) for _ in range(2))
        with_defaults(*actual, 3)
        fs.adamw_update(*expected, step=3)
        assert_all_same(actual, expected)


@pytest.mark.parametrize("run", [with_options, with_options.py_func], ids=["compiled", "from Python"])
@pytest.mark.parametrize("eps_style", ["torch", "keras"])
def test_an_update_with_every_option_has_the_bits_of_the_function(run, eps_style):
    actual, expected = (arrays(999, [F64, F32, F64, F64, F64]) for _ in range(2))
    run(*actual, 2, **OPTIONS, eps_style=eps_style)
    fs.adamw_update(*expected[:4], v_max=expected[4], step=2, **OPTIONS, eps_style=eps_style)
    assert_all_same(actual, expected)


@pytest.mark.parametrize("run", [measure_and_add, measure_and_add.py_func], ids=["compiled", "from Python"])
@pytest.mark.parametrize("dtypes", [(F32, F32), (F32, F64)], ids=str)
def test_sums_have_the_bits_of_the_functions(run, dtypes):
    for length in LENGTHS:
        actual, expected = (arrays(length, dtypes) for _ in range(2))
        squares, norm = run(*actual, 0.3, length % 2 == 0)
        assert math.sqrt(squares) == fs.global_norm(expected[1])
        assert norm == fs.accumulate(*expected, scale=0.3, overwrite=length % 2 == 0)
        assert_all_same(actual, expected)


def test_a_caller_that_flushes_subnormals_gets_the_same_bits():
    actual, expected = ([x * F32.type(1e-40) for x in arrays(99, [F32] * 2)] for _ in range(2))
    assert torch.set_flush_denormal(True)
    try:
        measure_and_add(*actual, 0.3, False)
    finally:
        torch.set_flush_denormal(False)
    fs.accumulate(*expected, scale=0.3)
    assert_same_bits(actual[0], expected[0])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("step", 0),
        ("lr", -1.0),
        ("betas", (0.9, 1.0)),
        ("eps", math.nan),
        ("eps", 1e-200),
        ("weight_decay", math.inf),
        ("grad_multiplier", math.nan),
        ("eps_style", "jax"),
    ],
)
def test_a_bad_option_is_named_and_nothing_is_written(name, value):
    tensors = arrays(40, [F64, F32, F64, F64, F64])
    with refused(ValueError, f"{name} must", unchanged=tensors):
        with_options(*tensors, **OPTIONS | {"step": 1, "eps_style": "torch", name: value})


def test_arrays_that_do_not_fit_are_named_and_nothing_is_written():
    p, g, m, v = tensors = arrays(40, [F32] * 4)
    with refused(ValueError, "v must have the shape of param", unchanged=tensors):
        with_defaults(p, g, m, v[1:], 1)
    with refused(ValueError, "m overlaps", unchanged=tensors):
        with_defaults(p[:20], g[:20], p[19:39], v[:20], 1)
    with refused(ValueError, "v overlaps", unchanged=tensors):
        with_defaults(p[:20], g[19:39], m[:20], g[:20], 1)
    with refused(ValueError, "grad overlaps", unchanged=tensors):
        measure_and_add(p, p, 1.0, False)
    with refused(ValueError, "scale must be finite", unchanged=tensors):
        measure_and_add(p, g, 1e39, False)
    with_defaults(p[:20], g[:20], p[20:], v[:20], 1)


def test_arrays_must_be_contiguous_in_one_order():
    @njit("float64(float32[:, :], float32[:, :])")
    def add(total, grad):
        return accumulate(total, grad)

    total, grad = np.zeros((4, 4), F32), np.arange(16, dtype=F32).reshape(4, 4)
    with refused(ValueError, "total must be contiguous", unchanged=total):
        add(total[:, ::2], grad[:, ::2])
    with refused(ValueError, "grad must be contiguous, in the order of total", unchanged=total):
        add(total, grad.T)
    add(total.T, grad.T)
    assert_same_bits(total, grad)


@pytest.mark.parametrize(
    ("position", "value", "words"),
    [
        (0, np.broadcast_to(F32.type(1), 3), "param is read-only"),
        (1, np.ones(3, int), "grad must be one float32 or float64 array"),
        (2, np.ones(3, F64), "m has dtype float64, but must be float32"),
        (3, (np.ones(3, F32),), "v must be one float32 or float64 array"),
        (4, 1.0, "step must be an integer"),
    ],
)
def test_a_wrong_type_is_named_while_compiling(position, value, words):
    arguments = [*arrays(3, [F32] * 4), 1]
    arguments[position] = value
    with refused(TypingError, words):
        with_defaults(*arguments)


def test_nothing_private_of_ours_shows_in_the_module():
    shown = {name: x for name, x in vars(fs.numba).items() if not name.startswith("_")}
    ours = [name for name, x in shown.items() if getattr(x, "__module__", "").startswith("fusestep")]
    assert sorted(ours) == fs.numba.__all__


def test_a_cached_function_finds_todays_library_or_else_says_that_it_is_stale(tmp_path):
    (tmp_path / "user.py").write_text(
        "import numba, fusestep\n"
        "@numba.njit(cache=True)\n"
        "def measure(x):\n"
        "    return fusestep.numba.sum_squares(x)\n"
    )
    code = "from user import measure; print(measure(np.full(33, 2.0)), len(measure.stats.cache_hits))"
    assert output_of("import fusestep.numba; " + code, PYTHONPATH=str(tmp_path)) == "132.0 0"
    # Here nothing but the cached code itself imports `fusestep.numba`.
    assert output_of(code, PYTHONPATH=str(tmp_path)) == "132.0 1"
    other_version = "import numpy as np, fusestep.numba; vars(fusestep.numba._calls.capsules).clear(); "
    child = python("-c", other_version + code, PYTHONPATH=str(tmp_path))
    assert re.search("RuntimeError: .*another version of fusestep", child.stderr), child.stderr


def test_every_refusal_of_the_c_calls_has_its_words():
    refusals = set(ffi.typeof("fs_numba_refusal").relements) - {"FS_NUMBA_OK"}
    assert {f"FS_NUMBA_{name}" for name in fs.numba._calls._REFUSALS} == refusals


def test_the_example_learns():
    child = python(Path(__file__).parents[2] / "examples" / "train_in_numba.py")
    assert child.returncode == 0, child.stderr
    first, last, accuracy = map(float, re.findall(r"\d+\.\d+", child.stdout))
    assert first == pytest.approx(math.log(5), abs=1e-3) and last < first / 5 and accuracy > 95
