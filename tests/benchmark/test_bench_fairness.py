"""The race is fair: each runner does the whole work, on equal terms. Nothing here depends on speed."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny_race import AFTER_BACKWARD, ENTRIES, STEPS, TINY

from bench.areas import layouts, small_state
from bench.race import avx2, stream
from fusestep._bench.agreement import DisagreementError, check_agreement
from fusestep._bench.inputs import StepInputs
from fusestep._bench.options import chosen_workloads
from fusestep._bench.race import race
from fusestep._bench.runner import Contender, Runner
from fusestep._bench.runners import fusestep_numpy, fusestep_torch_class
from fusestep._bench.runners.backward import Backward
from fusestep._bench.runners.torch_arrays import to_array
from fusestep._bench.timing import time_interleaved
from fusestep._bench.workloads import MAX_NORM, gpt2_shapes


def test_shapes_are_those_of_gpt2_small():
    shapes = gpt2_shapes()
    assert (len(shapes), sum(map(math.prod, shapes))) == (148, 124_439_808)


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
    monkeypatch.setattr(fusestep_torch_class, "MAX_NORM", None)
    with pytest.raises(DisagreementError, match="step 1: m"):
        check_agreement("cheat", contenders["fusestep-optim"], TINY["mixed-after-backward"])


def test_pytorch_races_with_grad_scale_and_without(contenders):
    runner = contenders["torch"].runner(TINY["clipped"])
    seen = {}
    for variant in runner.variants:
        runner.variant = variant
        runner.prepare()
        runner.run()
        seen[runner.variant] = runner.optimizer.grad_scale is not None
    assert seen == {"norm by dot": False, "norm by dot, grad_scale": True}


def test_the_avx2_runner_chooses_the_kernels_of_a_warm_optimizer(monkeypatch):
    runner = fusestep_numpy.FusestepStep(StepInputs(TINY["plain"]))
    runner.prepare()
    runner.run()
    monkeypatch.setattr(avx2, "_AVX2", 99)
    with pytest.raises(RuntimeError, match=r"(?i)isa|instruction set"):
        avx2.OnAvx2(runner).run()
    runner.run()


@pytest.mark.parametrize("case", layouts.CASES, ids=lambda case: case.description)
def test_each_layout_case_steps_on_tensors_that_are_not_in_c_order(case):
    shape = (4, 5, 3, 3)[: len(case.workload.shapes[0])]
    runner = layouts.LaidOutStep(replace(case, workload=replace(case.workload, shapes=(shape,))))
    runner.prepare()
    assert not any(grads[0].flags.c_contiguous for grads in runner.micro_batches)


def test_the_count_of_kept_updates_tells_a_master_from_none():
    # At the end a weight is off its master by up to half a spacing, 2^-13 below 1/16, of a way of 0.01.
    assert small_state.kept_share(small_state.OURS["fusestep, default"]) == pytest.approx(
        100, abs=100 * 2**-13 / 0.01
    )
    assert small_state.kept_share(small_state.PEERS["PyTorch on bfloat16"]) < 50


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
