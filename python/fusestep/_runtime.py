"""Private module: threads, paths and diagnostics."""

import os
from typing import Any

from . import _options
from ._arrays import batch
from ._errors import explain_setting
from .kernels import BACKENDS, UNAVAILABLE
from .kernels.library import ffi, load, package_path
from .kernels.native import new_struct, refusal

_VARIABLES = (
    "FUSESTEP_ISA",
    "FUSESTEP_NUM_THREADS",
    "LOCAL_WORLD_SIZE",
    "OMP_NUM_THREADS",
    "OMP_PROC_BIND",
    "GOMP_CPU_AFFINITY",
)


def _native_info() -> tuple[Any, Exception | None]:
    facts, fault = new_struct("fusestep_info"), new_struct("fusestep_fault")
    status = load().fusestep_get_info(facts, fault)
    return facts, explain_setting(refusal(status, fault)) if status else None


def set_num_threads(n: int | None) -> None:
    """Sets how many threads each call may use. None goes back to the default. Results never depend on it."""
    load().fusestep_set_num_threads(
        0 if n is None else _options.integer("n", n, 1, _native_info()[0].max_threads)
    )


def get_num_threads() -> int:
    """How many threads each call may use."""
    facts, problem = _native_info()
    if problem and not facts.num_threads:
        raise problem
    return int(facts.num_threads)


def get_include() -> str:
    """The directory that holds fusestep.h."""
    return package_path("include")


def get_library_dir() -> str:
    """The directory that holds the C library."""
    return package_path("lib")


def info() -> dict[str, Any]:
    """The instruction set, threads and back ends in use, and why any is missing. It never raises."""
    from importlib import metadata  # slow to import

    report: dict[str, Any] = dict.fromkeys(("version", "isa", "supported_isas", "threads", "thread_limits"))
    report["version"] = metadata.version("fusestep")
    try:
        facts, problem = _native_info()
    except RuntimeError as error:
        problem = error
    else:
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
    reasons = {**dict.fromkeys(BACKENDS, problem), **UNAVAILABLE}
    report["backends"] = {name: _availability(reason) for name, reason in reasons.items()}
    report["batch_reader"] = _availability(batch.why_unavailable())
    report["environment"] = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    return report


def _availability(reason: object) -> str:
    return "available" if reason is None else f"unavailable: {reason}"
