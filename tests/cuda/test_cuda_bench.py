"""The GPU benchmark in miniature, so that its runners are known to compute their workloads."""

from unittest import mock

import pytest

from bench.gpu import races, runners, schedule
from bench.gpu.__main__ import format_results, judge

GIB = 2**30


def tiny_races(peers):
    with mock.patch.multiple(races, MODELS={"small": ((9, 8), (5,))}, MANY_SMALL=((3,), (70,))):
        return [race for race in races.races_for(["small"], peers) if race.rival != "flashoptim"]


def test_the_benchmark_checks_its_runners_and_judges_every_race(torch_gpu):
    with (
        mock.patch.object(runners, "DEVICE", "cpu" if torch_gpu.emulated else "cuda"),
        mock.patch.object(races.Race, "steps", 2),
    ):
        # JAX is held to the CPU in this process.
        peers = ["fused", "grad_scale", *["optax"] * torch_gpu.emulated]
        report = format_results({race: race.prepare()(1) for race in tiny_races(peers)})
    for title in ("plain, GPT-2 small", "clipped, GPT-2 small", "mixed, GPT-2 small", "2 small tensors"):
        assert f"{title}, speed vs fastest peer" in report
    assert "share of copy bandwidth" in report and "speed vs our mixed" in report


def test_the_closest_race_decides_a_verdict():
    fused, optax = (race for race in tiny_races(["fused", "optax"])[:2])
    (verdict,) = judge({fused: (1.0, 2.0), optax: (2.0, 2.2)})
    assert verdict.measured == pytest.approx(1.1) and verdict.met is False


def test_every_race_runs_once_and_an_h100_compiles_in_two_waves():
    every = races.races_for(races.MODELS, races.PEERS)
    waves = schedule.waves(every, 79 * GIB, processes=16)
    assert sorted(str(race) for wave in waves for job in wave for race in job) == sorted(map(str, every))
    assert len(waves) == 2
    assert all(len(wave) <= 2 for wave in schedule.waves(every, 79 * GIB, processes=2))
