"""Runs fusestep's AVX2 kernels too where the processor has AVX-512, as `FUSESTEP_ISA=avx2` would.

That variable is read once, but the two sets of kernels must take turns in one process to be compared.
"""

from collections.abc import Mapping

import fusestep as fs
from fusestep._bench.inputs import StepInputs
from fusestep._bench.runner import Contender, Runner, is_large_without_autograd
from fusestep._bench.runners import fusestep_numpy
from fusestep.kernels import NATIVE, library

NAME = "fusestep-avx2"
# What follows a runner's name or a target's description, for the default kernels and for AVX2's.
ISAS = ("", ", AVX2")
_AVX2 = library.load().FUSESTEP_ISA_AVX2


class OnAvx2(Runner):
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def prepare(self) -> None:
        self._runner.prepare()

    def run(self) -> None:
        default, NATIVE.isa = NATIVE.isa, _AVX2
        try:
            self._runner.run()
        finally:
            NATIVE.isa = default

    def release(self) -> None:
        self._runner.release()


def is_wanted() -> bool:
    return bool(fs.info()["isa"] == "avx512")


def available_isas() -> tuple[str, ...]:
    return ISAS if is_wanted() else ISAS[:1]


def on_each_isa(runners: Mapping[str, Runner]) -> dict[str, Runner]:
    """Return each runner under its name with each available ending. The entries share their memory."""
    return {
        f"{name}{isa}": OnAvx2(runner) if isa else runner
        for name, runner in runners.items()
        for isa in available_isas()
    }


def load(threads: int) -> Contender:
    """Every instruction set gives the same bits, so the check of `fusestep-numpy` covers this runner."""

    def runner(inputs: StepInputs) -> Runner:
        return OnAvx2(fusestep_numpy.FusestepStep(inputs))

    version = fusestep_numpy.load(threads).version
    return Contender(
        "ours", version, runner, runs=lambda step: is_wanted() and is_large_without_autograd(step)
    )
