"""The command line: python -m fusestep info | bench | check."""

import argparse
import sys

from . import _bench, info


def _show_info(_: argparse.Namespace) -> int:
    report = info()
    limits = ", ".join(
        f"{name.replace('_', ' ')} {limit or 'none'}" for name, limit in report["thread_limits"].items()
    )
    supported = ", ".join(report["supported_isas"] or ["unknown"])
    lines = {
        "fusestep": report["version"],
        "instruction set": f"{report['isa'] or 'none'} (this CPU has {supported})",
        "threads": f"{report['threads'] or 'none'} ({limits})",
        **{f"back end {name}": state for name, state in report["backends"].items()},
        "CUDA": report["cuda"],
        "native reader": report["batch_reader"],
        **report["environment"],
    }
    if "OMP_NUM_THREADS" in lines:
        lines["OMP_NUM_THREADS"] += " (ignored: set FUSESTEP_NUM_THREADS)"
    width = max(map(len, lines))
    for name, value in lines.items():
        print(f"{name:{width}}  {value}")
    return 0 if report["backends"]["c"] == "available" else 1


def _check(args: argparse.Namespace) -> int:
    from .testing import _command

    return _command.run(args.examples, args.seed)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) > 2**62:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to 2^62, not {text!r}")
    return int(text)


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fusestep")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="show the instruction set, threads and back ends").set_defaults(
        run=_show_info
    )
    bench = commands.add_parser("bench", help="race fusestep against whichever peers are installed")
    _bench.add_arguments(bench)
    bench.set_defaults(run=_bench.run)
    check = commands.add_parser("check", help="hold every back end to the float64 reference")
    check.add_argument(
        "--examples", type=_count, default=200, help="random cases in each check (default: 200)"
    )
    check.add_argument("--seed", type=_count, default=0, help="decides the values and cases (default: 0)")
    check.set_defaults(run=_check)
    args = parser.parse_args()
    return int(args.run(args))


if __name__ == "__main__":
    sys.exit(_main())
