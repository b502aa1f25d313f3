"""Builds fusestep for this Python, and runs all that needs a GPU. Other options go to bench/gpu.py.

It downloads nothing. It needs nvcc and compute-sanitizer on the PATH, and these packages: fusestep's own
requirements, meson-python, ninja, pytest, hypothesis, torch, cupy, jax and optax.
"""

import argparse
import glob
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SITE = ROOT / "build/gpu/site"
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]


def build(_):
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--upgrade", "--quiet", "--target", SITE]
    settings = ["-Cbuild-dir=build/gpu/meson", "-Csetup-args=-Dcuda=enabled"]
    yield [sys.executable, "-m", "pip", "install", *options, *settings, "."], {}
    probe = (
        "import fusestep, sys; sys.exit(None if (cuda := fusestep.info()['cuda']) == 'available' else cuda)"
    )
    yield [sys.executable, "-c", probe], {}


def tests(_):
    """Those with a GPU among their parameters. The other folders test front ends that need no CUDA."""
    shared = [
        path
        for path in sorted(glob.glob("tests/test_*.py", root_dir=ROOT))
        if "backend" in (ROOT / path).read_text()
    ]
    yield [*PYTEST, "-k", "gpu-", "tests/cuda", *shared], {}


def sanitizer(_):
    # Without PyTorch's pool every tensor has bounds of its own, but allocating waits and cannot be captured.
    chosen = ["tests/cuda/test_cuda_arrays.py", "tests/cuda/test_cuda_torch.py", "-k", "gpu-torch and bits"]
    for tool in ("memcheck", "racecheck", "synccheck"):
        command = [
            "compute-sanitizer",
            "--tool",
            tool,
            "--error-exitcode",
            "1",
            "--kernel-name",
            "kns=fs_work",
        ]
        yield [*command, *PYTEST, *chosen], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}


def bench(options):
    yield [sys.executable, "-m", "bench.gpu", *options], {}


STAGES = {stage.__name__: stage for stage in (tests, sanitizer, bench)}


def passes(stage, options):
    path = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    print(f"== {stage.__name__}", flush=True)
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    statuses = [subprocess.call(line, cwd=ROOT, env=environment | more) for line, more in stage(options)]
    return not any(statuses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=STAGES, default=list(STAGES), help="after the build")
    args, options = parser.parse_known_args()
    if not passes(build, options):
        return "The build failed, or found no GPU"
    failed = [name for name in args.only if not passes(STAGES[name], options)]
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
