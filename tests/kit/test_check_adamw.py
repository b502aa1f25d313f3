"""`check_adamw` accepts every correct AdamW, and names each planted fault with a small case that runs."""

import ctypes
import functools
import itertools
import platform
import re

import jax
import numpy as np
import pytest
import torch
from hypothesis import settings

from examples import check_a_kernel as example
from fusestep.testing import Layout, adamw_bounds, assert_within, check_adamw
from fusestep.testing._adamw_subject import CHOICES, AdamWSubject
from fusestep.testing._bounds import roundoff
from fusestep.testing._cases import Cases
from fusestep.testing._floats import F32, F64, FINITE_FLAVOURS, WIDE
from kit.reports import assert_report, report_of, run_program
from support import planted
from support.planted import FAULTS, kernel

# 2, or 40 under --hypothesis-profile=thorough.
SEEDS = settings().max_examples // 50


report_on = functools.partial(report_of, check_adamw)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named_and_reproduced_in_a_small_case(fault):
    make, broken, mistake, size = FAULTS[fault]
    first = list(FAULTS).index(fault) * SEEDS
    for seed in range(first, first + SEEDS):
        # With no random case, so that none is caught by luck.
        report = report_on(update := make(), seed=seed, examples=0)
        assert assert_report(report, broken, mistake, "update", kernel, update)["p"].size <= size


def test_a_report_gives_the_element_the_expected_value_and_the_bound():
    report = report_on(FAULTS["only 1,024 elements"][0]())
    line = re.search(r"m\[1024\] was 0.0 and became 0.0; expected (\S+) within (\S+)\. .* 1 of 1025", report)
    assert float(line[1]) == 1 - 0.9 and float(line[2]) == pytest.approx(4 * roundoff(F32), rel=0.01)
    assert "step=1, lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01" in report


def test_a_finding_spells_an_infinity_without_numpys_prefix():
    assert "became -inf;" in report_on(planted.then(lambda p, g, m, v: m.fill(-np.inf))())


@pytest.mark.parametrize("setting", ["flushing", "rounding"])
def test_a_kernel_that_leaves_another_floating_point_mode_is_caught(setting):
    # FE_UPWARD, and 0 for the default.
    upward = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]
    libm = ctypes.CDLL("libm.so.6")
    switch = torch.set_flush_denormal if setting == "flushing" else lambda on: libm.fesetround(upward * on)
    try:
        assert "floating-point mode" in report_on(planted.then(lambda *_: switch(True))())
    finally:
        switch(False)


def test_few_of_the_elements_that_are_tried_may_be_anything():
    """An infinite bound passes any result."""
    cases = Cases(AdamWSubject(F32, F32), seed=0)
    tried = [case for case in cases.enumerated([], finite=True) if case.arrays["p"].size]
    free = [np.isinf(case.expected()["p"].error).mean() for case in tried]
    assert max(free) < 1 and np.mean(free) < 0.05


def test_a_seed_decides_every_call():
    def calls(seed):
        seen = []

        def record(*arrays, **options):
            seen.append(([(x.tobytes(), x.strides, x.ctypes.data % 64) for x in arrays], options))
            kernel(*arrays, **options)

        check_adamw(record, layouts=[], examples=20, seed=seed)
        return seen

    assert calls(0) == calls(0) != calls(1)


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        ("eps before the correction", {"eps_style": "keras"}),
        ("NaN hidden", {"finite": True}),
        ("stride of p", {"layouts": "contiguous"}),
        ("alignment", {"layouts": [Layout()]}),
    ],
)
def test_the_option_that_a_report_suggests_accepts_the_kernel(fault, options):
    check_adamw(FAULTS[fault][0](), examples=10 * SEEDS, **options)


def test_other_options_find_other_faults():
    def in_float32(p, g, m, v, **options):
        kernel(*(narrow := [x.astype(F32) for x in (p, g, m, v)]), **options)
        p[...], _, m[...], v[...] = narrow

    forwards = planted.with_arrays(
        lambda p, g, m, v: (p, g[::-1] if g.ndim == 1 and g.strides[0] < 0 else g, m, v)
    )
    assert "computed or stored in float32" in report_on(in_float32, dtype=F64)
    assert re.search(r'layouts="strided".*steps=\(-1,\)', report_on(forwards(), layouts="any"), re.DOTALL)
    report = report_on(kernel, eps_style="keras")
    assert "eps_style='torch'" in report
    run_program(report, update=FAULTS["eps before the correction"][0]())


