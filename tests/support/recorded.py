"""Loads the results recorded from TensorFlow, in tests/recorded, and compares with them."""

import json
from pathlib import Path

import numpy as np
import pytest

import fusestep as fs
from fusestep.testing import Bounded, assert_within
from fusestep.testing._floats import wide

_FOLDER = Path(__file__).parent.parent / "recorded"

ERRORS = {
    "ValueError": ValueError,
    "NotImplementedError": NotImplementedError,
    "InvalidArgumentError": (ValueError, IndexError, TypeError),
}

# Relative and absolute.
WEIGHTS = 1e-5, 2e-6
RATES = 1e-5, 1e-10
CLIPPED = 2e-6, 1e-37
SUMS = 1e-6, 1e-6
EXACT = 0, 0
EXAMPLE_VARIABLES = 1e-4, 1e-5


def moment_tolerance(expected):
    return 5e-5, 1e-6 * np.max(np.abs(expected), where=np.isfinite(expected), initial=0)


def cases(name, keep=lambda case: True):
    """Parametrizes a test's `case` over one file."""
    kept = [case for case in json.loads((_FOLDER / f"{name}.json").read_text()) if keep(case)]
    assert kept, "a test of no cases would be skipped"
    return pytest.mark.parametrize("case", kept, ids=[case["id"] for case in kept])


def decode(value):
    """Turns tensors into arrays and sparse values into IndexedSlices, in lists too."""
    if isinstance(value, list):
        return [decode(entry) for entry in value]
    if not isinstance(value, dict):
        return value
    if "indices" in value:
        return fs.IndexedSlices(decode(value["values"]), value["indices"], value["dense_shape"])
    return np.array([float(x) for x in value["data"]]).astype(value["dtype"]).reshape(value["shape"])


def assert_close(actual, expected, tolerance, name="result"):
    """`expected` is decoded. Dtypes, shapes, indices, infinities and NaN must match exactly."""
    if expected is None:
        assert actual is None, name
    elif isinstance(expected, list):
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            assert_close(*pair, tolerance, f"{name}[{position}]")
    elif isinstance(expected, fs.IndexedSlices):
        assert np.asarray(actual.indices).tolist() == expected.indices.tolist(), name
        assert actual.dense_shape == expected.dense_shape, name
        assert_close(actual.values, expected.values, tolerance, name)
    else:
        assert actual.dtype == expected.dtype, name
        (relative, absolute), value = tolerance, wide(expected)
        bound = absolute + relative * np.where(np.isfinite(value), abs(value), 0)
        assert_within(actual, Bounded(value, bound), name)


def _from_factory(version, args):
    """Says in our arguments what `create_optimizer` of that release does."""
    args = dict(args)
    args["offset_decay"] = version == "4.35.2"
    if version == "2.9.1":
        args["exclude_from_weight_decay"] = ["layer_norm", "bias"]
    if version == "4.35.2":
        renamed = {"adam_beta1": "beta_1", "adam_beta2": "beta_2"}
        args = {renamed.get(key, key.removeprefix("adam_")): value for key, value in args.items()}
        args["end_lr"] = args["init_lr"] * args.pop("min_lr_ratio", 0.0)
        args = {"epsilon": 1e-8, "weight_decay_rate": 0.0, **args}
    return fs.create_optimizer(**args)


def _with_schedules(args):
    return {key: make_schedule(value) if isinstance(value, dict) else value for key, value in args.items()}


def make_schedule(recorded):
    kind, version, args = recorded["type"], recorded["version"], _with_schedules(recorded["args"])
    if kind == "create_optimizer":
        return _from_factory(version, args).learning_rate
    if kind == "WarmUp":
        return fs.WarmUp(**args, offset_decay=version == "4.35.2")
    return fs.PolynomialDecay(**args)


def make_optimizer(case, **more):
    """For a case of adam_weight_decay.json."""
    args = _with_schedules(case["args"]) | more
    optimizer = (
        _from_factory(case["version"], args)
        if case["make"] == "create_optimizer"
        else fs.AdamWeightDecay(**args)
    )
    optimizer.iterations.assign(case["start_iteration"])
    return optimizer


def make_variables(case):
    """For a case of adam_weight_decay.json."""
    return [fs.Variable(decode(x), name=name) for x, name in zip(case["initial"], case["names"], strict=True)]


def assert_final_state(optimizer, variables, final):
    assert optimizer.iterations.numpy() == final["iterations"]
    for slot in ("m", "v", "vhat"):
        for variable, expected in zip(variables, decode(final[slot]), strict=True) if final[slot] else ():
            actual = optimizer.get_slot(variable, slot).numpy()
            assert_close(actual, expected, moment_tolerance(expected), f"{slot} of {variable.name}")
