"""By the manual's command, the Trainer example trains with our optimizer, at its rate and with its clip."""

import json
import math
import shlex

import pytest

from fusestep.testing._bounds import gamma
from fusestep.testing._floats import F32
from pytorch.shell_commands import command_for, output_of_shell

STEPS, LR, MAX_NORM = 2, 1e-4, 1.0
# As sitecustomize, it prints a record of each step that any optimizer takes.
WATCHER = """
import json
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
"""


def test_our_optimizer_takes_every_step_and_the_model_is_saved(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WATCHER)
    output = tmp_path / "model"
    command = command_for("finetune_with_trainer.py", "docs/hosts.md")
    command += f" --steps {STEPS} --output {shlex.quote(str(output))}"
    lines = output_of_shell(command, PYTHONPATH=str(tmp_path)).splitlines()
    assert (output / "config.json").exists() and (output / "model.safetensors").exists()
    (output / "model.safetensors").unlink()  # pytest keeps its folders

    records = [json.loads(line.removeprefix("STEP")) for line in lines if line.startswith("STEP")]
    assert len(records) == STEPS
    for done, record in enumerate(records):
        assert record["ours"]
        assert record["counts"] == [done + 1] * 76
        assert record["rates"] == pytest.approx([LR * (STEPS - done) / STEPS] * 2, rel=gamma(4), abs=0)
        assert record["decays"] == [0.01, 0]
        # So Trainer has not clipped first.
        assert 2 * MAX_NORM < record["grad_norm"] < math.inf
    # The first moment is a tenth of the clipped gradient: two scalars and two products, each rounded once.
    assert records[0]["moment_norm"] == pytest.approx(0.1 * MAX_NORM, rel=gamma(5, F32))
