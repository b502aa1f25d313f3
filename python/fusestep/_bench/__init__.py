"""Private: races fusestep against the installed peers (`python -m fusestep bench`).

The full benchmark in the repository's `bench/` is built from the same parts.
"""

from fusestep._bench.short_form import add_arguments, run

__all__ = ["add_arguments", "run"]
