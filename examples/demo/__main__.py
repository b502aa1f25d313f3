"""Process-wide set-up, and clean exits."""

import io
import os
import signal
import sys


def run() -> int:
    # BLAS workers spin after each matrix product, which takes cores from whatever is timed next and, on a
    # busy machine, slows products this small many times over. BLAS reads these when NumPy is imported.
    for variable in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        os.environ[variable] = "1"
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The sample may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    # End quietly when a reader such as `head` closes the pipe.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        from .cli import main

        return main()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(run())
