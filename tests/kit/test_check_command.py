"""`python -m fusestep check` runs what this machine can, says what it cannot, and fails on a fault."""

import re
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import fusestep as fs
from fusestep.kernels import NATIVE, reference
from fusestep.testing import _command, _targets, check_adamw
from support import gpus
from support.backends import HAS_GPU
from support.children import python

gpu = gpus.fixture("emulated-cupy", "emulated-torch", "gpu-cupy", "gpu-torch")


def outcomes(output):
    return dict(re.findall(r"^([a-z][\w-]*) +(passed|not run|FAILED)", output, re.MULTILINE))


def test_every_back_end_and_instruction_set_passes_or_says_why_it_did_not_run():
    done = python("-m", "fusestep", "check", "--examples", 0)
    assert done.returncode == 0 and not done.stderr, done.stdout + done.stderr
    found, supported = outcomes(done.stdout), fs.info()["supported_isas"]
    for isa in ("scalar", "avx2", "avx512", "neon"):
        assert found.pop(f"c-{isa}") == ("passed" if isa in supported else "not run")
    assert found.pop("numba") == found.pop("reference") == "passed"
    assert (
        "passed" in found.values() if HAS_GPU else re.search("^cuda +not run: .+", done.stdout, re.MULTILINE)
    )


def run_with(capsys, backends):
    report = fs.info() | {"backends": backends, "supported_isas": ["scalar"], "cuda": "unavailable: no GPU"}
    with mock.patch.object(_command, "info", lambda: report):
        return _command.run(examples=0, seed=0), capsys.readouterr().out


def test_a_faulty_back_end_fails_with_its_report(capsys):
    with mock.patch.object(reference, "clip_factor", lambda *_: 0.5):
        status, output = run_with(capsys, {"reference": "available"})
    assert status == 1 and "FAILED in float32" in output and "Property broken" in output
    assert output.endswith("0 passed, 1 failed, 1 not run\n")


def test_a_back_end_that_does_not_load_fails(capsys):
    status, output = run_with(capsys, {"c": "unavailable: it is damaged"})
    assert status == 1 and "FAILED to load: it is damaged" in output


def test_an_instruction_set_is_selected_for_the_call_alone():
    seen = []
    with mock.patch.object(_targets, "adamw_update", lambda *_, **__: seen.append(NATIVE.isa)):
        for isa in fs.info()["supported_isas"]:
            _targets.Target("c", isa).update()
    assert len(set(seen)) == len(seen) and 0 not in seen and NATIVE.isa == 0


def test_a_gpu_without_an_array_library_is_reported():
    with (
        mock.patch.dict(sys.modules, cupy=None),
        mock.patch.object(torch.cuda, "is_available", lambda: False),
    ):
        reasons = dict(_targets.gpu_updates())
    assert reasons["cupy"].startswith("cupy did not load") and "cannot use the GPU" in reasons["torch"]


def test_the_cuda_back_end_passes_through_each_array_library(gpu, monkeypatch):
    library = "torch" if isinstance(gpu, gpus.TorchGpu) else "cupy"
    if gpu.emulated and library == "torch":
        monkeypatch.setattr(torch.Tensor, "cuda", lambda x: x.clone())
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    elif gpu.emulated:

        def as_strided(x, shape, strides):
            return gpu.cupy.ndarray(np.lib.stride_tricks.as_strided(x._memory, shape, strides))

        gpu.cupy.lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=as_strided))
    check_adamw(dict(_targets.gpu_updates())[library], examples=0)


@pytest.mark.parametrize("option", ["--seed", "--examples"])
def test_a_negative_number_is_refused(option):
    done = python("-m", "fusestep", "check", f"{option}=-1")
    assert done.returncode == 2 and f"{option}: must be a whole number" in done.stderr
