"""Private module: threads, paths and diagnostics."""

import contextlib
import os
from typing import Any

from .._arrays import reader
from ..kernels import why_numba_is_unavailable
from ..kernels.library import ffi, load, package_path, shared_library_path
from ..kernels.native import cuda
from ..kernels.native.abi import new_struct, refusal
from . import options as _options
from .refusals import explain_setting

_MAX_THREADS = 1024
_VARIABLES = (
    "FUSESTEP_ISA",
    "FUSESTEP_NUM_THREADS",
    "LOCAL_WORLD_SIZE",
    "OMP_NUM_THREADS",
    "OMP_PROC_BIND",
    "GOMP_CPU_AFFINITY",
    "NUMBA_CACHE_DIR",
    "NUMBA_CPU_NAME",
)


def _native_info() -> tuple[Any, Exception | None]:
    facts, fault = new_struct("fusestep_info"), new_struct("fusestep_fault")
    status = load().fusestep_get_info(facts, fault)
    return facts, explain_setting(refusal(status, fault)) if status else None


def set_num_threads(n: int | None) -> None:
    """Sets how many threads each call may use. None goes back to the default. Results never depend on it."""
    load().fusestep_set_num_threads(0 if n is None else _options.integer("n", n, 1, _MAX_THREADS))


def get_num_threads() -> int:
    """How many threads each call may use."""
    facts, problem = _native_info()
    if problem and not facts.num_threads:
        raise problem
    return int(facts.num_threads)


def get_include() -> str:
    """The directory that holds fusestep.h."""
    # The path comes from a file, since an editable install has paths for files only.
    return os.path.dirname(package_path("include", "fusestep.h"))


def get_library_dir() -> str:
    """The directory that holds the C library."""
    return os.path.dirname(shared_library_path("fusestep"))


def _describe_native(report: dict[str, Any]) -> Exception | None:
    """Adds what the C library reports, and returns what stops it from running."""
    try:
        facts, problem = _native_info()
    except RuntimeError as damaged:
        return damaged
    names = {
        isa: ffi.string(load().fusestep_isa_name(isa)).decode()
        for isa in range(32)
        if facts.supported_isas >> isa & 1
    }
    report["isa"], report["supported_isas"] = names.get(facts.isa), list(names.values())
    report["threads"] = facts.num_threads or None
    report["thread_limits"] = {
        "affinity": facts.affinity,
        "cgroup_quota": facts.quota or None,
        "local_ranks": facts.local_ranks,
    }
    return problem


def info() -> dict[str, Any]:
    """The instruction set, threads and back ends in use, and why any is missing. It never raises."""
    from importlib import metadata  # slow to import

    report: dict[str, Any] = dict.fromkeys(("version", "isa", "supported_isas", "threads"))
    # A frozen or vendored copy has no metadata.
    with contextlib.suppress(metadata.PackageNotFoundError):
        report["version"] = metadata.version("fusestep")
    report["thread_limits"] = dict.fromkeys(("affinity", "cgroup_quota", "local_ranks"))
    # Every back end runs in the C library, or has its calls checked there.
    problem = _describe_native(report)
    problems = {"c": problem, "numba": problem or why_numba_is_unavailable(), "reference": problem}
    report["backends"] = {name: _availability(problem) for name, problem in problems.items()}
    report["cuda"] = _availability(cuda.why_unavailable())
    report["batch_reader"] = _availability(reader.why_unavailable())
    report["environment"] = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    return report


def _availability(reason: object) -> str:
    return "available" if reason is None else f"unavailable: {reason}"
