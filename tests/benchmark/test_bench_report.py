"""The benchmark judges and writes down what it measured."""

import json
import socket
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from tiny_race import ENTRIES, TINY

from bench import areas, targets
from bench.race import full_run, results, summary
from fusestep._bench.options import with_threads
from fusestep._bench.race import Row, race
from fusestep._bench.report import describe_setup, format_rows, format_table


def test_an_area_is_judged_and_written_to_files_of_its_own(monkeypatch, tmp_path):
    goals = {"fast": targets.Target("fast", "x", at_least=2), "seen": targets.Target("seen", "x")}
    module = SimpleNamespace(TARGETS=goals, measure=lambda rounds: {"fast": 1.5, "seen": rounds})
    monkeypatch.setitem(sys.modules, "toy_area", module)
    monkeypatch.setitem(areas.AREAS, "toy", ("toy_area", "Toy", ("torch",)))
    areas.measure_and_report("toy", tmp_path, with_threads(full_run.parse_arguments(["--rounds", "3"])))
    rows = json.loads((tmp_path / "toy.json").read_text())["targets"]
    assert [(row["measured"], row["met"]) for row in rows] == [(1.5, False), (3, None)]
    assert "1.50x MISSED" in (tmp_path / "toy.md").read_text()


def test_being_cheaper_at_scale_is_no_miss():
    verdicts = targets.judge([], {("tensor_time", "a"): 0.5, ("tensor_time", "b"): 2.0})
    assert [verdict.met for verdict in verdicts] == [True, False]


def test_targets_are_judged_on_both_sides():
    def row(workload, role, median_ms, speedup):
        return Row(workload, 1, role, role, "", median_ms, median_ms, median_ms, 1.0, speedup)

    goal = targets.STEP_SPEEDUPS
    rows = [
        row("plain", "ours", 100, goal["plain"]),
        row("plain", "ceiling", 50, 2),
        row("small", "ours", 1, goal["small"] - 0.1),
        row("mixed", "ours", 1, None),
    ]
    measured = {("element_time", "a"): 0.5, ("element_time", "b"): 1.0, ("element_time", "c"): 2.0}
    verdicts = targets.judge(rows, measured)
    assert [verdict.met for verdict in verdicts] == [True, False, False, False, True, False]
    assert targets.format_verdicts(verdicts).count("MISSED") == 4


@pytest.mark.parametrize("workload", ["small", "small-after-backward"])
def test_the_class_has_its_own_targets(workload):
    goal = targets.TENSOR_SPEEDUPS["small"]
    rows = [Row(workload, 1, "fusestep-optim", "ours", "", 1, 1, 1, 1, x) for x in (goal, goal - 0.1)]
    assert [verdict.met for verdict in targets.judge(rows, {})] == [True, False]


def test_a_table_is_aligned_markdown():
    assert format_table(["Name", "ms"], [["a", "10.25"]], "<>").splitlines() == [
        "| Name |    ms |",
        "| ---- | ----: |",
        "| a    | 10.25 |",
    ]


def test_widely_varying_times_are_pointed_out():
    steady = Row("plain", 1, "torch", "peer", "", 10.0, 9.0, 11.0, 1.0, 1.0)
    assert "varied" not in format_rows([steady])
    assert "varied widely in small" in format_rows([steady, replace(steady, workload="small", p80_ms=30.0)])


def test_results_are_written_as_markdown_json_and_a_chart(contenders, tmp_path):
    rows = race(TINY.values(), contenders, rounds=3, pause=0)
    verdicts = targets.judge(rows, {})
    results.write_results(tmp_path, describe_setup(contenders, 2, 3), rows, verdicts, [])

    text = (tmp_path / "cpu.json").read_text()
    record = json.loads(text)
    assert {"date", "cpu", "isa", "threads", "versions"} <= set(record)
    assert len(record["rows"]) == len(ENTRIES)
    assert len(record["targets"]) == 17 * 2 + 4 * 2
    assert all(row["p20_ms"] <= row["median_ms"] <= row["p80_ms"] for row in record["rows"])
    assert "/" not in text
    assert f'"{socket.gethostname()}"' not in text
    markdown = (tmp_path / "cpu.md").read_text()
    assert all(f"| {name} " in markdown for name in TINY)
    index = summary.write_summary(tmp_path)
    missed = sum(not verdict.met for verdict in verdicts)
    assert f" {len(verdicts) - missed} of {len(verdicts)} " in index
    assert index.count("\n| cpu ") == missed
    for chart in ("cpu.png", "headline.png"):
        assert (tmp_path / chart).read_bytes().startswith(b"\x89PNG")
