"""Private: the process's thread count for the Numba back end, by the rules of csrc/runtime/thread_count.c."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from .protocol import Refusal, Status

MAX_THREADS = 1024

_chosen = 0


def _numbers_in(file: Path) -> list[int]:
    """Empty for a missing file, or one that says "max"."""
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):
        return []


def _cpu_groups(membership: Path, mount: Path) -> Iterator[Path]:
    """The process's groups and those above. In a container only the top may exist."""
    try:
        lines = membership.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    # Each line is id:controllers:path. Version 2 lists no controllers.
    for _, controllers, path in (line.split(":", 2) for line in lines if line.count(":") >= 2):
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for hierarchy in (controllers, "cpu") if controllers else ("",):
            yield from (mount / hierarchy / level for level in (group, *group.parents))


def cgroup_quota(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> int:
    """The tightest limit in CPUs, rounded up, or 0 for none."""
    limits = (
        _numbers_in(group / "cpu.max")
        or _numbers_in(group / "cpu.cfs_quota_us") + _numbers_in(group / "cpu.cfs_period_us")
        for group in _cpu_groups(membership, mount)
    )
    return min(
        (-(-limit[0] // limit[1]) for limit in limits if len(limit) == 2 and min(limit) > 0), default=0
    )


def affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _count_in(variable: str) -> int:
    """0 if it is unset or empty."""
    text = os.environ.get(variable)
    if text and not (re.fullmatch(r"\s*\+?[0-9]+", text) and 1 <= int(text) <= MAX_THREADS):
        raise Refusal(Status.BAD_ENVIRONMENT, variable, -1, "", -1, 0)
    return int(text or 0)


def local_ranks() -> int:
    return _count_in("LOCAL_WORLD_SIZE") or 1


@functools.cache
def _default() -> int:
    if count := _count_in("FUSESTEP_NUM_THREADS"):
        return count
    share = min(affinity(), cgroup_quota() or affinity()) // local_ranks()
    return min(max(share, 1), MAX_THREADS)


# A child often narrows its affinity or learns its rank before it does any work.
os.register_at_fork(after_in_child=_default.cache_clear)


def choose(count: int) -> None:
    """0 works out the default again."""
    global _chosen
    _chosen = count
    _default.cache_clear()


def current() -> int:
    return _chosen or _default()
