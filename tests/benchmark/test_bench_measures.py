"""The benchmark's measures of memory and of whole training steps see what they should."""

import json
import sys

import numpy as np
import pytest
import torch
from tiny_race import TINY

from bench import memory, targets, trainers
from bench.race import checks, results, training
from fusestep._bench.contenders import MODULES
from fusestep._bench.race import race
from fusestep._bench.report import describe_setup
from fusestep._bench.runner import Runner
from fusestep._bench.runners.torch_optimizer import state_bytes_per_parameter


def test_the_allocation_check_sees_a_temporary():
    class Wasteful(Runner):
        def run(self):
            np.ones(1 << 26, np.uint8)

    traced, resident = checks.step_allocations(Wasteful())
    assert traced >= 1 << 26
    assert resident >= 1 << 25


def test_the_state_is_measured_beside_pytorchs(contenders):
    verdicts = targets.judge([], checks.run_checks(["state-size"], contenders, rounds=1))
    assert [(each.runner, each.measured, each.met) for each in verdicts] == [
        ("fusestep-optim", 10, True),
        ("torch", 12, None),
    ]
    assert "1 of 1 met" in results.format_markdown(describe_setup({}, 2, 1), [], verdicts, [])


def test_the_race_reports_state_without_the_sums(contenders):
    rows = race([TINY["accumulated"]], contenders, rounds=1, pause=0)
    assert {(row.role, row.state_bytes) for row in rows} == {("ours", 10), ("peer", 12)}


def test_the_state_check_sees_a_further_tensor():
    params = [torch.zeros(5, requires_grad=True)]
    params[0].grad = torch.ones(5)
    optimizer = torch.optim.AdamW(params, amsgrad=True)
    optimizer.step()
    assert state_bytes_per_parameter(optimizer, params) == 12


@pytest.fixture
def tiny_model(monkeypatch, tmp_path):
    # As `load_model` sets them, so that they are undone afterwards.
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")
    monkeypatch.setitem(sys.modules, "kernels", None)
    import transformers

    config = transformers.GPT2Config(
        vocab_size=50,
        n_positions=trainers.TOKENS,
        n_embd=8,
        n_layer=1,
        n_head=1,
        bos_token_id=0,
        eos_token_id=0,
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_both_trainers_clip_and_step_alike(tiny_model, monkeypatch, dtype):
    monkeypatch.setattr(trainers, "MAX_NORM", 1e-2)
    moments, moved = [], []
    for make in trainers.TRAINERS.values():
        trainer = make(trainers.load_model(tiny_model, dtype).eval())
        before = torch.nn.utils.parameters_to_vector(trainer.params)
        trainer.prepare()
        trainer.run()
        moments.append(torch.cat([entry["exp_avg"].ravel() for entry in trainer.optimizer.state.values()]))
        moved.append((torch.nn.utils.parameters_to_vector(trainer.params) - before).float().norm().item())
    assert moments[0].norm().item() == pytest.approx((1 - trainers.BETAS[0]) * 1e-2, rel=1e-3)
    torch.testing.assert_close(*moments, rtol=1e-3, atol=0)
    assert moved[0] == pytest.approx(moved[1], rel=0.05)
    assert moved[0] > 0


def test_training_is_reported_for_each_dtype_and_trainer(tiny_model, monkeypatch, tmp_path):
    monkeypatch.setattr(training, "peak_mebibytes", lambda model, dtype, runner: len(runner))
    rows = training.measure_training(MODULES, rounds=1, model=tiny_model)
    results.write_results(tmp_path, describe_setup({}, 2, 1), [], [], rows)
    saved = json.loads((tmp_path / "cpu.json").read_text())["training"]
    assert [(row["dtype"], row["runner"], row["state_bytes"]) for row in saved] == [
        ("float32", "fusestep-optim", 8),
        ("float32", "torch-stock", 8),
        ("bfloat16", "fusestep-optim", 10),
        ("bfloat16", "torch-stock", 12),
    ]
    assert all(row.peak_mib == len(row.runner) and row.optimizer_ms <= row.median_ms for row in rows)
    assert "| bfloat16 | torch-stock " in (tmp_path / "cpu.md").read_text()


def test_a_peak_is_kept_until_it_is_reset():
    memory.reset_peak()
    np.ones(1 << 26, np.uint8)
    peak = memory.peak_resident_bytes()
    memory.reset_peak()
    assert memory.peak_resident_bytes() < peak - (1 << 25)
