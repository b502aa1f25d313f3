"""Builds fusestep, runs all that needs a GPU, and writes build/gpu/report.md. Other options go to bench/gpu.

The cheapest and most telling stages come first, and a failed one does not stop the rest. On a machine with no
GPU, this downloads the wheels that a GPU machine without a network will need.
"""

import argparse
import glob
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import gpu_environment as environment
from gpu_environment import PYTHON, ROOT

REPORT = ROOT / "build/gpu/report.md"
PYTEST = [
    PYTHON,
    "-m",
    "pytest",
    "-q",
    "--tb=short",
    "-p",
    "no:cacheprovider",
    "--continue-on-collection-errors",
]
WORKERS = ["--numprocesses", str(min(8, len(os.sched_getaffinity(0))))]
LINES_OF_A_FAILURE, LINES_OF_A_SUCCESS = 200, 60


class Outcome(NamedTuple):
    passed: bool
    output: str


def run(*command, seconds=600, **variables):
    """A command that hangs or is missing is a failure like any other."""
    limited = ["timeout", "--verbose", "--kill-after=10", str(seconds), *command]
    done = subprocess.run(
        limited,
        cwd=ROOT,
        env=environment.variables() | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    return Outcome(done.returncode == 0, done.stdout)


def machine(_):
    yield run("nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv")
    yield run("nvcc", "--version")


def packages(_):
    environment.create()
    installed = run(*environment.install_command())
    cure = "\nIf this machine has no network, run `make gpu` on one that has, and copy wheelhouse/gpu here.\n"
    yield Outcome(installed.passed, "" if installed.passed else installed.output + cure)


def build(_):
    """Compiles for this machine's GPUs alone, which is several times quicker."""
    capabilities = run("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").output
    codes = ",".join(
        sorted({f"sm_{major}{minor}" for major, minor in re.findall(r"(\d+)\.(\d)", capabilities)})
    )
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--force-reinstall", "--quiet"]
    settings = [
        "-Cbuild-dir=build/gpu/meson",
        "-Csetup-args=-Dcuda=enabled",
        f"-Csetup-args=-Dgpu_architectures={codes}",
    ]
    yield run(PYTHON, "-m", "pip", "install", *options, *settings, ".")
    probe = (
        "import fusestep, sys; sys.exit(None if (cuda := fusestep.info()['cuda']) == 'available' else cuda)"
    )
    yield run(PYTHON, "-c", probe)


def first(_):
    """Whether the kernels give the CPU's bits at all."""
    yield run(*PYTEST, "tests/cuda/test_cuda_arrays.py", "-k", "gpu-torch and bits", seconds=120)


def tests(_):
    """Every test with a GPU among its parameters, which those of the CPU's back ends gain here."""
    folders = [f"tests/{name}" for name in ("cuda", "backends", "optimizer", "inputs", "checkpoints")]
    yield run(*PYTEST, *WORKERS, *folders, "-k", "gpu-")


def sanitizer(_):
    """Watches our kernels alone, and no API calls: the frameworks make some that fail on purpose."""
    options = ["--error-exitcode", "1", "--kernel-name", "kns=fs_work", "--report-api-errors", "no"]
    files = [f"tests/cuda/test_cuda_{name}.py" for name in ("arrays", "torch", "layouts", "formats")]

    def under(tool):
        command = ["compute-sanitizer", "--tool", tool, *options, *PYTEST, *files, "-k", "gpu- and bits"]
        # Without its pool PyTorch gives every tensor bounds of its own, but waits and cannot capture.
        return run(*command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")

    with ThreadPoolExecutor() as pool:
        yield from pool.map(under, ("memcheck", "racecheck", "synccheck"))


def bench(options):
    yield run(PYTHON, "-m", "bench.gpu", "--out", REPORT.parent, *options, seconds=1200)


SET_UP = {stage.__name__: stage for stage in (machine, packages, build)}
CHECKS = {stage.__name__: stage for stage in (first, tests, sanitizer, bench)}


class Report:
    """Rewritten after each stage, so that a run that is cut short leaves what it had found."""

    def __init__(self):
        self.failed, self._rows, self._sections = [], [], []

    def add(self, name, outcomes, seconds):
        passed = all(outcome.passed for outcome in outcomes)
        self.failed += [name] * (not passed)
        self._rows.append(f"| {name} | {'passed' if passed else 'FAILED'} | {seconds:.0f} |")
        lines = []
        for outcome in outcomes:
            lines += outcome.output.splitlines()[
                -(LINES_OF_A_SUCCESS if outcome.passed else LINES_OF_A_FAILURE) :
            ]
        # Indented, so that no output can be taken for Markdown.
        self._sections.append(f"## {name}\n\n" + "".join(f"    {line}\n" for line in lines))
        table = "\n".join(["| Stage | Result | Seconds |", "|---|---|---|", *self._rows])
        REPORT.write_text("\n".join(["# fusestep on a GPU\n", f"{table}\n", *self._sections]))
        print(self._rows[-1], flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=CHECKS, default=list(CHECKS), help="after the build")
    parser.add_argument(
        "--python", default=platform.python_version(), help="the GPU machine's, for the wheels"
    )
    parser.add_argument(
        "--machine", default=platform.machine(), help="the GPU machine's `uname -m`, for the wheels"
    )
    args, options = parser.parse_known_args()
    if not glob.glob("/dev/nvidia[0-9]*") and not shutil.which("nvidia-smi"):
        environment.download_wheels(args.python, args.machine)
        return (
            "There is no NVIDIA GPU here, so nothing was tested. wheelhouse/gpu now has the wheels for "
            f"Python {args.python}: copy the project with it to a GPU machine, and run `make gpu` there."
        )
    REPORT.parent.mkdir(parents=True, exist_ok=True)
    report = Report()
    for name, stage in (SET_UP | {name: CHECKS[name] for name in args.only}).items():
        start = time.monotonic()
        report.add(name, list(stage(options)), time.monotonic() - start)
        if "build" in report.failed:  # every later stage needs the library
            break
    print(f"The report is {REPORT}")
    return f"Failed: {', '.join(report.failed)}" if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
