"""The Trainer example really trains with our optimizer, at its rate and with its clip."""

import json
import math
from pathlib import Path

import pytest

from fusestep.testing._bounds import gamma
from fusestep.testing._floats import F32
from support.children import python

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_with_trainer.py"
STEPS, LR, MAX_NORM = 3, 1e-4, 1.0
# Runs the example as a script, and prints a record of each step that any optimizer takes.
WATCHER = """
import json, runpy, sys
import fusestep as fs, fusestep.torch
from torch.optim.optimizer import register_optimizer_step_post_hook

def record(opt, *_):
    print("\\nSTEP", json.dumps({
        "ours": type(opt) is fusestep.torch.AdamW,
        "rates": [group["lr"] for group in opt.param_groups],
        "decays": [group["weight_decay"] for group in opt.param_groups],
        "counts": [entry["step"].item() for entry in opt.state.values()],
        "grad_norm": opt.last_step.grad_norm,
        "moment_norm": fs.global_norm(entry["exp_avg"] for entry in opt.state.values()),
    }))

register_optimizer_step_post_hook(record)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    output = tmp_path_factory.mktemp("model")
    # As for a script run by path, the working directory stays off sys.path.
    child = python("-P", "-c", WATCHER, EXAMPLE, "--steps", STEPS, "--output", output)
    assert child.returncode == 0, child.stderr
    lines = child.stdout.splitlines()
    yield [json.loads(line.removeprefix("STEP")) for line in lines if line.startswith("STEP")], output
    for weights in output.glob("*.safetensors"):
        weights.unlink()


def test_our_optimizer_takes_every_step_at_the_scheduled_rate(run):
    records, _ = run
    assert len(records) == STEPS
    for done, record in enumerate(records):
        assert record["ours"]
        assert record["counts"] == [done + 1] * 76
        assert record["rates"] == pytest.approx([LR * (STEPS - done) / STEPS] * 2, rel=gamma(4), abs=0)
        assert record["decays"] == [0.01, 0]


def test_the_gradients_are_clipped_by_us_and_not_by_trainer(run):
    records, _ = run
    assert all(2 * MAX_NORM < record["grad_norm"] < math.inf for record in records)
    # The first moment is a tenth of the clipped gradient: two scalars and two products, each rounded once.
    assert records[0]["moment_norm"] == pytest.approx(0.1 * MAX_NORM, rel=gamma(5, F32))


def test_the_model_is_saved_where_asked(run):
    assert {"config.json", "model.safetensors"} <= {path.name for path in run[1].iterdir()}
