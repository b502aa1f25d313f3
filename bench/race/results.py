"""Writes a run as Markdown, JSON and charts."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from bench.race.chart import draw_chart
from bench.race.training import TrainingRow, format_training
from bench.targets import Verdict, format_verdicts
from fusestep._bench.race import Row
from fusestep._bench.report import Setup, format_rows, format_setup
from fusestep._bench.workloads import AFTER_BACKWARD


def format_markdown(
    setup: Setup, rows: Sequence[Row], verdicts: Sequence[Verdict], training: Sequence[TrainingRow]
) -> str:
    sections = ["# CPU benchmark", format_setup(setup)]
    if rows:
        note = "GB/s counts the bytes that a workload needs, whatever the runner moves."
        sections += ["## Times", note, format_rows(rows)]
    if training:
        sections += ["## Whole training steps", format_training(training)]
    if verdicts:
        outcomes = [verdict.met for verdict in verdicts if verdict.met is not None]
        tally = f"{sum(outcomes)} of {len(outcomes)} met."
        sections += ["## Targets", format_verdicts(verdicts), tally]
    return "\n\n".join(sections) + "\n"


def write_results(
    folder: Path,
    setup: Setup,
    rows: Sequence[Row],
    verdicts: Sequence[Verdict],
    training: Sequence[TrainingRow],
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cpu.md").write_text(format_markdown(setup, rows, verdicts, training))
    record = {
        **asdict(setup),
        "rows": list(map(asdict, rows)),
        "training": list(map(asdict, training)),
        "targets": list(map(asdict, verdicts)),
    }
    (folder / "cpu.json").write_text(json.dumps(record, indent=1) + "\n")
    if charted := [row for row in rows if AFTER_BACKWARD not in row.workload]:
        draw_chart(charted, setup, folder / "cpu.png")
