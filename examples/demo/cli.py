"""The command line."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from . import report
from .race import race
from .text import TextError, load_corpus
from .training import Settings, Trainer

RACE_SECONDS = 5.0
# The race keeps every micro-batch's gradients in memory at once.
MAX_MICRO_BATCHES = 64


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _checked(
    convert: Callable[[str], float], accept: Callable[[float], bool], wanted: str
) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if accept(value := convert(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}")

    return parse


def _whole_number(lowest: int, highest: float = math.inf) -> Callable[[str], float]:
    span = f"from {lowest} up" if highest == math.inf else f"from {lowest} to {highest:,}"
    return _checked(int, lambda number: lowest <= number <= highest, f"a whole number {span}")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="python -m examples.demo",
        description="Train a byte-level language model with fusestep, and time its step beside plain NumPy.",
    )
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="UTF-8 text to learn from (default: Python's documentation)"
    )
    for flag, metavar, parse, meaning in (
        ("--steps", "N", _whole_number(1, 10**9), "optimizer steps"),
        ("--seconds", "S", _checked(float, lambda s: s > 0, "a positive number"), "training's time limit"),
        ("--lr", "LR", _checked(float, lambda lr: 0 < lr <= 1, "a number in (0, 1]"), "peak learning rate"),
        ("--micro-batches", "N", _whole_number(1, MAX_MICRO_BATCHES), "micro-batches summed in a step"),
        ("--seed", "N", _whole_number(0), "seed of the weights, the batches and the sample"),
    ):
        default = getattr(Settings, flag.removeprefix("--").replace("-", "_"))
        described = f"{meaning} (default: {default:g})"
        parser.add_argument(flag, metavar=metavar, type=parse, default=default, help=described)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = vars(parser.parse_args(argv))
    try:
        corpus = load_corpus(options.pop("text"))
    except TextError as error:
        parser.error(str(error))

    trainer = Trainer(corpus, Settings(**options))
    report.show_setup(trainer)
    report.show_training(trainer)
    report.show_sample(trainer)
    result = race(trainer, RACE_SECONDS)
    report.show_race(result)
    sys.stdout.flush()
    return 0 if result.agree else 1
