"""Calls reuse the last call's table. Whatever differs must still be read, and checked."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fusestep as fs
from fusestep._engine import arguments
from fusestep.kernels.native import abi
from fusestep.testing._floats import F32
from support.producers import Exporter
from support.snapshots import refused, snapshot


def problem(shape=(4, 4)):
    return [np.linspace(1, n, np.prod(shape), dtype=F32).reshape(shape).copy() for n in (2, 3, 4, 5)]


def test_an_unchanged_table_is_checked_once(monkeypatch):
    phases, plan_phase = [], abi.plan_phase
    monkeypatch.setattr(abi, "plan_phase", lambda *args: phases.append(plan_phase(*args)) or phases[-1])
    p, g, other, _ = problem()
    opt = fs.AdamW(p)
    for grad in (g, g, g.view(), other, other):
        opt.step(grad)
    assert phases == [abi.PLAN, 0, 0, abi.PLAN, 0]


@pytest.mark.parametrize(
    ("spoil", "fragment"),
    [
        (lambda p, g: p, "overlaps"),
        (lambda p, g: g[:2], "shape"),
        (lambda p, g: g.view(np.int16)[:, :4], "dtype"),
        (lambda p, g: g.view(F32.newbyteorder()), "byte order"),
    ],
)
def test_a_bad_gradient_after_good_ones_is_refused_every_time(spoil, fragment):
    p, g, m, v = problem()
    opt = fs.AdamW(p)
    for step in (opt.step, lambda grad: fs.adamw_update(p, grad, m, v, step=1)):
        step(g), step(g)
        for _ in range(2):
            with refused((TypeError, ValueError), "grads", fragment, unchanged=[opt, p, m, v]):
                step(spoil(p, g))
        step(g)


CHANGES = {
    "step": 7,
    "lr": 0.5,
    "betas": (0.5, 0.5),
    "eps": 0.5,
    "weight_decay": 0.5,
    "eps_style": "keras",
    "grad_multiplier": -2.0,
    "clip_value": 1.5,
    "clip_tensor_norm": 0.5,
    "clip_global_norm": 0.5,
    "zero_grads": True,
    "v_max": np.full((4, 4), 99, F32),
}


@pytest.mark.parametrize("name", CHANGES)
def test_each_keyword_of_a_function_may_change_from_call_to_call(name):
    def run(before):
        arguments.idle.clear()
        before()
        fs.adamw_update(*(arrays := problem()), **{"step": 1, "eps": 0.25, name: CHANGES[name]})
        return snapshot(arrays)

    def usual():
        fs.adamw_update(*(arrays := problem()), step=1, eps=0.25)
        return snapshot(arrays)

    assert run(usual) == run(lambda: None) != usual()


@pytest.mark.parametrize("holder", [list, np.array, torch.tensor])
def test_a_setting_that_is_edited_in_place_is_read_again(holder):
    betas, actual, expected = holder([0.5, 0.5]), problem(), problem()
    fs.adamw_update(*problem(), step=2, betas=betas)
    betas[0] = 0.25
    fs.adamw_update(*actual, step=2, betas=betas)
    fs.adamw_update(*expected, step=2, betas=(0.25, 0.5))
    assert snapshot(actual) == snapshot(expected)


def test_calls_of_any_form_may_follow_each_other():
    x = np.full((1,) * 7 + (4,), 1.5, F32)
    forms = [
        x,
        [x],
        {"a": x},
        [[x]],
        [x, None],
        [None, x.ravel()],
        x.ravel(),
        Exporter(x),
        torch.tensor(x),
        x.astype(float),
    ]
    assert {fs.global_norm(form) for first in forms for second in forms for form in (first, second)} == {3}


@pytest.mark.parametrize("wrap", [lambda x: x, Exporter], ids=["native", "DLPack"])
def test_no_call_keeps_its_gradients(wrap):
    p, _, m, v = problem()
    opt = fs.AdamW(p)
    calls = [
        fs.global_norm,
        opt.step,
        opt.accumulate,
        lambda g: fs.accumulate(m, g),
        lambda g: fs.cast(g, F32, out=m),
        lambda g: fs.adamw_update(p, g, m, v, step=1),
    ]
    gc.disable()
    try:
        for call in calls:
            alive = weakref.ref(grad := np.ones((4, 4), F32))
            call(wrap(grad))
            del grad
            assert alive() is None
    finally:
        gc.enable()


def test_threads_that_call_one_function_do_not_share_a_table():
    def run(size):
        x = np.ones(size**2, F32)
        return {fs.global_norm(x) for _ in range(2000)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(1, 5))) == [{1}, {2}, {3}, {4}]


def test_more_than_64_axes_are_refused():
    assert fs.global_norm(torch.ones((1,) * 64)) == 1
    with refused(ValueError, "grads[1] has 65 axes", "64"):
        fs.global_norm([np.ones(1), torch.ones((1,) * 65)])
