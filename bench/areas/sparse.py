"""Times steps with an embedding table's sparse gradient, against SparseAdam, FBGEMM and the dense step."""

import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

import fusestep as fs
import fusestep.torch
from bench.targets import Target
from fusestep._bench.agreement import DisagreementError
from fusestep._bench.runner import Runner
from fusestep._bench.timing import time_interleaved
from fusestep._bench.workloads import LR, MAX_NORM


class _Case(NamedTuple):
    rows: int
    width: int
    listed: int
    skew: str

    def __str__(self) -> str:
        return f"{self.rows:,} x {self.width}, {self.skew}"


_CASES = [
    _Case(*table, skew)
    for table in ((1_000_000, 64, 16_384), (200_000, 32, 1024))
    for skew in ("uniform", "Zipf")
]
_ZIPF_EXPONENT = 1.1
# A step is short, and training does not sleep between steps, so one timing is of this many in a row.
_STEPS = 8

_MEASURES = {
    "lazy": Target("lazy rows, speed vs SparseAdam", "x", at_least=5),
    "larger": Target("lazy rows, time in a table ten times larger", "x", at_most=1.5),
    "default": Target("default, speed vs the dense gradient's step", "x", at_least=1.1),
    "fbgemm": Target("backward and lazy step, speed vs FBGEMM's Adagrad", "x"),
}
TARGETS = {
    f"{key} {case}": Target(f"{case}: {target.description}", target.unit, target.at_least, target.at_most)
    for key, target in _MEASURES.items()
    for case in _CASES
} | {
    # The allowance is that of the main race: a few Python objects.
    "memory": Target("a step's traced allocations, growth in a table ten times larger", " KiB", at_most=4),
    "accumulator": Target(
        "adding 16 rows to an accumulator, time in a table 100 times larger", "x", at_most=1.5
    ),
}


def _indices(case: _Case, spread: int = 1) -> Iterator[torch.Tensor]:
    """The same stream for each runner. In a table `spread` times larger, the same rows lie further apart."""
    rng = np.random.default_rng(0)
    weights = np.arange(1, case.rows + 1) ** (-_ZIPF_EXPONENT if case.skew == "Zipf" else 0.0)
    # Frequent rows lie anywhere in the table.
    shares, places = np.cumsum(weights / weights.sum()), rng.permutation(case.rows) * spread
    while True:
        yield torch.from_numpy(
            places[np.searchsorted(shares, rng.random(case.listed)).clip(max=case.rows - 1)]
        )


def _lazy(params: list[torch.Tensor]) -> torch.optim.Optimizer:
    return fusestep.torch.AdamW(params, LR, clip_global_norm=MAX_NORM, lazy_rows=True)


def _default(params: list[torch.Tensor]) -> torch.optim.Optimizer:
    return fusestep.torch.AdamW(params, LR, clip_global_norm=MAX_NORM)


