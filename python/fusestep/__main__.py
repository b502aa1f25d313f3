"""The command line: python -m fusestep info | bench."""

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
        "batch reader": report["batch_reader"],
        **report["environment"],
    }
    if "OMP_NUM_THREADS" in lines:
        lines["OMP_NUM_THREADS"] += " (ignored: set FUSESTEP_NUM_THREADS)"
    width = max(map(len, lines))
    for name, value in lines.items():
        print(f"{name:{width}}  {value}")
    return 0 if report["backends"]["c"] == "available" else 1


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fusestep")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="show the instruction set, threads and back ends").set_defaults(
        run=_show_info
    )
    bench = commands.add_parser("bench", help="race fusestep against whichever peers are installed")
    _bench.add_arguments(bench)
    bench.set_defaults(run=_bench.run)
    args = parser.parse_args()
    return int(args.run(args))


if __name__ == "__main__":
    sys.exit(_main())
