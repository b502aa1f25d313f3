"""Private module: `python -m fusestep check`."""

import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from .._engine.diagnostics import info
from ._check import check_adamw
from ._floats import WIDE
from ._targets import Target, gpu_updates, known_isas
from ._trial import Function

_WIDTH = 12


class _Entry(NamedTuple):
    name: str
    # The update to check, or the reason why there is none.
    update: Function | str
    layouts: str = "any"
    # Whether a complete installation has this back end on every machine.
    required: bool = False


def _entries() -> Iterator[_Entry]:
    report = info()
    for backend, state in report["backends"].items():
        if state != "available":
            yield _Entry(backend, state.removeprefix("unavailable: "), required=True)
            continue
        for isa in known_isas() if backend == "c" else [None]:
            target, runs = Target(backend, isa), isa is None or isa in report["supported_isas"]
            yield _Entry(str(target), target.update if runs else "this CPU does not have it")
    if report["cuda"] != "available":
        yield _Entry("cuda", report["cuda"].removeprefix("unavailable: "))
        return
    for library, update in gpu_updates():
        yield _Entry(f"cuda-{library}", update, "strided")


def _failure(update: Function, layouts: str, examples: int, seed: int) -> str | None:
    for dtype in WIDE:
        try:
            check_adamw(update, dtype=dtype, layouts=layouts, examples=examples, seed=seed)
        except AssertionError as error:
            return f"FAILED in {dtype}\n\n{textwrap.indent(str(error), '    ')}\n"
    return None


def run(examples: int, seed: int) -> int:
    """Prints a line for each back end, and returns the exit status."""
    print(
        f"Checking fusestep's AdamW step against the float64 reference, in float32 and float64, seed {seed}"
    )
    passed, failed, not_run = 0, 0, 0
    for entry in _entries():
        print(f"{entry.name:{_WIDTH}}", end="", flush=True)
        if isinstance(entry.update, str):
            print(f"{'FAILED to load' if entry.required else 'not run'}: {entry.update}")
            failed, not_run = failed + entry.required, not_run + (not entry.required)
        elif failure := _failure(entry.update, entry.layouts, examples, seed):
            print(failure)
            failed += 1
        else:
            print("passed")
            passed += 1
    print(f"{passed} passed, {failed} failed, {not_run} not run")
    return 1 if failed else 0
