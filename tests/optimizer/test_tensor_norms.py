"""`StepResult.tensor_norms`: what the step measured, for each tensor."""

import math
import pickle

import numpy as np
import pytest

import fusestep as fs
from fusestep.testing._floats import F32

GRADS = {"a": np.array([3, -4], F32), "b": None, "c": np.array([12, 0], F32)}


def optimizer(backend=None, **options):
    return fs.AdamW({key: np.ones(2, F32) for key in GRADS}, backend=backend, **options)


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"clip_global_norm": 1}, [2.5, 0, 6]),
        ({"clip_tensor_norm": 1}, [2.5, 0, 6]),
        ({"skip_nonfinite": True}, [2.5, 0, 6]),
        ({"clip_value": 2, "clip_global_norm": 1}, [2.5, 0, 2]),
    ],
    ids=str,
)
def test_the_norms_follow_the_multiplier_and_outlast_later_steps(backend, accumulates, options, expected):
    opt = optimizer(backend, **options)

    def step(grads):
        if accumulates:
            opt.accumulate(grads)
        return opt.step(None if accumulates else grads, grad_multiplier=-0.5)

    step(dict.fromkeys(GRADS, np.ones(2, F32)))
    result = step(GRADS)
    step(dict.fromkeys(GRADS, np.ones(2, F32)))
    assert result.tensor_norms == dict(zip(GRADS, expected, strict=True))
    assert {type(norm) for norm in result.tensor_norms.values()} == {float}


def test_there_are_none_unless_the_step_measured():
    assert optimizer().step(GRADS).tensor_norms is None
    assert optimizer(clip_value=1).step(GRADS).tensor_norms is None
    assert optimizer(clip_global_norm=1).step(GRADS, known_norm=13).tensor_norms is None


def test_they_show_which_tensor_made_the_step_skip(backend):
    result = optimizer(backend, skip_nonfinite=True).step(GRADS | {"b": np.array([np.inf, 1], F32)})
    assert result.skipped and result.tensor_norms == {"a": 5, "b": math.inf, "c": 12}


def test_one_array_has_one_float_and_a_pickle_keeps_it():
    p, m, v = (np.ones(2, F32) for _ in range(3))
    result = fs.adamw_update(p, GRADS["a"], m, v, step=1, clip_global_norm=math.inf)
    assert pickle.loads(pickle.dumps(result)).tensor_norms == result.tensor_norms == 5
