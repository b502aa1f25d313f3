"""The command-line options that the short form and the full run share."""

import argparse
from collections.abc import Collection, Mapping, Sequence

import fusestep as fs
from fusestep._bench.workloads import AFTER_BACKWARD, CastWorkload, Workload

_ALL_CASTS = "casts"


def _positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, got {text!r}")
    return int(text)


def add_race_arguments(
    parser: argparse.ArgumentParser, parts: Collection[str], runners: Collection[str], rounds: int
) -> None:
    plain_parts = ", ".join(part for part in parts if "-to-" not in part and AFTER_BACKWARD not in part)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*parts, AFTER_BACKWARD, _ALL_CASTS],
        metavar="PART",
        help=f"run only these: {plain_parts}, {AFTER_BACKWARD}, {_ALL_CASTS}, or one of the last two kinds,"
        f" such as small-{AFTER_BACKWARD} or float32-to-bfloat16",
    )
    parser.add_argument(
        "--runners",
        nargs="+",
        choices=runners,
        default=list(runners),
        metavar="RUNNER",
        help=f"race only these: {', '.join(runners)}",
    )
    parser.add_argument(
        "--without", nargs="+", choices=runners, default=[], metavar="RUNNER", help="leave these out"
    )
    parser.add_argument(
        "--rounds", type=_positive_integer, default=rounds, help="timed runs of each (default: %(default)s)"
    )
    parser.add_argument(
        "--threads", type=_positive_integer, help="threads for every runner (default: fusestep's own count)"
    )


def with_threads(args: argparse.Namespace) -> argparse.Namespace:
    """Return the options with the thread count filled in, and without a caller's callbacks."""
    options = {name: value for name, value in vars(args).items() if not callable(value)}
    return argparse.Namespace(**{**options, "threads": args.threads or fs.get_num_threads()})


def chosen_runners(args: argparse.Namespace) -> list[str]:
    return [name for name in args.runners if name not in args.without]


def _family(workload: Workload) -> str | None:
    if isinstance(workload, CastWorkload):
        return _ALL_CASTS
    return AFTER_BACKWARD if workload.after_backward else None


def chosen_workloads(workloads: Mapping[str, Workload], only: Sequence[str] | None) -> list[Workload]:
    return [
        workload
        for name, workload in workloads.items()
        if only is None or name in only or _family(workload) in only
    ]
