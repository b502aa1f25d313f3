"""Times the compact formats against `mixed`, ours and the peers', and measures their memory."""

import gc
import math
import os
import tempfile
import tracemalloc
from collections.abc import Callable
from dataclasses import replace

import numpy as np

import fusestep as fs
from bench.memory import peak_resident_bytes, reset_peak
from bench.targets import Target
from fusestep._bench.agreement import DisagreementError, check_agreement
from fusestep._bench.contenders import load_contenders
from fusestep._bench.inputs import StepInputs
from fusestep._bench.runner import Runner
from fusestep._bench.runners.fusestep_numpy import FusestepStep
from fusestep._bench.timing import time_interleaved
from fusestep._bench.workloads import LR, StepWorkload, gpt2_shapes, small_shapes, step_workloads

_FORMATS = {"24/8": (24, 8), "24/16": (24, 16), "32/16": (32, 16)}
_PEERS = ("torch", "deepspeed")
_BYTES = " bytes"

TARGETS = {
    "24/8 vs ours": Target("24-bit master, 8-bit moments, speed vs our mixed", "x", at_least=1.0),
    "24/8 vs peer": Target("24-bit master, 8-bit moments, speed vs fastest peer's mixed", "x", at_least=2.5),
    "24/16 vs ours": Target("24-bit master, 16-bit moments, speed vs our mixed", "x", at_least=1.0),
    "24/16 vs peer": Target(
        "24-bit master, 16-bit moments, speed vs fastest peer's mixed", "x", at_least=2.7
    ),
    "32/16 vs ours": Target("whole master, 16-bit moments, speed vs our mixed", "x"),
    "32/16 vs peer": Target("whole master, 16-bit moments, speed vs fastest peer's mixed", "x"),
    "state": Target("24/8, state a parameter", _BYTES, at_most=3.2),
    # A float32 copy of any one part of the state would be 4 bytes a parameter.
    "save": Target("24/8, further resident peak while saving, a parameter", _BYTES, at_most=3.2),
    # Loading builds the new state beside the old, so that a bad file changes nothing.
    "load": Target(
        "24/8, peak allocated while loading, beyond the new state, a parameter", _BYTES, at_most=3.2
    ),
    "convert": Target("24/8, the same from a full-precision checkpoint", _BYTES, at_most=3.2),
}


def _runner(inputs: StepInputs, name: str) -> FusestepStep:
    master_bits, moment_bits = _FORMATS[name]
    return FusestepStep(inputs, master_bits=master_bits, moment_bits=moment_bits)


def _check_first_step(name: str, workload: StepWorkload) -> None:
    """From zero moments, a step differs from `mixed`, which is checked in turn, by one rounding of each."""
    inputs = StepInputs(replace(workload, shapes=small_shapes(3)))
    states = []
    for runner in (_runner(inputs, name), FusestepStep(inputs)):
        runner.prepare()
        runner.run()
        states.append([np.concatenate(arrays) for arrays in runner.state()[1:]])
    master_bits, moment_bits = _FORMATS[name]
    moment_spacing = 2.0**-3 if moment_bits == 8 else 2.0**-7
    for ours, exact, spacing in zip(
        *states, (2.0 ** (9 - master_bits), moment_spacing, moment_spacing), strict=True
    ):
        if not np.all(np.abs(ours - exact) <= spacing * np.abs(exact)):
            raise DisagreementError(f"the format {name} is more than one rounding from full precision")


def _speeds(workload: StepWorkload, rounds: int) -> dict[str, float]:
    contenders, missing = load_contenders(["fusestep-numpy", *_PEERS], fs.get_num_threads())
    if missing:
        raise RuntimeError(f"every peer must race: {missing}")
    for name, contender in contenders.items():
        check_agreement(name, contender, workload)
    for name in _FORMATS:
        _check_first_step(name, workload)
    inputs = StepInputs(workload)
    runners: dict[str, Runner] = {name: _runner(inputs, name) for name in _FORMATS}
    ratios: dict[str, float] = {}
    # One rival at a time, to spare memory. The lowest ratio is the fastest peer's.
    for rival, contender in contenders.items():
        timings = time_interleaved({**runners, rival: contender.step_runner(inputs)}, rounds)
        gc.collect()  # some runners hold cycles
        for name in _FORMATS:
            key = f"{name} vs {'peer' if rival in _PEERS else 'ours'}"
            ratios[key] = min(ratios.get(key, math.inf), timings[rival].median / timings[name].median)
    return ratios


def _allocated_peak(work: Callable[[], None]) -> int:
    """Not the resident peak, which would count the pages of the mapped file."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _memory(workload: StepWorkload) -> dict[str, float]:
    inputs = StepInputs(workload)
    params = [weight.copy() for weight in inputs.weights()]
    compact = fs.AdamW(params, LR, master_bits=24, moment_bits=8)
    compact.step(inputs.micro_batches(0)[0])
    sizes = {"state": compact.state_nbytes}
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "state.safetensors")
        reset_peak()
        before = peak_resident_bytes()
        compact.save(path)
        sizes["save"] = peak_resident_bytes() - before
        sizes["load"] = _allocated_peak(lambda: compact.load(path)) - sizes["state"]
        fs.AdamW(params).save(path)
        sizes["convert"] = _allocated_peak(lambda: compact.load(path)) - sizes["state"]
    return {name: size / workload.elements for name, size in sizes.items()}


def measure(rounds: int) -> dict[str, float]:
    (mixed,) = (workload for workload in step_workloads(gpt2_shapes(), ()) if workload.name == "mixed")
    return _speeds(mixed, rounds) | _memory(mixed)
