"""Checkpoints that a release wrote open whole, and training goes on as it did there."""

from pathlib import Path

import numpy as np
import pytest
import stored_runs

SUFFIX = ".expected.npz"
STORED = sorted((Path(__file__).parent / "checkpoints").glob(f"*/*{SUFFIX}"))


def kind_of(path):
    return path.name.removesuffix(SUFFIX)


def differences(expected, run, moment):
    found = stored_runs.seen(run, moment)
    keys = [key for key in expected if key.startswith(moment)]
    assert keys
    return [key for key in keys if not np.array_equal(found.get(key), expected[key])]


def restart(path):
    """A new run on the weights of the stored one, and what that one saw."""
    with np.load(path) as file:
        expected = dict(file)
    dtypes = stored_runs.KINDS[kind_of(path)][1]
    weights = {name: expected[f"saved/weights/{name}"].astype(dtype) for name, dtype in dtypes.items()}
    return stored_runs.start(kind_of(path), weights), expected


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{kind_of(path)}")
def test_a_stored_checkpoint_resumes_bit_for_bit(path):
    run, expected = restart(path)
    run.load(path.with_name(kind_of(path) + run.suffix))
    assert differences(expected, run, "saved") == []
    stored_runs.train(run, stored_runs.STEPS_AFTER)
    assert differences(expected, run, "resumed") == []


def test_a_run_that_loads_nothing_is_told_apart():
    run, expected = restart(next(path for path in STORED if kind_of(path) == "adamw"))
    stored_runs.train(run, stored_runs.STEPS_AFTER)
    assert "resumed/weights/bfloat16" in differences(expected, run, "resumed")


def test_each_kind_is_stored():
    assert set(map(kind_of, STORED)) == set(stored_runs.KINDS)
