"""Times the compact formats against our `mixed`, and measures their memory."""

import os
import tempfile
import tracemalloc
from collections.abc import Callable
from dataclasses import replace

import numpy as np

import fusestep as fs
from bench.memory import peak_resident_bytes, reset_peak
from bench.race.avx2 import ISAS, available_isas, on_each_isa
from bench.targets import Target
from fusestep._bench.agreement import DisagreementError, check_agreement
from fusestep._bench.inputs import StepInputs
from fusestep._bench.runners import fusestep_numpy
from fusestep._bench.runners.fusestep_numpy import FusestepStep
from fusestep._bench.timing import time_interleaved
from fusestep._bench.workloads import LR, StepWorkload, gpt2_shapes, small_shapes, step_workloads

_FORMATS = {"24/8": (24, 8), "24/16": (24, 16), "32/16": (32, 16)}
_BYTES = " bytes"

TARGETS = {
    **{
        f"{name}{isa}": Target(f"{words}, speed vs our mixed{isa}", "x", at_least=goal)
        for isa in ISAS
        for name, words, goal in (
            ("24/8", "24-bit master, 8-bit moments", 1.2),
            ("24/16", "24-bit master, 16-bit moments", 1.0),
            ("32/16", "whole master, 16-bit moments", None),
        )
    },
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
    check_agreement("mixed", fusestep_numpy.load(fs.get_num_threads()), workload)
    for name in _FORMATS:
        _check_first_step(name, workload)
    inputs = StepInputs(workload)
    runners = {name: _runner(inputs, name) for name in _FORMATS} | {"mixed": FusestepStep(inputs)}
    timings = time_interleaved(on_each_isa(runners), rounds)
    return {
        f"{name}{isa}": timings[f"mixed{isa}"].median / timings[f"{name}{isa}"].median
        for isa in available_isas()
        for name in _FORMATS
    }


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
