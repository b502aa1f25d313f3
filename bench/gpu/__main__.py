"""Races fusestep on a GPU, and judges it by targets that were set for an H100."""

import argparse
import json
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import torch

from bench.gpu.races import MODELS, PEERS, Race, races_for
from bench.gpu.schedule import CONTEXT_MEMORY, run_races
from bench.targets import Target, Verdict, format_verdicts
from fusestep._bench.report import format_table

# Milliseconds a step: ours, and the rival's.
Results = Mapping[Race, tuple[float, float]]

_SPEEDUPS = {"plain": 1.12, "clipped": 1.4, "mixed": 1.9, "small": 10}
_TITLES = {"small": "GPT-2 small", "xl": "GPT-2 XL"}


def _title(race: Race) -> str:
    if race.workload.many_small:
        return f"{len(race.workload.shapes):,} small tensors"
    return f"{'compact' if race.ours == 'compact' else race.workload.name}, {_TITLES[race.model]}"


def _target(race: Race) -> Target:
    if race.rival in PEERS:
        return Target(f"{_title(race)}, speed vs fastest peer", "x", _SPEEDUPS[race.workload.name])
    if race.rival == "copy":
        return Target(f"{_title(race)}, share of copy bandwidth", "x", 0.95 if race.model == "xl" else None)
    if race.rival == "flashoptim":
        return Target(f"{_title(race)}, speed vs FlashOptim", "x")
    return Target(f"{_title(race)}, speed vs our mixed", "x", 1.4)


def judge(results: Results) -> list[Verdict]:
    """Where several peers share a target, the closest race counts."""
    ratios: dict[Target, list[float]] = {}
    for race, (ours, rival) in results.items():
        ratios.setdefault(_target(race), []).append(rival / ours)
    return [
        Verdict(target, "Measured", min(found), target.is_met_by(min(found)) if target.at_least else None)
        for target, found in ratios.items()
    ]


def format_results(results: Results) -> str:
    rows = [
        [_title(race), race.rival, f"{ours:.3f}", f"{rival:.3f}", f"{rival / ours:.2f}x"]
        for race, (ours, rival) in results.items()
    ]
    races = format_table(["Workload", "Rival", "Ours, ms", "Rival's, ms", "Our speed"], rows, "<<>>>")
    return f"{format_verdicts(judge(results))}\n\n{races}\n"


def _write(folder: Path, setup: str, results: Results) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "gpu.md").write_text(f"# On a GPU\n\n{setup}\n\n{format_results(results)}")
    rows = [
        {"race": str(race), "ours_ms": ours, "rival_ms": rival} for race, (ours, rival) in results.items()
    ]
    (folder / "gpu.json").write_text(json.dumps({"setup": setup, "races": rows}, indent=1) + "\n")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, help="a folder for gpu.md and gpu.json")
    args = parser.parse_args(argv)
    gpu = torch.cuda.get_device_properties(0)
    packages = ["fusestep", "torch", *["jax", "optax"] * ("optax" in args.peers)]
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    setup = f"{gpu.name}; {versions}; medians of {args.rounds} interleaved rounds."

    races = []
    for race in races_for(args.models, args.peers):
        if race.memory_while_racing + CONTEXT_MEMORY <= gpu.total_memory:
            races.append(race)
        else:
            print(f"Left out, as this GPU has too little memory: {race}", file=sys.stderr)
    finished: dict[Race, tuple[float, float]] = {}
    results: Results = {}
    for race, times in run_races(races, args.rounds, gpu.total_memory):
        print(f"{race}: {times[0]:.3f} and {times[1]:.3f} ms", file=sys.stderr)
        finished[race] = times
        results = {race: finished[race] for race in races if race in finished}
        if args.out:
            _write(args.out, setup, results)
    print(f"\n{setup}\n\n{format_results(results)}")
    # The targets were set for one GPU, so only a race that did not finish is a failure.
    return int(len(results) < len(races))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
