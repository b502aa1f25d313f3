"""Times the TensorFlow-style front end against the plain one, and its gather against PyTorch's."""

from collections.abc import Callable

import numpy as np
import torch

import fusestep as fs
from bench.targets import Target
from fusestep._bench.agreement import DisagreementError, check_agreement
from fusestep._bench.inputs import Array, StepInputs, cast_source
from fusestep._bench.runner import Contender, Runner, State, StepRunner
from fusestep._bench.runners.fusestep_numpy import FusestepStep
from fusestep._bench.runners.torch_arrays import to_array, to_tensor
from fusestep._bench.timing import time_interleaved
from fusestep._bench.workloads import (
    BETAS,
    EPS,
    LR,
    MAX_NORM,
    WEIGHT_DECAY,
    CastWorkload,
    gpt2_shapes,
    small_shapes,
    step_workloads,
)

_TABLE_SHAPE = gpt2_shapes()[0]
_GATHERED_ROWS = 8192
_READS_PER_ROUND = 5  # a read is short, so it takes more of them to get a steady median

TARGETS = {
    "apply_plain": Target("apply_gradients, plain, time vs fs.AdamW", "x", at_most=1.05),
    "apply_clipped": Target("apply_gradients, clipped, time vs fs.AdamW", "x", at_most=1.05),
    "apply_small": Target("apply_gradients, small, time vs fs.AdamW", "x"),
    # Both run the same kernel, so the allowance is the noise between two timings of one thing.
    "autocast_read": Target("autocast read, time vs fs.cast", "x", at_most=1.05),
    "autocast_gather": Target("gather into bfloat16, speed vs PyTorch", "x", at_least=1.5),
}


class _ApplyGradients(StepRunner[Array]):
    def __init__(self, inputs: StepInputs) -> None:
        super().__init__(inputs)
        self._variables = [fs.Variable(weight) for weight in inputs.weights()]
        self._optimizer = fs.AdamWeightDecay(
            LR,
            *BETAS,
            epsilon=EPS,
            weight_decay_rate=WEIGHT_DECAY,
            global_clipnorm=MAX_NORM if self.workload.clipped else None,
        )

    def copy_in(self, array: Array) -> Array:
        return array.copy()

    def run(self) -> None:
        self._optimizer.apply_gradients(zip(self.micro_batches[0], self._variables, strict=True))

    def state(self) -> State:
        weights = [variable.numpy() for variable in self._variables]
        m, v = ([self._optimizer.get_slot(x, slot).numpy() for x in self._variables] for slot in "mv")
        return State(weights, weights, m, v)


class _Read(Runner):
    """Reads into new memory, with other rows each time, so that none is in the cache."""

    def __init__(self, read: Callable[[Array], Array | torch.Tensor]) -> None:
        self._read = read
        self._rng = np.random.default_rng(0)

    def prepare(self) -> None:
        self._indices = self._rng.integers(0, _TABLE_SHAPE[0], _GATHERED_ROWS)

    def run(self) -> None:
        self._output = self._read(self._indices)

    def release(self) -> None:
        del self._output

    def first_output(self) -> Array:
        self.prepare()
        return to_array(self._read(self._indices))


def _time_ratio(ours: Runner, peer: Runner, rounds: int) -> float:
    timings = time_interleaved({"ours": ours, "peer": peer}, rounds)
    return timings["ours"].median / timings["peer"].median


def _read_ratio(ours: _Read, peer: _Read, rounds: int) -> float:
    if ours.first_output().tobytes() != peer.first_output().tobytes():
        raise DisagreementError("an autocast read differs from its peer's")
    return _time_ratio(ours, peer, rounds * _READS_PER_ROUND)


def _reads(rounds: int) -> dict[str, float]:
    elements = _TABLE_SHAPE[0] * _TABLE_SHAPE[1]
    table = cast_source(CastWorkload("float32", "bfloat16", elements)).reshape(_TABLE_SHAPE).copy()
    variable, tensor = fs.create_autocast_variable(fs.Variable(table)), to_tensor(table)
    torch.set_num_threads(fs.get_num_threads())
    cast = _Read(lambda _: fs.cast(table, "bfloat16"))
    select = _Read(lambda rows: tensor.index_select(0, torch.from_numpy(rows)).to(torch.bfloat16))
    with fs.enable_auto_cast_variables("bfloat16"):
        return {
            "autocast_read": _read_ratio(_Read(lambda _: variable.read_value()), cast, rounds),
            "autocast_gather": 1 / _read_ratio(_Read(variable.sparse_read), select, rounds),
        }


def _steps(rounds: int) -> dict[str, float]:
    ratios = {}
    for workload in step_workloads(gpt2_shapes(), small_shapes()):
        if (key := f"apply_{workload.name}") in TARGETS:
            check_agreement("apply_gradients", Contender("ours", "", _ApplyGradients), workload)
            inputs = StepInputs(workload)
            ratios[key] = _time_ratio(_ApplyGradients(inputs), FusestepStep(inputs), rounds)
    return ratios


def measure(rounds: int) -> dict[str, float]:
    return _steps(rounds) | _reads(rounds)
