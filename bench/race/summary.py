"""Sums up a folder of results in an index, a list of the missed targets and the README's chart."""

import json
from pathlib import Path
from typing import Any

from bench.areas import AREAS
from bench.race.headline import draw_headline
from bench.targets import Target, format_bounds, format_measured
from fusestep._bench.report import format_table


def _format(records: dict[str, Any], titles: dict[str, str]) -> str:
    index, missed = [], []
    for name, record in records.items():
        judged = [verdict for verdict in record["targets"] if verdict["met"] is not None]
        tally = f"{sum(verdict['met'] for verdict in judged)} of {len(judged)}"
        index.append(
            [f"[{titles[name]}]({name}.md)", tally, f"{record['cpu']}, {record['isa']}", record["date"]]
        )
        for verdict in judged:
            target = Target(**verdict["target"])
            runner = f" ({verdict['runner']})" if name == "cpu" else ""
            if not verdict["met"]:
                measured = format_measured(target, verdict["measured"])
                missed.append([name, target.description + runner, format_bounds(target), measured])
    sections = [
        "# Results",
        "`make bench` writes these files. [Performance](../../docs/performance.md) has the method.",
    ]
    sections.append(format_table(["Part", "Targets met", "Machine", "Date"], index, "<><<"))
    if missed:
        sections += [
            "## Missed targets",
            format_table(["Part", "Measure", "Target", "Measured"], missed, "<<<>"),
        ]
    return "\n\n".join(sections) + "\n"


def write_summary(folder: Path) -> str:
    titles = {"cpu": "The race"} | {name: title for name, (_, title, _) in AREAS.items()}
    records = {
        name: json.loads(path.read_text()) for name in titles if (path := folder / f"{name}.json").exists()
    }
    if "cpu" in records:
        draw_headline(records["cpu"], records.get("small-state", {}).get("values"), folder / "headline.png")
    summary = _format(records, titles)
    (folder / "README.md").write_text(summary)
    return summary
