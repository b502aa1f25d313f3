"""Describes the machine and lays out results as tables that read well raw and as Markdown."""

import datetime
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import fusestep as fs
from fusestep._bench.race import Row
from fusestep._bench.runner import Contender

_UNSTEADY_SPREAD = 1.5


@dataclass(frozen=True)
class Setup:
    """What a reader needs to judge the figures; nothing that identifies the host."""

    date: str
    cpu: str
    isa: str
    threads: int
    huge_pages: str
    rounds: int
    versions: dict[str, str]


def _find_in_file(path: str, pattern: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None


def describe_setup(contenders: Mapping[str, Contender], threads: int, rounds: int) -> Setup:
    cpu = _find_in_file("/proc/cpuinfo", r"^model name\s*: (.+)") or platform.machine()
    # A virtual machine may give only the brand, so add the family, which tells the generation.
    if family := _find_in_file("/proc/cpuinfo", r"^cpu family\s*: (\d+)"):
        cpu += f" (family {family})"
    versions = {name: contender.version for name, contender in contenders.items()}
    return Setup(
        date=datetime.date.today().isoformat(),
        cpu=cpu,
        isa=str(fs.info()["isa"]),
        threads=threads,
        huge_pages=_find_in_file("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]") or "unknown",
        rounds=rounds,
        versions={**versions, "numpy": np.__version__, "python": platform.python_version()},
    )


def format_setup(setup: Setup) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in setup.versions.items())
    return (
        f"- Machine: {setup.cpu}, {setup.isa}, {setup.threads} threads, huge pages: {setup.huge_pages}\n"
        f"- Versions: {versions}\n"
        f"- Method: median of {setup.rounds} interleaved rounds, on {setup.date}"
    )


def format_table(header: Sequence[str], body: Sequence[Sequence[str]], align: str) -> str:
    """Return a padded Markdown table; `align` has "<" or ">" for each column."""
    widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
    columns = list(zip(align, widths, strict=True))
    rule = ["-" * (width - 1) + (":" if side == ">" else "-") for side, width in columns]

    def line(cells: Sequence[str]) -> str:
        padded = (f"{cell:{side}{width}}" for cell, (side, width) in zip(cells, columns, strict=True))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *body]))


def format_rows(rows: Sequence[Row]) -> str:
    header = ["Workload", "Runner", "Median, ms", "20th to 80th", "GB/s", "Speed vs fastest peer"]
    header += ["State, bytes", "Variant"]
    body = [
        [
            "" if index and rows[index - 1].workload == row.workload else row.workload,
            row.runner,
            f"{row.median_ms:.2f}",
            f"{row.p20_ms:.2f} to {row.p80_ms:.2f}",
            f"{row.gb_per_s:.1f}",
            "no peer" if row.speedup is None else f"{row.speedup:.2f}x",
            "" if row.state_bytes is None else f"{row.state_bytes:.3g}",
            row.variant,
        ]
        for index, row in enumerate(rows)
    ]
    table = format_table(header, body, "<<>>>>><")
    # OpenMP's barriers suffer far more than fusestep from a busy core, which would flatter us.
    unsteady = dict.fromkeys(row.workload for row in rows if row.p80_ms > _UNSTEADY_SPREAD * row.p20_ms)
    warning = f"\n\nTimes varied widely in {', '.join(unsteady)}: repeat on an idle machine."
    return table + (warning if unsteady else "")


def format_missing(missing: Mapping[str, str]) -> str:
    return "\n".join(f"- Left out {name}: {reason}" for name, reason in missing.items())
