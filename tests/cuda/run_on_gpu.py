"""Builds fusestep for this Python, and runs all that needs a GPU. Other options go to bench/gpu.py.

It downloads nothing, and starts by naming whatever is missing of PROGRAMS and MODULES.
"""

import argparse
import glob
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SITE = ROOT / "build/gpu/site"
PROGRAMS = ("nvcc", "compute-sanitizer", "meson", "ninja")
# fusestep's own requirements, those of its build and its tests, and the frameworks.
MODULES = ("numpy", "ml_dtypes", "cffi", "numba", "safetensors", "pip", "mesonpy", "pytest", "hypothesis")
MODULES += ("torch", "cupy", "jax", "optax")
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
        for folder in ("backends", "checkpoints", "inputs", "kit", "optimizer")
        for path in sorted(glob.glob(f"tests/{folder}/test_*.py", root_dir=ROOT))
        if "backend" in (ROOT / path).read_text()
    ]
    yield [*PYTEST, "-k", "gpu-", "tests/cuda", *shared], {}


def sanitizer(_):
    """Our kernels alone. Our calls of the runtime are all checked, and the frameworks' fail on purpose."""
    options = ["--error-exitcode", "1", "--kernel-name", "kns=fs_work", "--report-api-errors", "no"]
    files = [f"tests/cuda/test_cuda_{name}.py" for name in ("arrays", "torch", "layouts")]
    for tool in ("memcheck", "racecheck", "synccheck"):
        command = ["compute-sanitizer", "--tool", tool, *options, *PYTEST, *files, "-k", "gpu- and bits"]
        # Without its pool PyTorch gives every tensor bounds of its own, but waits and cannot capture.
        yield command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}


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
    # Where the build looks for nvcc, and where pip puts programs.
    os.environ["PATH"] += f"{os.pathsep}/usr/local/cuda/bin{os.pathsep}{Path(sys.executable).parent}"
    missing = [name for name in PROGRAMS if not shutil.which(name)]
    missing += [f"the module {name}" for name in MODULES if not importlib.util.find_spec(name)]
    if missing:
        return f"Missing: {', '.join(missing)}"
    if not passes(build, options):
        return "The build failed, or found no GPU"
    failed = [name for name in args.only if not passes(STAGES[name], options)]
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
