"""The benchmark is fair and reports what it measured. Nothing here depends on how fast anything is."""

import argparse
import json
import math
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fusestep as fs
from bench import areas, checks, full_run, memory, results, stream, targets, trainers, training
from fusestep import _bench
from fusestep._bench import fusestep_numpy, fusestep_optim
from fusestep._bench.agreement import DisagreementError, check_agreement
from fusestep._bench.backward import Backward
from fusestep._bench.contenders import MODULES, load_contenders
from fusestep._bench.options import chosen_workloads, with_threads
from fusestep._bench.race import Row, race
from fusestep._bench.report import describe_setup, format_rows, format_table
from fusestep._bench.runner import Contender, Runner
from fusestep._bench.timing import time_interleaved
from fusestep._bench.torch_arrays import to_array
from fusestep._bench.workloads import MAX_NORM, StepWorkload, gpt2_shapes, make_workloads, small_shapes

BENCH = Path(__file__).parent.parent / "bench"
TINY = make_workloads(gpt2_shapes(width=8, layers=1, vocabulary=50, context=4), small_shapes(5), 1000)
STEPS = [name for name, workload in TINY.items() if isinstance(workload, StepWorkload)]
AFTER_BACKWARD = [f"{name}-after-backward" for name in ("plain", "clipped", "mixed", "small")]
WITHOUT_AUTOGRAD = [name for name in TINY if name not in AFTER_BACKWARD]
# The runners that are always installed, and the workloads of each.
ALWAYS_INSTALLED = {
    "fusestep-numpy": WITHOUT_AUTOGRAD,
    "fusestep-torch": WITHOUT_AUTOGRAD,
    "fusestep-optim": [name for name in STEPS if name != "accumulated"],
    "torch": list(TINY),
    "torch-stock": STEPS,
}
ENTRIES = [(name, workload) for name, workloads in ALWAYS_INSTALLED.items() for workload in workloads]


@pytest.fixture(scope="module")
def contenders():
    threads = fs.get_num_threads(), torch.get_num_threads()
    loaded, missing = load_contenders(ALWAYS_INSTALLED, threads[0])
    assert not missing
    yield loaded
    torch.set_num_threads(threads[1])


def short_form_arguments(*argv):
    parser = argparse.ArgumentParser()
    _bench.add_arguments(parser)
    return parser.parse_args(argv)


def test_shapes_are_those_of_gpt2_small():
    shapes = gpt2_shapes()
    assert (len(shapes), sum(map(math.prod, shapes))) == (148, 124_439_808)


