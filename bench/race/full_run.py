"""The full benchmark: fusestep against its peers and a bare streaming loop, and every target.

It takes about 12 minutes and 19 GiB. Only a complete run writes to bench/results/.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

from bench import areas
from bench.memory import reset_peak
from bench.race import checks, training
from bench.race.results import format_markdown, write_results
from bench.targets import judge
from fusestep._bench import contenders
from fusestep._bench.options import add_race_arguments, chosen_runners, chosen_workloads, with_threads
from fusestep._bench.process import Main, run_in_fair_process
from fusestep._bench.race import race
from fusestep._bench.report import describe_setup
from fusestep._bench.workloads import gpt2_shapes, make_workloads, small_shapes

RESULTS = Path(__file__).parents[1] / "results"
ROUNDS = 15
MODULES = {**contenders.MODULES, "stream": "bench.race.stream"}
WORKLOADS = make_workloads(gpt2_shapes(), small_shapes(), cast_elements=1 << 26)


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_race_arguments(parser, [*WORKLOADS, training.NAME, *checks.NAMES, *areas.AREAS], MODULES, ROUNDS)
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="write the results here, even if partial")
    return parser.parse_args(argv)


def output_folder(args: argparse.Namespace) -> Path | None:
    complete = args.only is None and set(chosen_runners(args)) == set(MODULES) and args.rounds >= ROUNDS
    return args.out or (RESULTS if complete else None)


def measure_and_report(args: argparse.Namespace) -> int:
    loaded, missing = contenders.load_contenders(chosen_runners(args), args.threads, MODULES)
    if missing:
        for name, reason in missing.items():
            print(f"Cannot race {name}: {reason}", file=sys.stderr)
        print(f"Install bench/requirements.txt, or pass --without {' '.join(missing)}", file=sys.stderr)
        return 1

    # First, while memory is free and unfragmented: the largest model would otherwise get no huge pages.
    check_names = [name for name in checks.NAMES if args.only is None or name in args.only]
    measurements = checks.run_checks(check_names, loaded, args.rounds)
    reset_peak()
    rows = race(chosen_workloads(WORKLOADS, args.only), loaded, args.rounds)
    trains = args.only is None or training.NAME in args.only
    training_rows = training.measure_training(loaded, (args.rounds + 1) // 2) if trains else []
    verdicts = judge(rows, measurements)

    setup = describe_setup(loaded, args.threads, args.rounds)
    print(f"\n{format_markdown(setup, rows, verdicts, training_rows)}")
    if folder := output_folder(args):
        write_results(folder, setup, rows, verdicts, training_rows)
        print(f"Wrote the results to {folder}")
    else:
        print("A partial run writes no files unless given --out.")
    return 0


def main(argv: list[str]) -> int:
    args = with_threads(parse_arguments(argv))
    parts: list[Main] = [
        partial(areas.measure_and_report, name, output_folder(args))
        for name in areas.AREAS
        if args.only is None or name in args.only
    ]
    if args.only is None or not areas.AREAS.keys() >= set(args.only):
        parts.insert(0, measure_and_report)
    for part in parts:
        if status := run_in_fair_process(part, args):
            return status
    return 0
