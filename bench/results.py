"""Writes a run as Markdown, JSON and a chart."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from bench.chart import draw_chart
from bench.targets import Verdict, format_verdicts
from fusestep._bench.race import Row
from fusestep._bench.report import Setup, format_rows, format_setup


def format_markdown(setup: Setup, rows: Sequence[Row], verdicts: Sequence[Verdict]) -> str:
    sections = ["# CPU benchmark", format_setup(setup)]
    if rows:
        note = "GB/s counts the bytes that a workload needs, whatever the runner moves."
        sections += ["## Times", note, format_rows(rows)]
    if verdicts:
        tally = f"{sum(verdict.met for verdict in verdicts)} of {len(verdicts)} met."
        sections += ["## Targets", format_verdicts(verdicts), tally]
    return "\n\n".join(sections) + "\n"


def write_results(folder: Path, setup: Setup, rows: Sequence[Row], verdicts: Sequence[Verdict]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cpu.md").write_text(format_markdown(setup, rows, verdicts))
    record = {**asdict(setup), "rows": list(map(asdict, rows)), "targets": list(map(asdict, verdicts))}
    (folder / "cpu.json").write_text(json.dumps(record, indent=1) + "\n")
    if rows:
        draw_chart(rows, setup, folder / "cpu.png")
