"""The benchmark's two commands: their options, and what they do without a peer."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_race import TINY

import fusestep as fs
from bench.race import full_run
from fusestep import _bench
from fusestep._bench.contenders import MODULES, load_contenders
from fusestep._bench.options import with_threads


def short_form_arguments(*argv):
    parser = argparse.ArgumentParser()
    _bench.add_arguments(parser)
    return parser.parse_args(argv)


def test_importing_the_short_form_loads_no_peer():
    program = (
        "import sys, fusestep._bench; print(*{'torch', 'jax', 'deepspeed', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


def test_a_missing_or_broken_peer_is_named_with_its_reason(monkeypatch, tmp_path):
    (tmp_path / "unbuildable_peer.py").write_text("def load(threads): raise RuntimeError('no compiler')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    monkeypatch.delitem(sys.modules, MODULES["deepspeed"], raising=False)
    modules = {**MODULES, "broken": "unbuildable_peer"}
    loaded, missing = load_contenders(
        ["deepspeed", "broken", "fusestep-numpy"], fs.get_num_threads(), modules
    )
    assert list(loaded) == ["fusestep-numpy"]
    assert missing == {"deepspeed": "deepspeed is not installed", "broken": "RuntimeError: no compiler"}


def test_the_short_form_goes_on_without_a_peer(monkeypatch, tmp_path, capfd):
    (tmp_path / "jax.py").write_text("raise ImportError('broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    environment = dict(os.environ)
    args = short_form_arguments("--only", "small", "--runners", "fusestep-numpy", "optax", "--rounds", "1")
    assert _bench.run(args) == 0
    output = capfd.readouterr().out
    assert "| small    | fusestep-numpy |" in output
    assert "Left out optax: ImportError: broken install" in output
    assert dict(os.environ) == environment


def test_the_full_run_stops_at_a_missing_peer_unless_told(monkeypatch, capsys):
    monkeypatch.setitem(full_run.MODULES, "optax", "no_such_peer")
    monkeypatch.setattr(full_run, "WORKLOADS", TINY)
    argv = ["--only", "plain", "--rounds", "1", "--runners", "fusestep-numpy", "optax"]
    assert full_run.measure_and_report(with_threads(full_run.parse_arguments(argv))) == 1
    assert "--without optax" in capsys.readouterr().err
    assert (
        full_run.measure_and_report(with_threads(full_run.parse_arguments([*argv, "--without", "optax"])))
        == 0
    )


@pytest.mark.parametrize("argv", [["--only", "small"], ["--without", "optax"], ["--rounds", "2"]])
def test_a_partial_run_leaves_the_published_results_alone(argv):
    assert (
        full_run.output_folder(full_run.parse_arguments([]))
        == Path(__file__).parents[2] / "bench" / "results"
    )
    assert full_run.output_folder(full_run.parse_arguments(argv)) is None


def test_a_whole_part_rewrites_its_own_results():
    args = full_run.parse_arguments(["--only", "race", "layouts"])
    assert full_run.output_folder(args) == full_run.output_folder(args, "layouts") == full_run.RESULTS
    assert full_run.output_folder(full_run.parse_arguments(["--rounds", "2"]), "layouts") is None


def test_a_part_that_fails_does_not_stop_the_others(monkeypatch, tmp_path, capsys):
    statuses = [1, 0]
    monkeypatch.setattr(full_run, "run_in_fair_process", lambda part, args: statuses.pop(0))
    assert full_run.main(["--only", "sweep", "layouts", "--out", str(tmp_path)]) == 1
    assert not statuses
    assert "as before: sweep\n" in capsys.readouterr().err


@pytest.mark.parametrize("argv", [["--only", "tiny"], ["--runners", "sgd"], ["--rounds", "0"]])
def test_bad_options_are_refused(argv, capsys):
    with pytest.raises(SystemExit):
        short_form_arguments(*argv)
    assert argv[1] in capsys.readouterr().err
