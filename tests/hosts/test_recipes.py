"""The examples of docs/hosts.md and docs/backward.md run as they stand there."""

import contextlib
import re
import shlex

import pytest
import torch

from hosts.launching import launch, start_deepspeed
from hosts.trainers import llama, passages
from pytorch.shell_commands import command_for, output_of_shell
from support.docs import snippets

RECIPES = dict(
    zip(
        ("trainer", "accelerate", "lightning", "deepspeed", "fsdp2"),
        snippets("docs/hosts.md", "py"),
        strict=True,
    )
)


def follow(host, folder):
    if host == "deepspeed":
        start_deepspeed()
    dataset = [{key: torch.tensor(tokens) for key, tokens in row.items()} for row in passages()]
    with contextlib.chdir(folder):
        exec(RECIPES[host], {"model": llama(), "dataset": dataset, "__name__": host})


@pytest.mark.parametrize("host", RECIPES)
def test_the_recipe_trains(host, tmp_path):
    if host in ("deepspeed", "fsdp2"):
        launch(2, follow, host=host, folder=tmp_path)
    else:
        follow(host, tmp_path)


def test_each_way_of_the_smollm2_example_learns_and_each_mode_saves_memory():
    command = command_for("finetune_in_backward.py", "docs/backward.md")
    output = output_of_shell(f"{command} {shlex.join(['--steps', '2', '--batch', '1', '--tokens', '16'])}")
    rows = re.findall(r"^(\w+) +([\d.]+) -> ([\d.]+) +(\d+) +(\d+)$", output, re.MULTILINE)
    names, before, after, _, peaks = zip(*rows, strict=True)
    assert names == ("stock", "accumulate_in_backward", "step_in_backward") and len(set(before)) == 1
    assert all(float(loss) < float(before[0]) for loss in after)
    # The three hold 18, 16 and 5 bytes for each of 135 M parameters.
    assert int(peaks[2]) + 1000 < int(peaks[1]) < int(peaks[0])
