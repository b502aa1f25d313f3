"""PyTorch's fused AdamW with the passes that it needs around it, and `Tensor.copy_`."""

import itertools

import torch

from fusestep._bench.inputs import Array, StepInputs, cast_source
from fusestep._bench.runner import CastRunner, Contender, State
from fusestep._bench.runners.torch_arrays import empty_tensor, to_array, to_tensor
from fusestep._bench.runners.torch_optimizer import OptimizerStep
from fusestep._bench.workloads import BETAS, EPS, LR, MAX_NORM, WEIGHT_DECAY, CastWorkload

# A variant is a list of these, joined by commas.
_STOCK_NORM = "get_total_norm"  # the one inside clip_grad_norm_
_DOT_NORM = "norm by dot"
_STAGED_SUM = "staged sum"
_GRAD_SCALE = "grad_scale"  # GradScaler's attribute, by which the fused kernel divides the gradients itself
_STAGE_ELEMENTS = 1 << 18


class TorchStep(OptimizerStep):
    """The foreach operations are used throughout: the same kernels as a loop, with less Python."""

    takes_grad_scale = True

    def __init__(self, inputs: StepInputs) -> None:
        super().__init__(inputs)
        self._masters = self.params
        self._sums: list[torch.Tensor] = []
        if self.workload.mixed:
            self._masters = [param.detach().float() for param in self.params]
            self._sums = [torch.zeros_like(master) for master in self._masters]
            for master, total in zip(self._masters, self._sums, strict=True):
                master.grad = total
        self._stage = torch.zeros(_STAGE_ELEMENTS)
        self.optimizer = self.make_optimizer(self._masters)
        if self.workload.clipped:
            choices = itertools.product(
                (_STOCK_NORM, _DOT_NORM) if self.workload.many_small else (_DOT_NORM,),
                ("", _STAGED_SUM) if self.workload.micro_batches > 1 else ("",),
                ("", _GRAD_SCALE) if self.takes_grad_scale else ("",),
            )
            self.variants = tuple(", ".join(filter(None, choice)) for choice in choices)

    def make_optimizer(self, masters: list[torch.Tensor]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(masters, LR, BETAS, EPS, WEIGHT_DECAY, fused=True)

    def run(self) -> None:
        if self.workload.mixed:
            torch._foreach_copy_(self._sums, self.micro_batches[0])
            for grads in self.micro_batches[1:]:
                self._add(grads)
        if self.workload.clipped:
            self._average_and_clip(self._grads())
        self.optimizer.step()
        if self.workload.mixed:
            with torch.no_grad():
                torch._foreach_copy_(self.params, self._masters)

    def state(self) -> State:
        params, masters = ([to_array(tensor) for tensor in column] for column in (self.params, self._masters))
        return State(params, masters, self.state_arrays("exp_avg"), self.state_arrays("exp_avg_sq"))

    def _grads(self) -> list[torch.Tensor]:
        return self._sums if self.workload.mixed else self.micro_batches[0]

    def _add(self, grads: list[torch.Tensor]) -> None:
        if _STAGED_SUM not in self.variant:
            torch._foreach_add_(self._sums, grads)
            return
        # Adding across dtypes allocates a widened copy; a small buffer keeps that copy in the cache.
        for total, grad in zip(self._sums, grads, strict=True):
            pieces = (tensor.view(-1).split(_STAGE_ELEMENTS) for tensor in (total, grad))  # type: ignore[no-untyped-call]
            for total_piece, grad_piece in zip(*pieces, strict=True):
                total_piece.add_(self._stage[: grad_piece.numel()].copy_(grad_piece))

    def _average_and_clip(self, grads: list[torch.Tensor]) -> None:
        """Do the work of clip_grad_norm_, with the average folded into its one multiplication."""
        if _STOCK_NORM in self.variant:
            norm = torch.nn.utils.get_total_norm(grads, foreach=True)
        else:
            # On the CPU a dot product uses every thread, where a norm may use one.
            vectors = (grad.view(-1) for grad in grads)
            norm = torch.stack([torch.dot(vector, vector) for vector in vectors]).sum().sqrt()
        divisor = (norm / MAX_NORM).clamp(min=len(self.micro_batches))
        in_kernel = _GRAD_SCALE in self.variant
        vars(self.optimizer)["grad_scale"] = divisor if in_kernel else None
        if not in_kernel:
            torch._foreach_mul_(grads, 1 / divisor)


class TorchCast(CastRunner):
    def __init__(self, workload: CastWorkload) -> None:
        self.source = to_tensor(cast_source(workload))
        self.out = empty_tensor((workload.elements,), workload.target).zero_()

    def run(self) -> None:
        self.out.copy_(self.source)

    def output(self) -> Array:
        return to_array(self.out)


def load(threads: int) -> Contender:
    torch.set_num_threads(threads)
    version = f"{torch.__version__} ({torch.backends.cpu.get_cpu_capability()})"
    return Contender("peer", version, TorchStep, TorchCast, runs=lambda _: True)
