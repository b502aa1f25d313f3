"""Measures the time and the peak memory of whole training steps, and lays them out."""

import multiprocessing
import statistics
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from bench.memory import peak_resident_bytes, reset_peak
from bench.trainers import TOKENS, TRAINERS, load_model
from bench.widening import needs_widening
from fusestep._bench.report import format_table
from fusestep._bench.runners.torch_optimizer import state_bytes_per_parameter
from fusestep._bench.timing import time_interleaved

NAME = "training"
MODEL = "distilbert/distilgpt2"
_DTYPES = ("float32", "bfloat16")
_MEMORY_STEPS = 2  # the second is the first whose backward pass has the state beside it


@dataclass(frozen=True)
class TrainingRow:
    dtype: str
    runner: str
    rounds: int
    median_ms: float
    p20_ms: float
    p80_ms: float
    optimizer_ms: float  # the median of the clip, the step and any copies to and from a master
    state_bytes: float  # a parameter
    peak_mib: float  # resident, of the whole process


def _train_for_peak(model: str, dtype: str, runner: str) -> int:
    trainer = TRAINERS[runner](load_model(model, dtype))
    reset_peak()  # loading is no part of training
    for _ in range(_MEMORY_STEPS):
        trainer.prepare()
        trainer.run()
    return peak_resident_bytes()


def peak_mebibytes(model: str, dtype: str, runner: str) -> float:
    """Return the peak of a new process that does nothing but this training."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_train_for_peak, model, dtype, runner).result() / 2**20


def _measure_dtype(model: str, dtype: str, runners: Sequence[str], rounds: int) -> list[TrainingRow]:
    print(f"Training {model} in {dtype}", file=sys.stderr)
    peaks = {name: peak_mebibytes(model, dtype, name) for name in runners}
    trainers = {name: TRAINERS[name](load_model(model, dtype)) for name in runners}
    timings = time_interleaved(trainers, rounds)
    return [
        TrainingRow(
            dtype=dtype,
            runner=name,
            rounds=rounds,
            median_ms=timings[name].median * 1e3,
            p20_ms=timings[name].p20 * 1e3,
            p80_ms=timings[name].p80 * 1e3,
            optimizer_ms=statistics.median(trainer.optimizer_seconds[-rounds:]) * 1e3,
            state_bytes=state_bytes_per_parameter(trainer.optimizer, trainer.params),
            peak_mib=peaks[name],
        )
        for name, trainer in trainers.items()
    ]


def measure_training(runners: Collection[str], rounds: int, model: str = MODEL) -> list[TrainingRow]:
    """Return a row for each dtype, and each of these runners that has a trainer."""
    able = [name for name in TRAINERS if name in runners]
    return [row for dtype in _DTYPES for row in _measure_dtype(model, dtype, able, rounds)]


def format_training(rows: Sequence[TrainingRow]) -> str:
    note = (
        f"Forward, backward, clip and step of {MODEL}, on one sequence of {TOKENS} tokens: the median"
        f" of {rows[0].rounds} rounds. In bfloat16, PyTorch steps a float32 master and keeps float32 gradient"
        " buffers. The peak is that of a whole process, libraries included."
    )
    if needs_widening():
        note += " This processor has no bfloat16 matrix products, so both runners compute them in float32."
    header = ["Model in", "Runner", "Step, ms", "20th to 80th", "Optimizer, ms", "Its share"]
    header += ["State, bytes a parameter", "Peak, MiB"]
    body = [
        [
            row.dtype,
            row.runner,
            f"{row.median_ms:.0f}",
            f"{row.p20_ms:.0f} to {row.p80_ms:.0f}",
            f"{row.optimizer_ms:.1f}",
            f"{row.optimizer_ms / row.median_ms:.0%}",
            f"{row.state_bytes:g}",
            f"{row.peak_mib:.0f}",
        ]
        for row in rows
    ]
    return f"{note}\n\n{format_table(header, body, '<<>>>>>>')}"
