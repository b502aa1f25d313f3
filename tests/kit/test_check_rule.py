"""`check_rule` and 16-bit parameters: correct kernels pass, and each planted fault is named."""

import functools

import jax
import numpy as np
import optax
import pytest
import torch

import fusestep as fs
from fusestep.testing import check_adamw, check_rule, rule_bounds
from fusestep.testing._floats import BF16, F16, F32
from kit.reports import assert_report, report_of
from support import planted

VALUES, LION, SGD = "within rounding error", {"weight_decay": 0.3}, {"momentum": 0.9, "dampening": 0.25}


def lion(p, g, m, *, step, lr, betas, weight_decay, fault=None):
    new_m = betas[1] * m + (1 - betas[1]) * g
    mixed = betas[0] * (new_m if fault == "new m" else m) + (1 - betas[0]) * g
    direction = np.copysign(1, mixed) if fault == "sign bit" else np.sign(mixed)
    p[...], m[...] = p - lr * (direction + weight_decay * p), new_m


def sgd(p, g, b, *, step, lr, momentum, dampening, weight_decay, nesterov, fault=None):
    g = g if fault == "decoupled" else g + weight_decay * p
    b[...] = g if step == 1 and fault != "damped at first" else momentum * b + (1 - dampening) * g
    p[...] = p * (1 - lr * weight_decay * (fault == "decoupled")) - lr * b


def changed(kernel, change):
    return lambda *arrays, **options: kernel(*arrays, **options | change(**options))


def on_arrays(change):
    return lambda *arrays, **options: lion(*change(*arrays), **options)


def scratching(p, g, m, **options):
    lion(p, g, m, **options)
    g *= 0.5