def test_the_example_passes_pytorch_and_optax_and_names_the_fault(capsys):
    example.main()
    output = capsys.readouterr().out
    assert output.startswith("PyTorch passes.\noptax passes.\nThe faulty kernel fails.")
    assert "Likely mistake: eps is inside the square root." in output


# The fused one ignores strides.
@pytest.mark.parametrize(("kind", "layouts"), [("foreach", "strided"), ("fused", "contiguous")])
def test_pytorchs_other_implementations_pass(kind, layouts):
    update = functools.partial(example.pytorch_update, **{kind: True})
    check_adamw(update, layouts=layouts, examples=10 * SEEDS)


def optax_with_python_scalars(p, g, m, v, **options):
    """Outside `jit`, 1 - beta is taken in float64, but beta^t is not."""
    with jax.disable_jit():
        example.optax_update(p, g, m, v, **options)


def arrangement(average, scalars, flush):
    """The same mathematics with every operation, the scalars' too, in the arrays' dtype."""

    def update(p, g, m, v, *, step, lr, betas, eps, weight_decay):
        def z(x):
            return np.where(flush & (abs(x) < np.finfo(p.dtype).tiny), 0, x)

        lr, b1, b2, eps, decay = map(p.dtype.type, (lr, *betas, eps, weight_decay))
        first, second = (1 - b ** p.dtype.type(step) for b in (b1, b2))
        for old, new, b in ((m, z(g), b1), (v, z(z(g) * z(g)), b2)):
            old[...] = z(average(z, z(old), new, b))
        if scalars == "folded":
            root = np.sqrt(second)
            move = z(z(lr * root * (1 / first) * m) * z(1 / (np.sqrt(v) + eps * root)))
            p[...] = z(z(z(p) - z(lr * decay * z(p))) - move)
        else:
            direction = z(m * (1 / first) * z(1 / (np.sqrt(v * (1 / second)) + eps)))
            p[...] = z(z(p) - z(lr * z(direction + z(decay * z(p)))))

    return update


AVERAGES = {
    "sum": lambda z, old, new, b: z(b * old) + z((1 - b) * new),
    "from old": lambda z, old, new, b: old + z((1 - b) * z(new - old)),
    "from new": lambda z, old, new, b: new + z(b * z(old - new)),
}
CORRECT = {
    "pytorch": example.pytorch_update,
    "pytorch, fused": functools.partial(example.pytorch_update, fused=True),
    "pytorch, foreach": functools.partial(example.pytorch_update, foreach=True),
    "optax": example.optax_update,
    "optax, eager": optax_with_python_scalars,
} | {
    f"{name}, {scalars}, {flush=}": arrangement(AVERAGES[name], scalars, flush)
    for name, scalars, flush in itertools.product(AVERAGES, ("folded", "apart"), (False, True))
}


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@np.errstate(all="ignore")
def test_the_bounds_hold_for_every_arrangement_on_awkward_values(dtype):
    cases, rng = Cases(AdamWSubject(dtype, dtype), seed=0), np.random.default_rng(0)
    with jax.enable_x64(dtype == F64):
        for _ in range(10 * SEEDS):
            case = cases.make((4096,), *rng.choice([*FINITE_FLAVOURS, "zero"], 3))
            case = case.with_scalars(**{name: rng.choice(each).item() for name, each in CHOICES.items()})
            options = case.subject.keywords(case.scalars)
            expected = adamw_bounds(*case.arrays.values(), **options)
            for name, update in CORRECT.items():
                p, g, m, v = (x.copy() for x in case.arrays.values())
                update(p, g, m, v, **options)
                for label, actual, bounded in zip("pmv", (p, m, v), expected, strict=True):
                    assert_within(actual, bounded, f"{label} from {name} at {options}")


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_the_bounds_are_a_few_times_the_errors_that_correct_kernels_make(dtype):
    case = Cases(AdamWSubject(dtype, dtype), seed=0).make((10**4,))
    options = case.subject.keywords(case.scalars)
    expected, used = case.expected(), dict.fromkeys("pmv", 0)
    for update in (arrangement(average, "folded", False) for average in AVERAGES.values()):
        arrays = {name: x.copy() for name, x in case.arrays.items()}
        update(*arrays.values(), **options)
        for name, (value, error) in expected.items():
            used[name] = max(used[name], np.max(abs(arrays[name] - value) / error))
    assert min(used.values()) > 1 / 8, used
