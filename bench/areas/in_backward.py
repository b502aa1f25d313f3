"""Times whole training steps with the backward modes against stock PyTorch, and measures their memory."""

import gc
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from bench.memory import peak_resident_bytes, reset_peak
from bench.small_gpt2 import LAYERS, LR, new_batch, new_model
from bench.targets import Target
from bench.widening import fast_bfloat16_products, needs_widening
from fusestep._bench.agreement import DisagreementError
from fusestep._bench.runner import Runner
from fusestep._bench.timing import time_interleaved
from fusestep._bench.workloads import MAX_NORM
from fusestep.torch import AdamW

# By name: the weights' dtype, the micro-batches of a step, and the targets for the cost and the whole step.
_CASES = {
    "bfloat16, four micro-batches": (torch.bfloat16, 4, 3.0, 1.3),
    "bfloat16, one micro-batch": (torch.bfloat16, 1, 2.0, None),
    "float32, one micro-batch": (torch.float32, 1, 1.4, None),
}
_MEMORY = {
    "stock": Target("stock, float32: resident memory a parameter", " bytes"),
    "ours": Target("step_in_backward, bfloat16, 24/8: resident memory a parameter", " bytes", at_most=5.5),
}
TARGETS = _MEMORY | {
    f"{case}: {row}": Target(f"{case}: {row}", unit, at_least=goal)
    for case, (_, _, cost, whole) in _CASES.items()
    for row, unit, goal in (
        ("forward and backward", " ms", None),
        ("further cost, stock", " ms", None),
        ("further cost, accumulate_in_backward", " ms", None),
        ("speed of that cost vs stock", "x", cost),
        ("speed of the whole step vs stock", "x", whole),
    )
}


class _ReadyGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, param: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        context.grad = grad
        return torch.zeros(())

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.grad.clone(), None


class _Training(Runner):
    """Forward and backward passes, with each gradient dropped at once. Subclasses train."""

    def __init__(self, dtype: torch.dtype, micro_batches: int, layers: int = LAYERS) -> None:
        self.model = new_model(dtype, layers)
        self.params: list[torch.Tensor] = list(self.model.parameters())
        self.batches = [new_batch() for _ in range(micro_batches)]
        self._ready: list[torch.Tensor] = []
        self.set_up()

    def set_up(self) -> None:
        for param in self.params:
            param.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))  # type: ignore[no-untyped-call]

    def step(self) -> None:
        """What follows the backward passes."""

    def skip_the_products(self) -> None:
        """Autograd then only copies a stored gradient for each parameter, and calls the hooks."""
        self._ready = [torch.randn_like(param) for param in self.params]

    def _loss(self, batch: dict[str, torch.Tensor]) -> Any:
        if self._ready:
            return sum(map(_ReadyGradient.apply, self.params, self._ready))
        return self.model(**batch).loss

    def run(self) -> None:
        for batch in self.batches:
            (self._loss(batch) / len(self.batches)).backward()
        self.step()


class _Stock(_Training):
    """A float32 master, gradients that autograd sums in float32, and the fused step."""

    variants = ("gradients freed", "gradients zeroed")

    def set_up(self) -> None:
        self._mixed = self.model.dtype != torch.float32
        self._masters = [param.detach().float() for param in self.params] if self._mixed else self.params
        for param in self.params:
            param.grad_dtype = torch.float32
        self._optimizer = torch.optim.AdamW(self._masters, LR, fused=True)

    @torch.no_grad()
    def step(self) -> None:
        if self._mixed:
            for master, param in zip(self._masters, self.params, strict=True):
                master.grad = param.grad
        self.norm = float(torch.nn.utils.clip_grad_norm_(self._masters, MAX_NORM, foreach=True))
        self._optimizer.step()
        if self._mixed:
            torch._foreach_copy_(self.params, self._masters)
            self._optimizer.zero_grad()
        self.model.zero_grad(set_to_none=self.variant != "gradients zeroed")


class _Accumulating(_Training):
    def set_up(self) -> None:
        self.optimizer = AdamW(self.params, LR, clip_global_norm=MAX_NORM)
        self.optimizer.accumulate_in_backward(self.model)

    def step(self) -> None:
        self.optimizer.step()
        self.model.zero_grad()


class _Stepping(_Accumulating):
    def set_up(self) -> None:
        self.optimizer = AdamW(self.params, LR, clip_tensor_norm=MAX_NORM, master_bits=24, moment_bits=8)
        self.optimizer.step_in_backward(self.model)


def _check_agreement(stock: _Stock, ours: _Accumulating) -> None:
    """Both have the same weights and data. PyTorch's norm is a float32 sum of millions of terms."""
    stock.run()
    ours.run()
    result = ours.optimizer.last_step
    if not (result and result.grad_norm and math.isclose(result.grad_norm, stock.norm, rel_tol=2**-7)):
        raise DisagreementError(f"the step gave {result}, but PyTorch's norm is {stock.norm}")


def _speeds(case: str, rounds: int) -> dict[str, float]:
    dtype, micro_batches, *_ = _CASES[case]
    stock, ours = _Stock(dtype, micro_batches), _Accumulating(dtype, micro_batches)
    runners = {"passes": _Training(dtype, micro_batches), "stock": stock, "ours": ours}
    # Emulated products are so slow that the costs would drown in their noise.
    if emulated := dtype == torch.bfloat16 and needs_widening():
        for runner in runners.values():
            torch.manual_seed(0)
            runner.skip_the_products()
    _check_agreement(stock, ours)
    ms = {name: 1e3 * timing.median for name, timing in time_interleaved(runners, rounds, 0.0).items()}
    stock_cost, our_cost = ms["stock"] - ms["passes"], ms["ours"] - ms["passes"]
    rows = {
        "further cost, stock": stock_cost,
        "further cost, accumulate_in_backward": our_cost,
        "speed of that cost vs stock": stock_cost / our_cost,
    }
    if not emulated:
        rows |= {
            "forward and backward": ms["passes"],
            "speed of the whole step vs stock": ms["stock"] / ms["ours"],
        }
    return {f"{case}: {row}": value for row, value in rows.items()}


def _peak(name: str, layers: int) -> tuple[int, int]:
    """The number of parameters, and the resident peak of three steps, the weights included."""
    training = _Stock(torch.float32, 1, layers) if name == "stock" else _Stepping(torch.bfloat16, 1, layers)
    reset_peak()
    with fast_bfloat16_products():
        for _ in range(3):
            training.run()
    return sum(param.numel() for param in training.params), peak_resident_bytes()


def _growth(name: str) -> float:
    """Between two new processes, whose models differ by twelve layers."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as process:
        (few, low), (many, high) = process.map(_peak, [name] * 2, (LAYERS, LAYERS + 12))
    return (high - low) / (many - few)


def measure(rounds: int) -> dict[str, float]:
    rows: dict[str, float] = {}
    for case in _CASES:
        # A cost is a small difference between two noisy times, so it gets more rounds.
        rows |= _speeds(case, 3 * rounds)
        gc.collect()
    return rows | {name: _growth(name) for name in _MEMORY}
