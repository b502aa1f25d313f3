"""DeepSpeed's CPUAdam in place of PyTorch's optimizer, with the same passes around it."""

import ctypes
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.op_builder import CPUAdamBuilder

from fusestep._bench.runner import Contender
from fusestep._bench.runners.torch_peer import TorchStep
from fusestep._bench.workloads import BETAS, EPS, LR, WEIGHT_DECAY


class DeepSpeedStep(TorchStep):
    takes_grad_scale = False

    def make_optimizer(self, masters: list[torch.Tensor]) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = DeepSpeedCPUAdam(
            masters, lr=LR, betas=BETAS, eps=EPS, weight_decay=WEIGHT_DECAY, adamw_mode=True
        )
        return optimizer


def _built_isa(extension: Any) -> str:
    """Ask the binary for its instruction set, which it tells only by printing from C."""
    flush_c_streams = ctypes.CDLL(None).fflush
    sys.stdout.flush()
    flush_c_streams(None)
    with tempfile.TemporaryFile("w+") as banner:
        stdout = os.dup(1)
        os.dup2(banner.fileno(), 1)
        try:
            extension.create_adam(-1, LR, *BETAS, EPS, WEIGHT_DECAY, True, True)
            extension.destroy_adam(-1)
            flush_c_streams(None)
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        banner.seek(0)
        match = re.search(r"with (\w+) arithmetic", banner.read())
    return match[1] if match else "unknown"


def load(threads: int) -> Contender:
    torch.set_num_threads(threads)  # the extension shares PyTorch's OpenMP runtime
    print("Loading DeepSpeed's kernel (compiling it takes a minute, the first time)", file=sys.stderr)
    extension = CPUAdamBuilder().load()
    isa = _built_isa(extension)
    torch_isa = torch.backends.cpu.get_cpu_capability()
    if isa in ("scalar", "unknown") or (torch_isa == "AVX512" and isa != torch_isa):
        raise RuntimeError(f"its kernel was built for the {isa} instruction set, below this CPU's best")
    if not re.search(b"GOMP_parallel|__kmpc_fork_call", Path(extension.__file__).read_bytes()):
        raise RuntimeError("its kernel was built without OpenMP")
    return Contender("peer", f"{deepspeed.__version__} ({isa}, OpenMP)", DeepSpeedStep, runs=lambda _: True)
