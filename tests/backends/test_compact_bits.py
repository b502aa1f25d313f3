"""A compact step is the full-precision step from the decoded state, rounded as the specification says."""

import numpy as np
import pytest

import fusestep as fs
from fusestep.kernels.reference import compact as spec
from fusestep.testing import assert_guards_intact, assert_same_bits, place
from fusestep.testing._floats import BF16, F16, F32, F64, values, wide
from fusestep.testing._layouts import NAMED
from support.backends import threads
from support.compact import FORMATS, contents, keywords

SHAPES = [(), (0, 3), (31,), (33,), (7, 5, 9), (19, 70)]
SEED = 2**63 + 2**31 + 5
OPTIONS = [
    (BF16, {}),
    (F32, {"clip_global_norm": 0.5, "amsgrad": True}),
    (F16, {"clip_value": 0.7}),
    (F64, {"clip_tensor_norm": 2.0, "lr": 0.0}),
]


def gradient(rng, shape, dtype):
    """Wide enough in range that blocks lose some elements, and with zeros."""
    x = rng.standard_normal(shape) * 2.0 ** rng.integers(-22, 3, shape) * (rng.random(shape) < 0.8)
    return np.array(x).astype(dtype)


def rounded_moment(kind, exact, noise, bits):
    if bits == 8:
        codes, scales = spec.encode(wide(exact), noise, np.dtype(np.int8 if kind == "m" else np.uint8))
        return {kind: codes, f"{kind}_scales": scales}
    return {kind: spec.to_bfloat16(wide(exact), noise, BF16).view(np.int16) if bits == 16 else exact}


def rounded_weight(exact, noise, bits):
    if bits == 24:
        return dict(
            zip(("param", "residual"), spec.split_short_master(wide(exact), noise, BF16), strict=True)
        )
    return {"param": spec.to_bfloat16(wide(exact), noise, BF16)}


def check_step(opt, params, grads, master_bits, moment_bits, options):
    twins = [param.copy() for param in params]
    full = fs.AdamW(twins, **options)
    full.load_state_dict(opt.state_dict())
    full.step(grads)
    opt.step(grads)

    state, exact = opt.state_dict(), full.state_dict()
    for row, (param, master) in enumerate(zip(params, full.master_weights(), strict=True)):
        noise = spec.noise(spec.noise_key(SEED, row, opt.steps), 0, param.shape)
        if master_bits < 32:
            expected = rounded_weight(master, noise, master_bits) if opt.lr else {"param": twins[row]}
        else:
            expected = {"param": twins[row]}
            assert_same_bits(opt.master_weights()[row], master)
        for kind in ("m", "v", "v_max")[: 2 + options.get("amsgrad", False)]:
            moment = exact[f"{kind}/{row}"]
            if moment_bits == 8:
                second = exact[f"v/{row}"] if kind == "m" else moment
                moment = spec.without_outliers(wide(exact[f"m/{row}"]), wide(second))[kind != "m"]
            expected |= rounded_moment(kind, moment, noise, moment_bits)
        for kind, array in expected.items():
            assert_same_bits(param if kind == "param" else state[f"{kind}/{row}"], array, f"{kind}/{row}")


@pytest.mark.parametrize(("dtype", "master_bits", "moment_bits"), FORMATS, ids=str)
def test_a_step_has_the_specified_bits(compiled_backend, dtype, master_bits, moment_bits):
    rng = np.random.default_rng(0)
    for grad_dtype, options in OPTIONS:
        params = [values(rng, shape, dtype) for shape in SHAPES]
        bits = keywords(master_bits, moment_bits)
        opt = fs.AdamW(params, **bits, **options, seed=SEED, backend=compiled_backend)
        for _ in range(3):
            grads = [gradient(rng, shape, grad_dtype) for shape in SHAPES]
            check_step(opt, params, grads, master_bits, moment_bits, options)


@pytest.mark.parametrize("flavour", ["any exponent", "edges", "non-finite"])
@pytest.mark.parametrize(("master_bits", "moment_bits"), [(24, 8), (16, 16)])
@np.errstate(all="ignore")
def test_extreme_values_have_the_specified_bits(compiled_backend, flavour, master_bits, moment_bits):
    rng = np.random.default_rng(1)
    # With this eps, a subnormal moment is lost in the weight's update whether it is flushed or not.
    options = {"amsgrad": True, "eps": 1e-3}
    param = np.where(rng.random(2000) < 0.9, values(rng, 2000, BF16), values(rng, 2000, BF16, "non-finite"))
    opt = fs.AdamW(
        [param], **keywords(master_bits, moment_bits), **options, seed=SEED, backend=compiled_backend
    )
    for _ in range(3):
        check_step(opt, [param], [values(rng, 2000, F32, flavour)], master_bits, moment_bits, options)


