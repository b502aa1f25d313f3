"""Starts the benchmark in a process whose environment gives every library the same footing."""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable

Main = Callable[[argparse.Namespace], int]


def _fair_environment(threads: int) -> dict[str, str]:
    """Return settings that are read once, when a process or a library starts."""
    tunables = filter(None, [os.environ.get("GLIBC_TUNABLES"), "glibc.malloc.hugetlb=1"])
    return {
        # NumPy asks for huge pages by itself. The peers get them only on request, and gain much.
        "GLIBC_TUNABLES": ":".join(tunables),
        "THP_MEM_ALLOC_ENABLE": "1",
        "FUSESTEP_NUM_THREADS": str(threads),
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "PJRT_NPROC": str(threads),  # XLA's pool
        # Neither framework may go looking for an accelerator.
        "JAX_PLATFORMS": "cpu",
        "DS_ACCELERATOR": "cpu",
        # DeepSpeed builds with the ninja beside this interpreter, even if no environment is active.
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]),
    }


def _exit_with(main: Main, args: argparse.Namespace) -> None:
    try:
        sys.exit(main(args))
    except KeyboardInterrupt:
        sys.exit(130)


def run_in_fair_process(main: Main, args: argparse.Namespace) -> int:
    """Call `main(args)` in a new interpreter, and return its exit status."""
    child = multiprocessing.get_context("spawn").Process(target=_exit_with, args=(main, args))
    own_environment = os.environ.copy()
    os.environ.update(_fair_environment(args.threads))
    try:
        child.start()
    finally:
        os.environ.clear()
        os.environ.update(own_environment)
    try:
        child.join()
    except KeyboardInterrupt:
        child.terminate()
        child.join()
        return 130
    status = child.exitcode or 0
    if status < 0:
        print(f"The benchmark was ended by signal {-status} (9 often means out of memory).", file=sys.stderr)
        return 128 - status
    return status
