"""The full benchmark: fusestep against its peers and a bare streaming loop, and every target.

It has parts: the race and each area. A part that runs whole rewrites its own files in bench/results/.
Then the summary and the README's chart are made again from all that folder's files.
"""

import argparse
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import areas
from bench.memory import reset_peak
from bench.race import avx2, checks, training
from bench.race.results import format_markdown, write_results
from bench.race.summary import write_summary
from bench.targets import judge
from fusestep._bench import contenders
from fusestep._bench.options import add_race_arguments, chosen_runners, chosen_workloads, with_threads
from fusestep._bench.process import Main, run_in_fair_process
from fusestep._bench.race import race
from fusestep._bench.report import describe_setup
from fusestep._bench.workloads import AFTER_BACKWARD, gpt2_shapes, make_workloads, small_shapes

RESULTS = Path(__file__).parents[1] / "results"
RACE = "race"
ROUNDS = 9
MODULES = {**contenders.MODULES, avx2.NAME: "bench.race.avx2", "stream": "bench.race.stream"}
WORKLOADS = make_workloads(gpt2_shapes(), small_shapes(), cast_elements=1 << 25)
# Only on request: the sweep and the training steps already time large models after a backward pass.
_ON_REQUEST = [f"{name}-{AFTER_BACKWARD}" for name in ("plain", "clipped", "mixed")]


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_race_arguments(
        parser, [RACE, *WORKLOADS, training.NAME, *checks.NAMES, *areas.AREAS], MODULES, ROUNDS
    )
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="write the results here, even if partial")
    return parser.parse_args(argv)


def _race_parts(args: argparse.Namespace) -> list[str] | None:
    """Return the chosen parts of the race, or None for all."""
    return None if args.only is None or RACE in args.only else args.only


def output_folder(args: argparse.Namespace, part: str = RACE) -> Path | None:
    whole = part != RACE or (_race_parts(args) is None and set(chosen_runners(args)) == set(MODULES))
    return args.out or (RESULTS if whole and args.rounds >= ROUNDS else None)


def measure_and_report(args: argparse.Namespace) -> int:
    loaded, missing = contenders.load_contenders(chosen_runners(args), args.threads, MODULES)
    if missing:
        for name, reason in missing.items():
            print(f"Cannot race {name}: {reason}", file=sys.stderr)
        print(f"Install bench/requirements.txt, or pass --without {' '.join(missing)}", file=sys.stderr)
        return 1

    only = _race_parts(args)
    # First, while memory is free and unfragmented: the largest model would otherwise get no huge pages.
    check_names = [name for name in checks.NAMES if only is None or name in only]
    measurements = checks.run_checks(check_names, loaded, args.rounds)
    reset_peak()
    if only is None and "fusestep-torch" in loaded:
        # On a large model it would repeat `fusestep-numpy`, for another 2 GiB.
        loaded["fusestep-torch"] = replace(
            loaded["fusestep-torch"], runs=lambda step: step.many_small and not step.after_backward
        )
    workloads = chosen_workloads(WORKLOADS, only or [name for name in WORKLOADS if name not in _ON_REQUEST])
    rows = race(workloads, loaded, args.rounds)
    trains = only is None or training.NAME in only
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
    parts: dict[str, Main] = {
        name: partial(areas.measure_and_report, name, output_folder(args, name))
        for name in areas.AREAS
        if args.only is None or name in args.only
    }
    if args.only is None or not areas.AREAS.keys() >= set(args.only):
        parts = {RACE: measure_and_report, **parts}
    failed = []
    for name, part in parts.items():
        start = time.monotonic()
        status = run_in_fair_process(part, args)
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
        if status == 130:  # interrupted
            return status
        if status:
            failed.append(name)
    for folder in {output_folder(args, name) for name in parts if name not in failed}:
        if folder:
            print(write_summary(folder))
    if failed:
        print(f"These parts failed, and their files are as before: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))
