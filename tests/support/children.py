"""Fresh interpreters, for what is decided once a process or would endanger the test run."""

import os
import subprocess
import sys
import textwrap

_SETTINGS = ("FUSESTEP_ISA", "FUSESTEP_NUM_THREADS", "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMP_NUM_THREADS")
# Only a hang should reach this. On a busy machine a child may run ten times slower than usual.
_HANG_SECONDS = 600


def python(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in _SETTINGS}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=_HANG_SECONDS,
    )


def output_of(code, *arguments, **variables):
    """What `code` prints. It must succeed, and finds `np` and `fs` imported."""
    child = python(
        "-c", "import numpy as np, fusestep as fs\n" + textwrap.dedent(code), *arguments, **variables
    )
    if child.returncode:
        raise AssertionError(f"the child exited with {child.returncode}:\n{child.stdout}{child.stderr}")
    return child.stdout.strip()
