"""The short form: a smaller model, fewer rounds, and whichever peers are installed."""

import argparse
import sys
from dataclasses import replace

from fusestep._bench.contenders import MODULES, load_contenders
from fusestep._bench.options import add_race_arguments, chosen_runners, chosen_workloads, with_threads
from fusestep._bench.process import run_in_fair_process
from fusestep._bench.race import race
from fusestep._bench.report import describe_setup, format_missing, format_rows, format_setup
from fusestep._bench.runner import is_large_without_autograd
from fusestep._bench.workloads import AFTER_BACKWARD, gpt2_shapes, make_workloads, small_shapes

# 27 M parameters: a step works on more than 400 MB.
WORKLOADS = make_workloads(gpt2_shapes(layers=2, vocabulary=16000), small_shapes(), cast_elements=1 << 25)
# A cast each way between the formats of mixed-precision training; `--only casts` runs all twelve.
_DEFAULT_PARTS = [
    name
    for name in WORKLOADS
    if AFTER_BACKWARD not in name and "float64" not in name and "float16" not in name.split("-")
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_race_arguments(parser, WORKLOADS, MODULES, rounds=5)


def run(args: argparse.Namespace) -> int:
    return run_in_fair_process(_race_and_print, with_threads(args))


def _race_and_print(args: argparse.Namespace) -> int:
    contenders, missing = load_contenders(chosen_runners(args), args.threads)
    if "optax" in contenders and args.only is None:
        contenders["optax"] = replace(contenders["optax"], runs=is_large_without_autograd)
        missing["optax from small"] = "it is slow to compile; `--only small` includes it"
    rows = race(chosen_workloads(WORKLOADS, args.only or _DEFAULT_PARTS), contenders, args.rounds)
    if not rows:
        print(
            f"None of the chosen runners can run these workloads.\n{format_missing(missing)}", file=sys.stderr
        )
        return 1
    print(f"\n{format_rows(rows)}\n\n{format_setup(describe_setup(contenders, args.threads, args.rounds))}")
    if missing:
        print(format_missing(missing))
    return 0