def _sparse_adam(params: list[torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SparseAdam(params, LR)


class _Steps(Runner):
    """Steps one table with new indices each time. The gradient's values are in cache, as after backward."""

    def __init__(
        self,
        case: _Case,
        make: Callable[[list[torch.Tensor]], torch.optim.Optimizer],
        spread: int = 1,
        steps: int = _STEPS,
    ) -> None:
        self.table = torch.full((case.rows * spread, case.width), 0.5)
        self._optimizer, self._indices, self._steps = make([self.table]), _indices(case, spread), steps
        self._values = torch.randn(case.listed, case.width, generator=torch.Generator().manual_seed(0))
        self.prepare()
        self.run()
        # As in a long run, every page of the state is then in memory.
        for state in self._optimizer.state[self.table].values():
            if isinstance(state, torch.Tensor):
                state.add_(0)

    def _gradient(self) -> torch.Tensor:
        indices = next(self._indices)[None]
        return torch.sparse_coo_tensor(indices, self._values, self.table.shape, check_invariants=False)

    def prepare(self) -> None:
        self._grads = [self._gradient() for _ in range(self._steps)]

    def run(self) -> None:
        for grad in self._grads:
            self.table.grad = grad
            self._optimizer.step()


class _DenseSteps(_Steps):
    def _gradient(self) -> torch.Tensor:
        return super()._gradient().to_dense()


class _Backward(Runner):
    """Times backward, and the step if there is an optimizer, after a forward with bags of one row."""

    def __init__(self, case: _Case, bags: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        self._bags, self._optimizer, self._indices = bags, optimizer, _indices(case)
        self._offsets, self._upstream = torch.arange(case.listed + 1), torch.randn(case.listed, case.width)
        # Enough steps to touch most pages of the state.
        for _ in range(4):
            self.prepare()
            self.run()

    def prepare(self) -> None:
        self._outputs = [self._bags(next(self._indices), self._offsets) for _ in range(_STEPS)]

    def run(self) -> None:
        for output in self._outputs:
            output.backward(self._upstream)
            if self._optimizer is not None:
                self._optimizer.step()
                self._optimizer.zero_grad()


def _time_ratio(first: Runner, second: Runner, rounds: int) -> float:
    timings = time_interleaved({"first": first, "second": second}, rounds)
    return timings["first"].median / timings["second"].median


def _check_agreement(case: _Case) -> None:
    """SparseAdam has no decay or clip, and puts eps elsewhere. Without those the two have one formula."""
    small = case._replace(rows=2000, listed=512)
    ours = _Steps(small, lambda p: fusestep.torch.AdamW(p, LR, eps=1e-15, weight_decay=0, lazy_rows=True))
    peer = _Steps(small, lambda p: torch.optim.SparseAdam(p, LR, eps=1e-15))
    # A step of another formula would be off by about the rate.
    if (ours.table - peer.table).abs().max() > LR / 100:
        raise DisagreementError("lazy rows differ from SparseAdam's")


def _against_fbgemm(case: _Case, rounds: int) -> float:
    """On a CPU, FBGEMM has no Adam. Its closest rule is Adagrad, with one state array where AdamW has two."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    spec = (case.rows, case.width, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
    peer = fbgemm.SplitTableBatchedEmbeddingBagsCodegen([spec], optimizer=fbgemm.OptimType.EXACT_ADAGRAD)
    ours = torch.nn.EmbeddingBag(case.rows, case.width, mode="sum", sparse=True, include_last_offset=True)
    runners = _Backward(case, peer, None), _Backward(case, ours, _lazy([ours.weight]))
    return _time_ratio(*runners, rounds)


def _traced_peak(runner: Runner) -> int:
    runner.prepare()
    tracemalloc.start()
    try:
        runner.run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class _Additions(Runner):
    def __init__(self, rows: int) -> None:
        self._accumulator, rng = fs.GradientAccumulator(), np.random.default_rng(0)
        values = np.ones((16, 64), np.float32)
        self._grads = [fs.IndexedSlices(values, rng.integers(0, rows, 16), (rows, 64)) for _ in range(_STEPS)]

    def run(self) -> None:
        for grad in self._grads:
            self._accumulator([grad])
        self._accumulator.reset()


def _races(case: _Case, rounds: int) -> Iterator[tuple[str, Any]]:
    _check_agreement(case)
    lazy = _Steps(case, _lazy)
    yield "lazy", _time_ratio(_Steps(case, _sparse_adam), lazy, rounds)
    yield "larger", _time_ratio(_Steps(case, _lazy, spread=10), lazy, rounds)
    yield (
        "default",
        _time_ratio(_DenseSteps(case, _default, steps=1), _Steps(case, _default, steps=1), rounds),
    )
    yield "fbgemm", _against_fbgemm(case, rounds)


def measure(rounds: int) -> dict[str, float]:
    torch.set_num_threads(fs.get_num_threads())
    values = {f"{key} {case}": value for case in _CASES for key, value in _races(case, rounds)}
    peaks = [
        [_traced_peak(_Steps(_CASES[2], make, spread)) for spread in (1, 10)] for make in (_lazy, _default)
    ]
    values["memory"] = max(larger - smaller for smaller, larger in peaks) / 1024
    values["accumulator"] = _time_ratio(_Additions(2_000_000), _Additions(20_000), rounds)
    return {key: values[key] for key in TARGETS}
