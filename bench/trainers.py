"""Whole training steps of a language model, with fusestep's optimizer and with PyTorch's."""

import contextlib
import importlib
import os
import sys
import time
from abc import abstractmethod
from typing import Any

import torch

from bench.widening import fast_bfloat16_products
from fusestep._bench.runner import Runner
from fusestep._bench.workloads import BETAS, EPS, MAX_NORM, WEIGHT_DECAY
from fusestep.torch import AdamW

TOKENS = 64
_LR = 5e-5  # for fine-tuning


def import_transformers() -> Any:
    # Plain PyTorch layers: hub kernels are further downloads, and our kernels/ folder shadows their package.
    os.environ["USE_HUB_KERNELS"] = "NO"
    sys.modules["kernels"] = None  # type: ignore[assignment]
    transformers = importlib.import_module("transformers")  # by name, or mypy follows it into kernels/

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers


def load_model(name: str, dtype: str) -> Any:
    model = import_transformers().AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    for param in model.parameters():
        param.data = param.data.clone()  # out of the mapped file, which gets no huge pages
    return model.train()


class Trainer(Runner):
    """Forward, backward, clip and step, on one sequence of random tokens."""

    optimizer: torch.optim.Optimizer

    def __init__(self, model: Any) -> None:
        self.params: list[torch.Tensor] = list(model.parameters())
        self.optimizer_seconds: list[float] = []
        self._model = model
        self._generator = torch.Generator().manual_seed(0)

    def prepare(self) -> None:
        self._tokens = torch.randint(self._model.config.vocab_size, (1, TOKENS), generator=self._generator)

    def run(self) -> None:
        with fast_bfloat16_products() if self._model.dtype == torch.bfloat16 else contextlib.nullcontext():
            self._model(self._tokens, labels=self._tokens, use_cache=False).loss.backward()
        start = time.perf_counter()
        self.clip_and_step()
        self.optimizer_seconds.append(time.perf_counter() - start)
        self._model.zero_grad()

    @abstractmethod
    def clip_and_step(self) -> None: ...


class FusestepTrainer(Trainer):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.optimizer = AdamW(self.params, _LR, BETAS, EPS, WEIGHT_DECAY, clip_global_norm=MAX_NORM)

    def clip_and_step(self) -> None:
        self.optimizer.step()


class TorchTrainer(Trainer):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._mixed = model.dtype != torch.float32
        self._masters = [param.detach().float() for param in self.params] if self._mixed else self.params
        # Kept between steps, since new memory for the widened gradients would cost page faults.
        self._wide_grads = [torch.zeros_like(master) for master in self._masters] if self._mixed else []
        for master, grad in zip(self._masters, self._wide_grads, strict=self._mixed):
            master.grad = grad
        self.optimizer = torch.optim.AdamW(self._masters, _LR, BETAS, EPS, WEIGHT_DECAY, fused=True)

    @torch.no_grad()
    def clip_and_step(self) -> None:
        if self._mixed:
            grads: list[Any] = [param.grad for param in self.params]
            torch._foreach_copy_(self._wide_grads, grads)
        torch.nn.utils.clip_grad_norm_(self._masters, MAX_NORM, foreach=True)
        self.optimizer.step()
        if self._mixed:
            torch._foreach_copy_(self.params, self._masters)


TRAINERS: dict[str, type[Trainer]] = {"fusestep-optim": FusestepTrainer, "torch-stock": TorchTrainer}
