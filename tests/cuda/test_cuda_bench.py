"""The GPU benchmark in miniature, so that its runners are known to compute their workloads."""

from unittest import mock

import torch

from bench import gpu, gpu_runners


def test_the_benchmark_checks_its_runners_and_judges_every_race(torch_gpu, capsys):
    with (
        mock.patch.object(gpu_runners, "DEVICE", "cpu" if torch_gpu.emulated else "cuda"),
        mock.patch.multiple(gpu, MODELS={"small": ((9, 8), (5,))}, MANY_SMALL=((3,), (70,)), STEPS_PER_RUN=2),
        mock.patch.object(torch.cuda, "get_device_name", lambda: "some GPU"),
        mock.patch.object(gpu, "gc"),  # a whole test run's heap takes long to collect
    ):
        status = gpu.main(["--rounds", "1", "--peers", "fused"])
    lines = capsys.readouterr().out.splitlines()
    for key in ("plain", "clipped", "mixed", "small", "copy", "compact"):
        assert any(gpu.TARGETS[f"{key}/small"].description in line for line in lines)
    assert status == any("MISSED" in line for line in lines)