# The kernel, its rule, the broken property, the mistake and the elements that are left after shrinking.
FAULTS = {
    "sign bit": (functools.partial(lion, fault="sign bit"), lion, VALUES, "an idle weight", 1),
    "new m": (functools.partial(lion, fault="new m"), lion, VALUES, "m is updated first", 1),
    "swapped": (
        changed(lion, lambda betas, **_: {"betas": betas[::-1]}),
        lion,
        VALUES,
        "betas are swapped",
        1,
    ),
    "one beta": (
        changed(lion, lambda betas, **_: {"betas": betas[:1] * 2}),
        lion,
        VALUES,
        "betas[0] is used in place of betas[1]",
        1,
    ),
    "no decay": (changed(lion, lambda **_: {"weight_decay": 0}), lion, VALUES, "weight decay is left out", 1),
    "climbs": (changed(lion, lambda lr, **_: {"lr": -lr}), lion, VALUES, "the update has the wrong sign", 1),
    "long rate": (changed(lion, lambda lr, **_: {"lr": lr * 1.0001}), lion, VALUES, None, 1),
    "copy": (on_arrays(lambda p, g, m: (p, g, m.copy())), lion, VALUES, "m is not updated in place", 1),
    "tail": (
        on_arrays(lambda *arrays: [x[: len(x) // 4 * 4 or None] if x.ndim == 1 else x for x in arrays]),
        lion,
        VALUES,
        "the tail is skipped",
        5,
    ),
    "scratch": (scratching, lion, "gradient must not", "scratch", 1),
    "damped at first": (functools.partial(sgd, fault="damped at first"), sgd, VALUES, "step 1 apart", 1),
    "decoupled": (functools.partial(sgd, fault="decoupled"), sgd, VALUES, "decay is decoupled", 1),
    "undamped": (changed(sgd, lambda **_: {"dampening": 0}), sgd, VALUES, "dampening is left out", 1),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named_and_reproduced_in_a_small_case(fault):
    wrong, right, broken, mistake, size = FAULTS[fault]
    rule, hyper = (fs.rules.lion, LION) if right is lion else (fs.rules.sgd, SGD | LION)
    report = report_of(check_rule, lambda *a, **k: wrong(*a, **k), rule, hyper=hyper, examples=0)
    assert assert_report(report, broken, mistake, "update", right, wrong, rule=rule)["p"].size <= size


def in_pytorch(cls, keys):
    def update(p, g, *state, step, **options):
        param = torch.from_numpy(p)
        param.grad, optimizer = torch.from_numpy(g), cls([param], **options)
        optimizer.state[param] = dict(zip(keys, map(torch.from_numpy, state), strict=False))
        optimizer.state[param]["step"] = torch.tensor(step - 1.0, dtype=torch.float64)
        if cls is torch.optim.SGD and step == 1:
            optimizer.state[param]["momentum_buffer"] = None
        optimizer.step()
        for key, x in zip(keys, state, strict=False):
            x[...] = optimizer.state[param][key]

    return update


@pytest.mark.parametrize(
    ("cls", "rule", "keys", "hyper"),
    [
        (
            torch.optim.SGD,
            fs.rules.sgd,
            ["momentum_buffer"],
            [{}, SGD | LION, {"momentum": 0.5, "nesterov": True}],
        ),
        (
            torch.optim.Adam,
            fs.rules.adam,
            ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"],
            LION | {"amsgrad": True},
        ),
        (torch.optim.Adagrad, fs.rules.adagrad, ["sum"], LION),
    ],
)
def test_pytorchs_optimizers_pass(cls, rule, keys, hyper):
    check_rule(in_pytorch(cls, keys), rule, hyper=hyper, layouts=[], examples=10)


def test_optaxs_lion_passes():
    @jax.jit
    def stepped(p, g, m, lr):
        tx = optax.lion(lr, **LION)
        updates, state = tx.update(g, optax.tree.set(tx.init(p), mu=m), p)
        return optax.apply_updates(p, updates), optax.tree.get(state, "mu")

    def update(p, g, m, *, step, lr, weight_decay):
        # In pieces of one length, so that JAX compiles once.
        for start in range(0, p.size, 2**12):
            piece = slice(start, start + 2**12)
            new = stepped(*(np.resize(x.flat[piece], 2**12) for x in (p, g, m)), lr)
            p.flat[piece], m.flat[piece] = map(np.asarray, new)

    check_rule(update, fs.rules.lion, hyper=LION, examples=20)


def test_a_sign_or_a_choice_may_tip_only_within_rounding():
    @fs.rules.define(chosen="signed")
    def rule(p, g, chosen):
        return np.sign(0.1 * p - g), np.where(0.1 * p > g, 5.0, 2.0)

    p, g = np.float32([[1, 1, 0], [0.1, 0.1001, 0]])
    signs, choices = rule_bounds(rule, p, g, p, step=1, lr=0.1)
    assert (signs.error.tolist(), choices.error.tolist()) == ([2, 0, 0], [pytest.approx(3), 0, 0])


def test_a_choice_that_may_tip_to_a_tiny_negative_number_proves_no_sign():
    @fs.rules.define()
    def rule(p, g):
        return np.sign(np.where(0.1 * p > 0.1, 2.5, g))

    ((value, error),) = rule_bounds(rule, np.float32(1 + 2**-23), np.float32(-1e-30), step=1, lr=0.1)
    assert (value, error) == (1, 2)


def test_the_bounds_are_a_few_times_the_errors_that_a_correct_kernel_makes():
    arrays = np.random.default_rng(0).standard_normal((3, 10**4), F32)
    options = {"step": 3, "lr": 0.1, "nesterov": False, **SGD, **LION}
    expected = rule_bounds(fs.rules.sgd, *arrays, **options)
    sgd(*arrays, **options)
    for actual, (value, error) in zip(arrays[::2], expected, strict=True):
        assert 1 / 16 < np.max(abs(actual - value) / error) <= 1


def test_a_kernel_gets_the_hyper_parameters_that_it_names_and_none_for_a_needless_state():
    def update(p, g, buffer, *, step, lr, weight_decay):
        assert buffer is None and weight_decay == 0
        p -= lr * g

    check_rule(update, fs.rules.sgd, layouts=[], examples=0)
    with pytest.raises(TypeError, match=r"must take \(p, g, momentum_buffer, \*, step, lr, momentum"):
        check_rule(update, fs.rules.sgd, hyper={"momentum": 0.9})
    with pytest.raises(TypeError, match="no hyper-parameter 'beta'"):
        check_rule(update, fs.rules.sgd, hyper={"beta": 0.9})


def widened(kernel, store=lambda new, old: new, read=lambda g: g.astype(F32)):
    def update(p, g, *state, **options):
        kernel(wide := p.astype(F32), read(g), *state, **options)
        p[...] = store(wide, p)

    return update


def from_bits(change):
    return lambda new, old: (change(new.view(np.uint32)) >> 16).astype(np.uint16).view(BF16)


def narrow_moment(name):
    def kernel(p, g, m, v, **options):
        planted.kernel(p, g, m, v, **options)
        x = m if name == "m" else v
        x[...] = x.astype(BF16)

    return widened(kernel)


_NOISE = np.random.default_rng(0).integers(2**16, size=2**18, dtype=np.uint32)
NARROW_FAULTS = {
    "cut off": (widened(planted.kernel, from_bits(lambda bits: bits)), "cut off to bfloat16"),
    "at random": (
        widened(planted.kernel, from_bits(lambda bits: bits + _NOISE[: bits.size].reshape(bits.shape))),
        "not rounded once",
    ),
    "update rounded": (
        widened(planted.kernel, lambda new, old: old + (new - old).astype(BF16)),
        "not rounded once",
    ),
    "through float16": (widened(planted.kernel, lambda new, old: new.astype(F16)), "not rounded once"),
    "not stored": (widened(planted.kernel, lambda new, old: old), "p is not updated in place"),
    "m in 16 bits": (narrow_moment("m"), "m is computed or stored in bfloat16"),
    "v in 16 bits": (narrow_moment("v"), "v is computed or stored in bfloat16"),
    "g read as float16": (widened(planted.kernel, read=lambda g: g.view(F16).astype(F32)), None),
    "g through float16": (widened(planted.kernel, read=lambda g: g.astype(F16).astype(F32)), None),
    "coupled decay": (widened(functools.partial(planted.kernel, fault="coupled decay")), "decay is coupled"),
}


@pytest.mark.parametrize("fault", NARROW_FAULTS)
def test_a_fault_with_16_bit_parameters_is_named(fault):
    wrong, mistake = NARROW_FAULTS[fault]
    report = report_of(check_adamw, wrong, param_dtype=BF16, examples=0)
    assert assert_report(report, VALUES, mistake, "update", widened(planted.kernel), wrong)["p"].dtype == BF16


def test_correct_kernels_pass_with_16_bit_parameters():
    check_adamw(widened(planted.kernel), param_dtype=F16, layouts=[], examples=20)
    check_rule(widened(lion), fs.rules.lion, hyper=LION, param_dtype=BF16, layouts=[], examples=20)
    with pytest.raises(TypeError, match="param_dtype must be float64"):
        check_adamw(planted.kernel, dtype=np.float64, param_dtype=BF16)
