"""Private module: `python -m fusestep check`."""

import textwrap
from collections.abc import Iterator

from .._engine.diagnostics import info
from ._check import check_adamw
from ._floats import WIDE
from ._targets import Target, gpu_updates, known_isas
from ._trial import Function

_WIDTH = 12


def _entries() -> Iterator[tuple[str, Function | str]]:
    """Each back end, with the update to check or the line that says why there is none."""
    report = info()
    for backend, state in report["backends"].items():
        if state != "available":
            # A complete installation has these on every machine.
            yield backend, state.replace("unavailable", "FAILED to load", 1)
            continue
        for isa in known_isas() if backend == "c" else [None]:
            target, runs = Target(backend, isa), isa is None or isa in report["supported_isas"]
            yield str(target), target.update if runs else "not run: this CPU does not have it"
    if report["cuda"] != "available":
        yield "cuda", report["cuda"].replace("unavailable", "not run", 1)
        return
    for library, update in gpu_updates():
        yield f"cuda-{library}", f"not run: {update}" if isinstance(update, str) else update


def _outcome(update: Function, layouts: str, examples: int, seed: int) -> str:
    for dtype in WIDE:
        try:
            check_adamw(update, dtype=dtype, layouts=layouts, examples=examples, seed=seed)
        except AssertionError as error:
            return f"FAILED in {dtype}\n\n{textwrap.indent(str(error), '    ')}\n"
    return "passed"


def run(examples: int, seed: int) -> int:
    """Prints a line for each back end, and returns the exit status."""
    print(
        f"Checking fusestep's AdamW step against the float64 reference, in float32 and float64, seed {seed}"
    )
    lines = []
    for name, update in _entries():
        print(f"{name:{_WIDTH}}", end="", flush=True)
        layouts = "strided" if name.startswith("cuda") else "any"
        lines.append(update if isinstance(update, str) else _outcome(update, layouts, examples, seed))
        print(lines[-1])
    passed, failed = lines.count("passed"), sum(line.startswith("FAILED") for line in lines)
    print(f"{passed} passed, {failed} failed, {len(lines) - passed - failed} not run")
    return 1 if failed else 0
