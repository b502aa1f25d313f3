"""A hyper-parameter that is out of range, NaN or of the wrong type is refused by name."""

import math

import numpy as np
import pytest
import torch

import fusestep as fs
from support.snapshots import refused

INF, NAN = math.inf, math.nan
CLIPS = ("clip_value", "clip_tensor_norm", "clip_global_norm")

SHARED = [
    *[({name: x}, ValueError) for name in ("lr", "eps", "weight_decay") for x in (-1e-9, NAN, INF, 10**400)],
    *[({name: x}, TypeError) for name in ("lr", "eps", "weight_decay") for x in ("0.1", None, True, 1j)],
    *[({"betas": x}, ValueError) for x in [(1, 0.9), (0.9, 1), (-0.1, 0.9), (NAN, 0.9), (0.9, NAN), (0.9,)]],
    ({"betas": (0.9, "0.999")}, TypeError),
    ({"weight_decay": [0, -1]}, ValueError),
    ({"eps_style": "optax"}, ValueError),
    *[({name: x}, ValueError) for name in CLIPS for x in (0, -0.0, -1, NAN)],
    *[({name: True}, TypeError) for name in CLIPS],
    ({"clip_tensor_norm": 1, "clip_global_norm": 1}, ValueError),
    ({"skip_nonfinite": "no"}, TypeError),
    ({"backend": "cuda"}, ValueError),
]
AT_EACH_STEP = [
    *[({"grad_multiplier": x}, ValueError) for x in (NAN, INF, 1e39)],
    ({"grad_multiplier": None}, TypeError),
    ({"known_norm": -1}, ValueError),
    ({"known_norm": "1"}, TypeError),
]
FUNCTION_ONLY = [
    *[({"step": x}, ValueError) for x in (0, -1, 2**63, [1, 0])],
    *[({"step": x}, TypeError) for x in (1.5, None, True)],
    ({"lr": 1e39}, ValueError),
    ({"known_norm": 1, "clip_value": 1}, ValueError),
    ({"known_norm": 1, "clip_tensor_norm": 1}, ValueError),
    ({"zero_grads": None}, TypeError),
]
OPTIMIZER_ONLY = [
    *[({"lr_scale": x}, ValueError) for x in (-1, NAN, [1], [1, INF])],
    ({"amsgrad": "yes"}, TypeError),
    ({"seed": -1}, ValueError),
    ({"seed": 0.5}, TypeError),
    ({"master_bits": 7}, ValueError),
    ({"moment_bits": 0}, ValueError),
    ({"moment_bits": np.array([8, 8])}, ValueError),
]


def each(cases):
    return pytest.mark.parametrize(("options", "error"), cases, ids=[str(case[0])[:50] for case in cases])


def tensors():
    return [torch.ones(3), np.ones(3, np.float32)]


@each(SHARED + AT_EACH_STEP + FUNCTION_ONLY)
def test_adamw_update_refuses(options, error):
    arguments = [tensors() for _ in range(4)]
    with refused(error, *options, unchanged=arguments):
        fs.adamw_update(*arguments, **{"step": 1, **options})


@each(SHARED + OPTIMIZER_ONLY)
def test_the_constructor_refuses(options, error):
    params = tensors()
    with refused(error, *options, unchanged=params):
        fs.AdamW(params, **options)


@each(AT_EACH_STEP)
def test_a_step_refuses_and_keeps_the_pending_sum(options, error):
    opt = fs.AdamW(params := tensors(), clip_global_norm=1)
    opt.accumulate(tensors())
    with refused(error, *options, unchanged=[opt, params]):
        opt.step(**options)


@pytest.mark.parametrize("clip", ["clip_value", "clip_tensor_norm"])
def test_a_known_norm_is_refused_beside_a_clip_that_needs_another(clip):
    opt = fs.AdamW(params := tensors(), **{clip: 1})
    with refused(ValueError, "known_norm", clip, unchanged=[opt, params]):
        opt.step(tensors(), known_norm=1)


def test_a_bad_rate_is_refused_when_it_is_set():
    opt = fs.AdamW(tensors(), lr=0.5)
    with refused(ValueError, "lr"):
        opt.lr = NAN
    assert opt.lr == 0.5


def test_an_entry_for_one_tensor_is_named():
    with refused(ValueError, "weight_decay['bias']", "-1"):
        fs.AdamW({"bias": np.ones(1), "w": np.ones(1)}, weight_decay={"bias": -1, "w": 0})


@pytest.mark.parametrize("clip", CLIPS)
def test_a_threshold_of_zero_points_to_none(clip):
    with refused(ValueError, clip, "use None"):
        fs.AdamW(tensors(), **{clip: 0})


@pytest.mark.parametrize("clip", [fs.clip_by_value_, fs.clip_by_norm_, fs.clip_by_global_norm_])
@pytest.mark.parametrize(("c", "cause"), [(0, "use None"), (-1, "positive"), (NAN, "nan")])
def test_a_stand_alone_clip_refuses_a_bad_threshold(clip, c, cause):
    grads = tensors()
    with refused(ValueError, cause, unchanged=grads):
        clip(grads, c)


@pytest.mark.parametrize("scale", [NAN, INF, 1e39])
def test_accumulate_refuses_a_bad_scale(scale):
    sums = tensors()
    with refused(ValueError, "scale", unchanged=sums):
        fs.accumulate(sums, tensors(), scale=scale)


@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (-1, ValueError), (2**32, ValueError), (2.0, TypeError)]
)
def test_a_bad_thread_count_is_refused(count, error):
    before = fs.get_num_threads()
    with pytest.raises(error):
        fs.set_num_threads(count)
    assert fs.get_num_threads() == before


@pytest.mark.parametrize("name", ["amsgrad", "clip_global_norm", "learning_rate", "steps"])
def test_assigning_what_cannot_be_changed_raises(name):
    with pytest.raises(AttributeError, match=name):
        setattr(fs.AdamW(tensors()), name, 0)


@pytest.mark.parametrize("name", ["master_bits", "moment_bits"])
def test_32_bits_is_full_precision_except_for_float64(name):
    single = np.ones(3, np.float32)
    assert fs.AdamW(single, **{name: 32}).state_nbytes == fs.AdamW(single).state_nbytes
    with pytest.raises(ValueError, match=name):
        fs.AdamW(np.ones(3), **{name: 32})
