"""Races the optimizers that keep little state for bfloat16 weights, and counts the updates that are lost.

The 8-bit peers take seconds for a step of GPT-2, and torchao compiles for each shape. So the model is a
smaller one of a single shape, which still overflows the caches. No runner clips.
"""

import importlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch

from bench.targets import Target
from fusestep._bench.agreement import DisagreementError
from fusestep._bench.inputs import StepInputs
from fusestep._bench.runners.torch_optimizer import OptimizerStep
from fusestep._bench.timing import time_interleaved
from fusestep._bench.workloads import BETAS, EPS, LR, WEIGHT_DECAY, StepWorkload
from fusestep.torch import AdamW

WORKLOAD = StepWorkload("", ((768, 3072),) * 10, 0, clipped=False, mixed=True)
_SLOW_LR, _SLOW_STEPS = 1e-5, 1000  # as in fine-tuning


def _adamw_8bit(package: str, params: Any, **settings: Any) -> Any:
    os.environ["HF_HUB_OFFLINE"] = "1"  # importing bitsandbytes would otherwise ask the hub for a kernel
    return importlib.import_module(f"{package}.optim").AdamW8bit(params, **settings)


OURS: dict[str, Callable[..., Any]] = {
    "fusestep, default": AdamW,
    "fusestep, 16/16 bits": partial(AdamW, master_bits=16, moment_bits=16),
    "fusestep, 24/8 bits": partial(AdamW, master_bits=24, moment_bits=8),
    "fusestep, 16/8 bits": partial(AdamW, master_bits=16, moment_bits=8),
}
PEERS: dict[str, Callable[..., Any]] = {
    "PyTorch on bfloat16": partial(torch.optim.AdamW, fused=True),
    "bitsandbytes 8-bit": partial(_adamw_8bit, "bitsandbytes"),
    "torchao 8-bit": partial(_adamw_8bit, "torchao"),
}
# Each peer against the format of ours that holds as much state.
_MATCHES = dict(
    zip(PEERS, ("fusestep, 16/16 bits", "fusestep, 16/8 bits", "fusestep, 16/8 bits"), strict=True)
)
_COUNTED = [*OURS, "PyTorch on bfloat16"]

TARGETS = {
    **{
        f"{ours} vs {peer}": Target(f"{ours}, speed vs {peer}", "x", at_least=1.0)
        for peer, ours in _MATCHES.items()
    },
    **{
        f"{name}: {key}": Target(f"{name}: {words}", unit)
        for key, words, unit in (
            ("ms", f"a step of {WORKLOAD.elements / 1e6:.0f} M parameters", " ms"),
            ("bytes", "state a parameter", " bytes"),
        )
        for name in OURS | PEERS
    },
    **{
        f"{name}: kept": Target(f"{name}: updates of {_SLOW_LR:g} that reach the weights", "%")
        for name in _COUNTED
    },
}


class _Step(OptimizerStep):
    def __init__(self, make_optimizer: Callable[..., Any], workload: StepWorkload) -> None:
        super().__init__(StepInputs(workload))
        self.optimizer = make_optimizer(self.params, lr=LR, betas=BETAS, eps=EPS, weight_decay=WEIGHT_DECAY)

    def run(self) -> None:
        self.optimizer.step()

    def state(self) -> NoReturn:
        raise NotImplementedError("each of these optimizers has a format of its own")


@torch.no_grad()
def _check_first_step(name: str, runner: _Step) -> None:
    """From zero weights, a first step moves each by the rate, to within a spacing of bfloat16."""
    for param in runner.params:
        param.zero_()
    runner.prepare()
    expected = [-LR * grad.float().sign() for grad in runner.micro_batches[0]]
    runner.run()
    runner.release()
    if not all(
        ((p - want).abs() <= 2.0**-7 * LR).all() for p, want in zip(runner.params, expected, strict=True)
    ):
        raise DisagreementError(f"{name} did not take AdamW's first step")


def kept_share(make_optimizer: Callable[..., Any]) -> float:
    """Return how far new weights of a GPT-2 move under a constant gradient, in percent of the exact way."""
    weights = 0.02 * torch.randn(4096, generator=torch.Generator().manual_seed(0))
    param = torch.nn.Parameter(weights.bfloat16())
    start = param.detach().double()
    optimizer = make_optimizer([param], lr=_SLOW_LR, betas=BETAS, eps=EPS, weight_decay=0.0)
    for _ in range(_SLOW_STEPS):
        param.grad = torch.ones_like(param)
        optimizer.step()
    return float(100 * (start - param.detach().double()).mean() / (_SLOW_STEPS * _SLOW_LR))


def measure(rounds: int) -> dict[str, float]:
    runners = {name: _Step(make, WORKLOAD) for name, make in (OURS | PEERS).items()}
    for name, runner in runners.items():
        _check_first_step(name, runner)
    timings = time_interleaved(runners, rounds)
    values = {
        f"{ours} vs {peer}": timings[peer].median / timings[ours].median for peer, ours in _MATCHES.items()
    }
    values |= {f"{name}: ms": 1e3 * timing.median for name, timing in timings.items()}
    values |= {f"{name}: bytes": runner.state_bytes() for name, runner in runners.items()}
    return values | {f"{name}: kept": kept_share((OURS | PEERS)[name]) for name in _COUNTED}
