"""Times the traced rules on GPT-2 small: against streaming loops, fused peers and C's AdamW."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

import fusestep as fs
import fusestep.torch
from bench.areas.numba_backend import first_step_seconds
from bench.race import stream
from bench.targets import Target
from fusestep._bench.agreement import DisagreementError, check_agreement
from fusestep._bench.inputs import StepInputs
from fusestep._bench.runner import Contender, Runner
from fusestep._bench.runners.fusestep_numpy import FusestepStep
from fusestep._bench.runners.torch_optimizer import OptimizerStep
from fusestep._bench.timing import time_interleaved
from fusestep._bench.workloads import (
    BETAS,
    EPS,
    LR,
    MAX_NORM,
    WEIGHT_DECAY,
    StepWorkload,
    gpt2_shapes,
    small_shapes,
    step_workloads,
)


def _deepspeed_lion(params: Any, **settings: Any) -> Any:
    from deepspeed.ops.lion import DeepSpeedCPULion  # compiles for a minute, the first time

    return DeepSpeedCPULion(params, **settings)


class _Race(NamedTuple):
    rule: fs.rules.Rule
    hyper: dict[str, Any]
    states: int
    peer_name: str
    peer: Callable[..., Any]


RACES = {
    "SGD": _Race(fs.rules.sgd, {"momentum": 0.9}, 1, "PyTorch's fused", partial(torch.optim.SGD, fused=True)),
    "Adam": _Race(fs.rules.adam, {}, 2, "PyTorch's fused", partial(torch.optim.Adam, fused=True)),
    "Adagrad": _Race(fs.rules.adagrad, {}, 1, "PyTorch's fused", partial(torch.optim.Adagrad, fused=True)),
    "Lion": _Race(fs.rules.lion, {"betas": (0.9, 0.99)}, 1, "DeepSpeed's", _deepspeed_lion),
}
TARGETS = {
    **{
        f"{name} {key}": target
        for name, race in RACES.items()
        for key, target in {
            "stream": Target(f"{name}, plain, speed vs a streaming loop of its bytes", "%", at_least=90),
            "plain": Target(f"{name}, plain, speed vs {race.peer_name}", "x", at_least=1.0),
            "clipped": Target(
                f"{name}, clipped, speed vs clip_grad_norm_ and {race.peer_name}", "x", at_least=1.4
            ),
        }.items()
    },
    **{
        f"own {name}": Target(f"AdamW as a user's rule, {name}, speed vs the C kernels", "x", at_least=0.9)
        for name in ("plain", "mixed")
    },
    "cold": Target("A rule's first step, empty cache", " s", at_most=5),
    "cached": Target("A rule's first step, cached", " s", at_most=1),
}


@fs.rules.define(m="signed", v="positive")
def own_adamw(
    p: Any,
    g: Any,
    m: Any,
    v: Any,
    *,
    step: Any,
    lr: Any,
    betas: Any = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0,
) -> tuple[Any, ...]:
    """As in the paper, with no thought for speed."""
    m = betas[0] * m + (1 - betas[0]) * g
    v = betas[1] * v + (1 - betas[1]) * g**2
    m_hat, v_hat = m / (1 - betas[0] ** step), v / (1 - betas[1] ** step)
    return p - lr * (m_hat / (np.sqrt(v_hat) + eps) + weight_decay * p), m, v


class _Step(OptimizerStep):
    """Ours or a peer's, in PyTorch."""

    def __init__(self, race: _Race, inputs: StepInputs, *, ours: bool) -> None:
        super().__init__(inputs)
        self._ours, self.clips = ours, False
        make = partial(fusestep.torch.Optimizer, rule=race.rule) if ours else race.peer
        self.optimizer = make(self.params, lr=LR, weight_decay=WEIGHT_DECAY, **race.hyper)

    def run(self) -> None:
        if self._ours:
            self.optimizer.param_groups[0]["clip_global_norm"] = MAX_NORM if self.clips else None
        elif self.clips:
            torch.nn.utils.clip_grad_norm_(self.params, MAX_NORM, foreach=True)
        self.optimizer.step()

    def state(self) -> NoReturn:
        raise NotImplementedError("each rule has states of its own")


def _check(name: str, race: _Race, workload: StepWorkload) -> None:
    inputs = StepInputs(replace(workload, shapes=small_shapes(3)))
    ours, peer = (_Step(race, inputs, ours=each) for each in (True, False))
    for clips in (False, True):
        for runner in (ours, peer):
            runner.clips = clips
            runner.prepare()
            runner.run()
    # Weights are below 1, and each step rounds them a few times. One step moves them by about 1e-3.
    if not all(
        torch.allclose(a, b, rtol=0, atol=2.0**-20) for a, b in zip(ours.params, peer.params, strict=True)
    ):
        raise DisagreementError(f"{name} does not step as its peer does")


def _race(name: str, workload: StepWorkload, ceiling: Runner, rounds: int) -> dict[str, float]:
    _check(name, race := RACES[name], workload)
    inputs = StepInputs(workload)
    steps = {"ours": _Step(race, inputs, ours=True), "peer": _Step(race, inputs, ours=False)}
    # The streaming loop has huge pages, as NumPy's arrays do and PyTorch's parameters do not.
    on_arrays = FusestepStep(inputs, rule=race.rule, **race.hyper)
    plain = time_interleaved({**steps, "arrays": on_arrays, "stream": ceiling}, rounds)
    for runner in steps.values():
        runner.clips = True
    clipped = time_interleaved(steps, rounds)
    return {
        f"{name} stream": 100 * plain["stream"].median / plain["arrays"].median,
        f"{name} plain": plain["peer"].median / plain["ours"].median,
        f"{name} clipped": clipped["peer"].median / clipped["ours"].median,
    }


def _own_adamw(workload: StepWorkload, rounds: int) -> float:
    as_rule = partial(FusestepStep, rule=own_adamw, betas=BETAS, eps=EPS)
    check_agreement("own_adamw", Contender("ours", "", as_rule), workload)
    inputs = StepInputs(workload)
    timings = time_interleaved({"rule": as_rule(inputs), "c": FusestepStep(inputs)}, rounds)
    return timings["c"].median / timings["rule"].median


def measure(rounds: int) -> dict[str, float]:
    workloads = {workload.name: workload for workload in step_workloads(gpt2_shapes(), ())}
    torch.set_num_threads(threads := fs.get_num_threads())
    values: dict[str, float] = {}
    for states in (1, 2):
        ceiling = stream.load(threads, states).step_runner(StepInputs(workloads["plain"]))
        for name in (name for name, race in RACES.items() if race.states == states):
            values |= _race(name, workloads["plain"], ceiling, rounds)
    values |= {f"own {name}": _own_adamw(workloads[name], rounds) for name in ("plain", "mixed")}
    values["cold"], values["cached"] = first_step_seconds(
        "Optimizer(param, fusestep.rules.adam, clip_global_norm=1.0)"
    )
    return values
