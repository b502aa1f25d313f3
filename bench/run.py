"""Runs the full benchmark; see `full_run.py`, or pass --help."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)  # makes `bench` importable as a package
    from bench.race.full_run import main

    sys.exit(main(sys.argv[1:]))