def test_importing_the_short_form_loads_no_peer():
    program = (
        "import sys, fusestep._bench; print(*{'torch', 'jax', 'deepspeed', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


@pytest.mark.parametrize(("name", "workload"), ENTRIES)
def test_every_runner_computes_its_workload(contenders, name, workload):
    assert contenders[name].runner(TINY[workload])
    check_agreement(name, contenders[name], TINY[workload])


@pytest.mark.parametrize(
    ("setting", "value", "wrong"),
    [("MAX_NORM", math.inf, "m"), ("BETAS", (0.9, 0.9989), "v"), ("WEIGHT_DECAY", 0.0, "master")],
)
def test_a_runner_that_does_less_is_caught(contenders, monkeypatch, setting, value, wrong):
    monkeypatch.setattr(fusestep_numpy, setting, value)
    with pytest.raises(DisagreementError, match=rf"cheat on mixed, step 1: {wrong}\["):
        race([TINY["mixed"]], {"cheat": contenders["fusestep-numpy"]}, rounds=1, pause=0)


def test_a_runner_that_leaves_the_bfloat16_parameters_stale_is_caught(contenders):
    class Stale(fusestep_numpy.FusestepStep):
        def state(self):
            return super().state()._replace(params=self._inputs.weights())

    with pytest.raises(DisagreementError, match="parameter"):
        check_agreement("stale", Contender("peer", "0", Stale), TINY["mixed"])


def test_a_cast_that_writes_nothing_is_caught(contenders, monkeypatch):
    monkeypatch.setattr(fusestep_numpy.FusestepCast, "run", lambda self: None)
    with pytest.raises(DisagreementError, match="output"):
        check_agreement("idle", contenders["fusestep-numpy"], TINY["float32-to-bfloat16"])


@pytest.mark.parametrize(("name", "workload"), [entry for entry in ENTRIES if entry[1] in STEPS])
def test_each_step_gets_new_gradients_that_need_clipping(contenders, name, workload):
    runner = contenders[name].runner(TINY[workload])
    seen = []
    for _ in range(4):
        runner.prepare()
        batches = [np.concatenate([to_array(g).ravel() for g in grads]) for grads in runner.micro_batches]
        assert np.linalg.norm(np.mean(batches, axis=0, dtype=np.float64)) > 10 * MAX_NORM
        seen += [grad for grads in runner.micro_batches for grad in grads]
        runner.run()
        runner.release()
    assert len(set(map(id, seen))) == len(seen)


def test_the_class_is_caught_if_it_does_not_clip(contenders, monkeypatch):
    monkeypatch.setattr(fusestep_optim, "MAX_NORM", None)
    with pytest.raises(DisagreementError, match="step 1: m"):
        check_agreement("cheat", contenders["fusestep-optim"], TINY["mixed-after-backward"])


def test_only_the_steps_after_a_backward_pass_have_one_and_no_pause(contenders, monkeypatch):
    events = []
    backward = torch.autograd.backward
    monkeypatch.setattr("time.sleep", lambda seconds: events.append("pause"))
    monkeypatch.setattr(
        torch.autograd,
        "backward",
        lambda *args, **kwargs: events.append("backward") or backward(*args, **kwargs),
    )
    race([TINY["small"]], contenders, rounds=1)
    assert set(events) == {"pause"}
    events.clear()
    rows = race(chosen_workloads(TINY, ["after-backward"]), contenders, rounds=1)
    assert set(events) == {"backward"}
    assert [(row.workload, row.runner) for row in rows] == [
        (workload, runner)
        for workload in AFTER_BACKWARD
        for runner in ("fusestep-optim", "torch", "torch-stock")
    ]


def test_the_backward_pass_ends_in_its_wide_layer_and_shares_no_memory():
    params = [torch.zeros(3), torch.zeros(2, 2)]
    backward = Backward(params)
    order = []
    for leaf in (*params, backward.first_layer):
        leaf.register_post_accumulate_grad_hook(order.append)
    sources = [np.full(param.shape, 2, np.float32) for param in params]
    backward.run(sources)
    assert len(order) == 3
    assert order[-1] is backward.first_layer
    for param, source in zip(params, sources, strict=True):
        np.testing.assert_array_equal(param.grad, source)
        assert not np.shares_memory(param.grad.numpy(), source)


def test_every_round_runs_each_runner_once_in_a_changing_order():
    calls = []

    class Logged(Runner):
        def __init__(self, name):
            self.name = name

        def run(self):
            calls.append(self.name)

    time_interleaved({name: Logged(name) for name in "abcd"}, rounds=6, pause=0)
    rounds = [tuple(calls[start : start + 4]) for start in range(len(calls) - 24, len(calls), 4)]
    assert all(sorted(order) == list("abcd") for order in rounds)
    assert len(set(rounds)) > 1


def test_ratios_are_to_the_fastest_variant_of_the_fastest_peer(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def contender(role, **seconds):
        class Scripted(Runner):
            variants = tuple(seconds)

            def prepare(self):
                now[0] += 100

            def run(self):
                now[0] += seconds[self.variant]

        return Contender(role, "0", lambda inputs: Scripted())

    contenders = {
        "ours": contender("ours", only=2),
        "slow": contender("peer", only=8),
        "fast": contender("peer", a=9, b=4, c=5),
        "loop": contender("ceiling", only=1),
    }
    rows = race([TINY["plain"]], contenders, rounds=3, pause=0)
    assert [(row.variant, row.median_ms, row.speedup) for row in rows] == [
        ("only", 2000, 2),
        ("only", 8000, 0.5),
        ("b", 4000, 1),
        ("only", 1000, 4),
    ]


def test_a_missing_or_broken_peer_is_named_with_its_reason(monkeypatch, tmp_path):
    (tmp_path / "unbuildable_peer.py").write_text("def load(threads): raise RuntimeError('no compiler')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    monkeypatch.delitem(sys.modules, MODULES["deepspeed"], raising=False)
    modules = {**MODULES, "broken": "unbuildable_peer"}
    loaded, missing = load_contenders(
        ["deepspeed", "broken", "fusestep-numpy"], fs.get_num_threads(), modules
    )
    assert list(loaded) == ["fusestep-numpy"]
    assert missing == {"deepspeed": "deepspeed is not installed", "broken": "RuntimeError: no compiler"}


def test_the_short_form_goes_on_without_a_peer(monkeypatch, tmp_path, capfd):
    (tmp_path / "jax.py").write_text("raise ImportError('broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    environment = dict(os.environ)
    args = short_form_arguments("--only", "small", "--runners", "fusestep-numpy", "optax", "--rounds", "1")
    assert _bench.run(args) == 0
    output = capfd.readouterr().out
    assert "| small    | fusestep-numpy |" in output
    assert "Left out optax: ImportError: broken install" in output
    assert dict(os.environ) == environment


def test_the_full_run_stops_at_a_missing_peer_unless_told(monkeypatch, capsys):
    monkeypatch.setitem(full_run.MODULES, "optax", "no_such_peer")
    monkeypatch.setattr(full_run, "WORKLOADS", TINY)
    argv = ["--only", "plain", "--rounds", "1", "--runners", "fusestep-numpy", "optax"]
    assert full_run.measure_and_report(with_threads(full_run.parse_arguments(argv))) == 1
    assert "--without optax" in capsys.readouterr().err
    assert (
        full_run.measure_and_report(with_threads(full_run.parse_arguments([*argv, "--without", "optax"])))
        == 0
    )


@pytest.mark.parametrize("argv", [["--only", "small"], ["--without", "optax"], ["--rounds", "2"]])
def test_a_partial_run_leaves_the_published_results_alone(argv):
    assert full_run.output_folder(full_run.parse_arguments([])) == BENCH / "results"
    assert full_run.output_folder(full_run.parse_arguments(argv)) is None


@pytest.mark.parametrize("argv", [["--only", "tiny"], ["--runners", "sgd"], ["--rounds", "0"]])
def test_bad_options_are_refused(argv, capsys):
    with pytest.raises(SystemExit):
        short_form_arguments(*argv)
    assert argv[1] in capsys.readouterr().err


@pytest.mark.parametrize("workload", ["plain", "clipped", "mixed", "accumulated"])
def test_the_streaming_loop_moves_every_byte(workload):
    workload = replace(TINY[workload], shapes=((300_000,),))
    runner = stream.load(threads=2).runner(workload)
    for buffer in runner.state:
        buffer.fill(0)
    runner.prepare()
    for index, grads in enumerate(runner.micro_batches):
        grads[:] = np.arange(grads.size) + index
    runner.run()

    lines = np.sum(runner.micro_batches, axis=0).reshape(-1, 16)
    expected = np.repeat(lines, 2, axis=0) if workload.mixed else lines
    assert expected.size >= workload.elements
    for buffer in runner.state:
        np.testing.assert_array_equal(buffer, expected.ravel())


def test_the_allocation_check_sees_a_temporary():
    class Wasteful(Runner):
        def run(self):
            np.ones(1 << 26, np.uint8)

    traced, resident = checks.step_allocations(Wasteful())
    assert traced >= 1 << 26
    assert resident >= 1 << 25


def test_an_area_is_judged_and_written_to_files_of_its_own(monkeypatch, tmp_path):
    goals = {"fast": targets.Target("fast", "x", at_least=2), "seen": targets.Target("seen", "x")}
    module = SimpleNamespace(TARGETS=goals, measure=lambda rounds: {"fast": 1.5, "seen": rounds})
    monkeypatch.setitem(sys.modules, "toy_area", module)
    monkeypatch.setitem(areas.AREAS, "toy", ("toy_area", "Toy", ("torch",)))
    areas.measure_and_report("toy", tmp_path, with_threads(full_run.parse_arguments(["--rounds", "3"])))
    rows = json.loads((tmp_path / "toy.json").read_text())["targets"]
    assert [(row["measured"], row["met"]) for row in rows] == [(1.5, False), (3, None)]
    assert "1.50x MISSED" in (tmp_path / "toy.md").read_text()


def test_targets_are_judged_on_both_sides():
    def row(workload, role, median_ms, speedup):
        return Row(workload, 1, role, role, "", median_ms, median_ms, median_ms, 1.0, speedup)

    goal = targets.STEP_SPEEDUPS
    rows = [
        row("plain", "ours", 100, goal["plain"]),
        row("plain", "ceiling", 50, 2),
        row("small", "ours", 1, goal["small"] - 0.1),
        row("mixed", "ours", 1, None),
    ]
    measured = {("element_time", "a"): 0.5, ("element_time", "b"): 1.0, ("element_time", "c"): 2.0}
    verdicts = targets.judge(rows, measured)
    assert [verdict.met for verdict in verdicts] == [True, False, False, False, True, False]
    assert targets.format_verdicts(verdicts).count("MISSED") == 4


@pytest.mark.parametrize("workload", ["small", "small-after-backward"])
def test_the_class_has_its_own_targets(workload):
    goal = targets.OPTIM_SPEEDUPS["small"]
    rows = [Row(workload, 1, "fusestep-optim", "ours", "", 1, 1, 1, 1, x) for x in (goal, goal - 0.1)]
    assert [verdict.met for verdict in targets.judge(rows, {})] == [True, False]


def test_the_state_is_measured_beside_pytorchs(contenders):
    verdicts = targets.judge([], checks.run_checks(["state-size"], contenders, rounds=1))
    assert [(each.runner, each.measured, each.met) for each in verdicts] == [
        ("fusestep-optim", 10, True),
        ("torch", 12, None),
    ]
    assert "1 of 1 met" in results.format_markdown(describe_setup({}, 2, 1), [], verdicts, [])


def test_the_state_check_sees_a_further_tensor():
    params = [torch.zeros(5, requires_grad=True)]
    params[0].grad = torch.ones(5)
    optimizer = torch.optim.AdamW(params, amsgrad=True)
    optimizer.step()
    assert memory.state_bytes_per_parameter(optimizer, params) == 12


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


def test_a_table_is_aligned_markdown():
    assert format_table(["Name", "ms"], [["a", "10.25"]], "<>").splitlines() == [
        "| Name |    ms |",
        "| ---- | ----: |",
        "| a    | 10.25 |",
    ]


def test_widely_varying_times_are_pointed_out():
    steady = Row("plain", 1, "torch", "peer", "", 10.0, 9.0, 11.0, 1.0, 1.0)
    assert "varied" not in format_rows([steady])
    assert "varied widely in small" in format_rows([steady, replace(steady, workload="small", p80_ms=30.0)])


def test_results_are_written_as_markdown_json_and_a_chart(contenders, tmp_path):
    rows = race(TINY.values(), contenders, rounds=3, pause=0)
    verdicts = targets.judge(rows, {})
    results.write_results(tmp_path, describe_setup(contenders, 2, 3), rows, verdicts, [])

    text = (tmp_path / "cpu.json").read_text()
    record = json.loads(text)
    assert {"date", "cpu", "isa", "threads", "versions"} <= set(record)
    assert len(record["rows"]) == len(ENTRIES)
    assert len(record["targets"]) == 17 * 2 + 4 * 2
    assert all(row["p20_ms"] <= row["median_ms"] <= row["p80_ms"] for row in record["rows"])
    assert "/" not in text
    assert f'"{socket.gethostname()}"' not in text
    markdown = (tmp_path / "cpu.md").read_text()
    assert all(f"| {name} " in markdown for name in TINY)
    assert (tmp_path / "cpu.png").read_bytes().startswith(b"\x89PNG")
