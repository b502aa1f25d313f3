"""A refusal inside one of Numba's parallel loops reaches the loop's caller."""

import json
from pathlib import Path

from support.children import python

REFUSAL = "lr must be finite and not negative"


def test_a_refusal_on_any_thread_is_raised_and_the_next_call_is_unharmed(tmp_path):
    # The work queue runs every row on a worker, and OpenMP some on the caller.
    for layer, cached in (("workqueue", False), ("omp", True)):
        child = python(
            Path(__file__).with_name("parallel_loops.py"),
            NUMBA_CACHE_DIR=str(tmp_path),
            NUMBA_NUM_THREADS="4",
            NUMBA_THREADING_LAYER=layer,
        )
        assert child.returncode == 0, child.stderr
        # Each outcome is the result, whether the code after the loop ran, and whether every row was stepped.
        assert json.loads(child.stdout) == {
            "prange": [[REFUSAL, False, False]] * 8 + [[320, True, True]],
            "try": [[-1, False, False]] * 8 + [[320, True, True]],
            "guvectorize": [[REFUSAL, False, False]] * 8 + [[None, True, True]],
            "layer": layer,
            "cached": cached,
        }