@np.errstate(all="ignore")
def test_blocks_with_outliers_have_the_specified_bits(compiled_backend):
    """From the first block to the last, ever more elements are huge, of every size up to an overflow."""
    rng, length = np.random.default_rng(6), 4011
    param, options = values(rng, length, BF16), {"amsgrad": True, "eps": 1e-3}
    opt = fs.AdamW([param], **keywords(24, 8), **options, seed=SEED, backend=compiled_backend)
    for _ in range(3):
        is_huge = rng.random(length) < np.linspace(0, 1, length) ** 3
        grad = gradient(rng, length, F32) * np.exp2(rng.integers(20, 90, length) * is_huge).astype(F32)
        check_step(opt, [param], [grad], 24, 8, options)


@pytest.mark.parametrize(("dtype", "master_bits", "moment_bits"), FORMATS, ids=str)
def test_the_reference_rounds_with_the_same_noise(dtype, master_bits, moment_bits):
    """Powers of two and short gradients make the moments exact, so float64 arithmetic changes none."""
    rng = np.random.default_rng(2)
    start, grad = values(rng, (9, 70), dtype), rng.integers(-500, 500, (9, 70)).astype(F32)
    states, masters = [], []
    for backend in ("c", "reference"):
        bits = keywords(master_bits, moment_bits)
        opt = fs.AdamW(start.copy(), 2**-7, (0.5, 0.75), amsgrad=True, **bits, seed=3, backend=backend)
        opt.step(grad)
        states.append({key: x.tobytes() for key, x in opt.state_dict().items() if key[0] in "mv"})
        states[-1].pop("master/0", None)
        masters.append(opt.master_weights())
    assert states[0] == states[1]
    if master_bits < 32:
        # Masters that differ by up to 4 float32 ulps part ways where the noise puts a boundary between them.
        assert np.mean(masters[0] != masters[1]) <= 4 / 2 ** (32 - master_bits)


def run(backend, master_bits, moment_bits, shapes, layout="dense", grad_layout="dense"):
    rng = np.random.default_rng(3)
    params = [place(values(rng, shape, BF16), NAMED[layout]) for shape in shapes]
    opt = fs.AdamW(params, amsgrad=True, **keywords(master_bits, moment_bits), backend=backend)
    for _ in range(2):
        opt.step([place(values(rng, shape, BF16), NAMED[grad_layout]) for shape in shapes])
    for param in params:
        assert_guards_intact(param)
    return contents(opt, params)


@pytest.mark.parametrize("bits", [(24, 8), (16, 16)], ids=str)
def test_strides_change_no_bit(backend, bits):
    expected = run(backend, *bits, SHAPES)
    for layout in NAMED:
        assert run(backend, *bits, SHAPES, layout, layout) == expected
        assert run(backend, *bits, SHAPES, "dense", layout) == expected


@pytest.mark.parametrize("bits", [(24, 8), (16, 16)], ids=str)
def test_threads_and_chunks_change_no_bit(compiled_backend, bits):
    shapes = [(401, 499), (70001,)]
    with threads(1):
        expected = run("c", *bits, shapes)
    with threads(3):
        assert run(compiled_backend, *bits, shapes) == expected
        assert run(compiled_backend, *bits, shapes, "transposed") == expected


def test_a_long_tensor_has_the_specified_bits(compiled_backend):
    rng = np.random.default_rng(4)
    params = [values(rng, 140001, BF16)]
    opt = fs.AdamW(params, **keywords(24, 8), seed=SEED, backend=compiled_backend)
    for _ in range(2):
        check_step(opt, params, [gradient(rng, 140001, BF16)], 24, 8, {})


@pytest.mark.parametrize("bits", [(24, 8), (16, 16)], ids=str)
def test_an_accumulated_sum_steps_as_a_gradient_does(backend, bits):
    rng = np.random.default_rng(5)
    start, terms = values(rng, 100, BF16), [rng.integers(-99, 99, 100).astype(BF16) for _ in range(3)]
    results = []
    for accumulates in (True, False):
        params = [start.copy()]
        opt = fs.AdamW(params, **keywords(*bits), clip_global_norm=1.0, backend=backend)
        for term in terms * accumulates:
            opt.accumulate([term])
        opt.step(None if accumulates else [sum(term.astype(F32) for term in terms)], grad_multiplier=1 / 3)
        results.append(contents(opt, params))
    assert results[0] == results[1]
