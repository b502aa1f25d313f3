"""Damaged copies of the installed package, for a fresh interpreter to import."""

import shutil
from pathlib import Path

import fusestep as fs


def copy_of_the_package(folder, without):
    """Leaves out the files that match a pattern, and returns the variables that select the copy."""
    shutil.copytree(Path(fs.__file__).parent, folder / "fusestep", ignore=shutil.ignore_patterns(without))
    return {"PYTHONPATH": str(folder)}
