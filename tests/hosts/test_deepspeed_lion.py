"""The kit finds the one way in which DeepSpeed's Lion differs from optax's."""

import numpy as np
import pytest
import torch
from deepspeed.ops.lion import DeepSpeedCPULion
from deepspeed.ops.op_builder import CPULionBuilder

import fusestep as fs

# Stands in for <torch/extension.h>, which is all of PyTorch's C++ interface. The kernel needs only a tensor.
TENSORS_ONLY = """#pragma once
#include <torch/csrc/utils/pybind.h>
namespace torch { using at::Tensor; }
"""


@pytest.fixture
def quick_build(monkeypatch, tmp_path):
    """Compiles DeepSpeed's own sources as one file, unoptimised, and apart from the build that is raced."""
    builder, unit, header = CPULionBuilder(), tmp_path / "lion.cpp", tmp_path / "torch" / "extension.h"
    unit.write_text("".join(f'#include "{builder.deepspeed_src_path(path)}"\n' for path in builder.sources()))
    header.parent.mkdir()
    header.write_text(TENSORS_ONLY)
    flags = [*builder.cxx_args(), "-O0", "-g0", f"-I{tmp_path}"]
    monkeypatch.setattr(CPULionBuilder, "sources", lambda _: [str(unit)])
    monkeypatch.setattr(CPULionBuilder, "cxx_args", lambda _: flags)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))


@pytest.mark.usefixtures("quick_build")
def test_the_kit_reports_that_deepspeeds_lion_moves_idle_weights():
    # One optimizer serves every call, since making one looks for its compiled kernel again.
    optimizer = DeepSpeedCPULion([torch.zeros(1)])

    def update(p, g, m, *, step, lr, betas, weight_decay):
        param = torch.from_numpy(p)
        param.grad = torch.from_numpy(g)
        optimizer.param_groups[0].update(params=[param], lr=lr, betas=betas, weight_decay=weight_decay)
        optimizer.state = {param: {"step": step - 1, "exp_avg": torch.from_numpy(m)}}
        optimizer.step()

    def unless_idle(p, g, m, **options):
        idle, before = (g == 0) & (m == 0), p.copy()
        update(p, g, m, **options)
        p[...] = np.where(idle, before * (1 - options["lr"] * options["weight_decay"]), p)

    options = {"hyper": {"weight_decay": 0.1}, "layouts": "contiguous", "finite": True, "examples": 20}
    with pytest.raises(AssertionError, match="an idle weight, whose gradient and state are zero, moves"):
        fs.testing.check_rule(update, fs.rules.lion, **options)
    fs.testing.check_rule(unless_idle, fs.rules.lion, **options)
