"""Times calls so small that only their fixed cost shows, and steps of one tensor at a time."""

import timeit
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

import numpy as np
import torch

import fusestep as fs
from bench.targets import Target
from fusestep.torch import AdamW

_FUNCTIONS = ("adamw_update", "AdamW.step", "global_norm", "accumulate", "cast")
_MODELS = {
    "1 tiny tensor": [(16,)],
    "6 tiny tensors": [(16,)] * 6,
    "100 k parameters": [(128, 256), (128,), (256, 128), (256,), (128, 256), (128,)],
}
_TENSORS = 148  # as many as GPT-2 has
_SECONDS_A_TURN = 0.02

TARGETS = {
    **{
        name: Target(f"`{name}` on 16 elements, speed vs a step in NumPy", "x", at_least=1)
        for name in _FUNCTIONS
    },
    **{name: Target(f"PyTorch class, {name}, speed vs `fused=True`", "x", at_least=1) for name in _MODELS},
    "one_at_a_time": Target(
        f"{_TENSORS} bound tensors one at a time, time beyond one step", " ms", at_most=1
    ),
    "first_gradient": Target("A first gradient beside 1,000 bound tensors, time vs a plain step", "x"),
}


def _seconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Return each call's median time. The calls take turns, so that drift falls on all alike."""
    counts = {}
    for name, call in calls.items():
        call()
        counts[name] = 1 + int(_SECONDS_A_TURN / (timeit.timeit(call, number=5) / 5))
    turns = [
        {name: timeit.timeit(call, number=counts[name]) / counts[name] for name, call in calls.items()}
        for _ in range(3 * rounds)
    ]
    return {name: median(turn[name] for turn in turns) for name in calls}


def _step_in_numpy(p: Any, g: Any, m: Any, v: Any, step: int = 9, lr: float = 1e-3) -> None:
    m *= 0.9
    m += 0.1 * g
    v *= 0.999
    v += 0.001 * g * g
    p *= 1 - lr * 0.01
    p -= lr / (1 - 0.9**step) * m / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)


def _functions(rounds: int) -> dict[str, float]:
    p, g, m, v, sums = (np.ones(16, np.float32) for _ in range(5))
    optimizer = fs.AdamW(p)
    # The gradient changes places from call to call, as in a training loop.
    grads = [g, g.copy()]

    def fresh() -> Any:
        grads.reverse()
        return grads[0]

    seconds = _seconds(
        {
            "numpy": lambda: _step_in_numpy(p, fresh(), m, v),
            "adamw_update": lambda: fs.adamw_update(p, fresh(), m, v, step=9, lr=1e-3),
            "AdamW.step": lambda: optimizer.step(fresh()),
            "global_norm": lambda: fs.global_norm(fresh()),
            "accumulate": lambda: fs.accumulate(sums, fresh()),
            "cast": lambda: fs.cast(fresh(), np.float16),
        },
        rounds,
    )
    return {name: seconds["numpy"] / seconds[name] for name in _FUNCTIONS}


def _parameters(shapes: Any) -> list[torch.nn.Parameter]:
    params = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def _against_fused(shapes: Any, rounds: int) -> float:
    ours, theirs = AdamW(_parameters(shapes)), torch.optim.AdamW(_parameters(shapes), fused=True)
    seconds = _seconds({"ours": ours.step, "theirs": theirs.step}, rounds)
    return seconds["theirs"] / seconds["ours"]


def _one_at_a_time(rounds: int) -> float:
    """Through the stepper, as the hooks of `step_in_backward` go, without autograd's own cost."""
    optimizer = AdamW(params := _parameters([(16,)] * _TENSORS))
    stepper, state = optimizer._stepper, optimizer.state

    def in_parts() -> None:
        stepper.prepare(optimizer.param_groups, optimizer.defaults)
        for param in params:
            stepper.step_part((param,), (param.grad,), state)

    seconds = _seconds({"whole": optimizer.step, "parts": in_parts}, rounds)
    return 1e3 * (seconds["parts"] - seconds["whole"])


def _first_gradient(rounds: int) -> float:
    late = [torch.nn.Parameter(torch.ones(16)) for _ in range(rounds)]
    optimizer = AdamW([*_parameters([(16,)] * 1000), *late])
    optimizer.step()
    first, plain = [], []
    for param in late:
        param.grad = torch.ones(16)
        first.append(timeit.timeit(optimizer.step, number=1))
        plain.append(min(timeit.repeat(optimizer.step, number=1, repeat=3)))
    return median(first) / median(plain)


def measure(rounds: int) -> dict[str, float]:
    torch.set_num_threads(fs.get_num_threads())
    return {
        **_functions(rounds),
        **{name: _against_fused(shapes, rounds) for name, shapes in _MODELS.items()},
        "one_at_a_time": _one_at_a_time(rounds),
        "first_gradient": _first_gradient(rounds),
    }
