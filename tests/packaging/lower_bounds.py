"""Builds and tests fusestep with every declared lower bound installed exactly.

python tests/packaging/lower_bounds.py [--python PYTHON] [PYTEST ARGUMENT]...

It downloads PyTorch's oldest supported release, which is a CUDA build of several GB, unless PYTHON has it.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tomllib

from packaging.requirements import Requirement
from user import ROOT, User

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
OLDEST_PYTHON = PYPROJECT["project"]["requires-python"].removeprefix(">=")
# Kept afterwards, for looking into a failure.
FOLDER = ROOT / "build/lower-bounds"
# Its stand-in for another library needs the DLPack 1.0 export of NumPy 2.1. fusestep does not.
NEEDS_NEWER_NUMPY = "tests/inputs/test_ordinary_input.py::test_an_export_that_is_read_only_or_a_copy"


def name_of(requirement):
    return re.match(r"[\w.-]+", requirement)[0]


def for_the_oldest_python(requirements):
    """Those that apply there, without their markers."""
    for text in requirements:
        marker = Requirement(text).marker
        if marker is None or marker.evaluate({"python_version": OLDEST_PYTHON}):
            yield text.partition(";")[0]


def oldest(requirement):
    if not (bound := re.fullmatch(r"([\w.-]+)[>=]=([\d.]+)", requirement)):
        raise ValueError(f"{requirement} has no plain lower bound")
    return f"{bound[1]}=={bound[2]}"


def pins():
    project = PYPROJECT["project"]
    meson = re.search(r"meson_version: '(.*)'", (ROOT / "meson.build").read_text())[1]
    extras = [requirement for extra in project["optional-dependencies"].values() for requirement in extra]
    declared = [*PYPROJECT["build-system"]["requires"], f"meson{meson}", *project["dependencies"], *extras]
    return sorted(set(map(oldest, for_the_oldest_python(declared))))


def members(group):
    for entry in PYPROJECT["dependency-groups"][group]:
        yield from members(entry["include-group"]) if isinstance(entry, dict) else [entry]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--python", default=sys.executable, help="the oldest supported; lends its packages")
    options, pytest_arguments = parser.parse_known_args()
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    user = User(FOLDER, options.python, ["--system-site-packages"])
    if not user.run("python", "--version").startswith(f"Python {OLDEST_PYTHON}."):
        parser.error(f"--python must be Python {OLDEST_PYTHON}")
    user.commit_working_tree()

    pinned = pins()
    test_tools = [entry for entry in members("test") if name_of(entry) not in map(name_of, pinned)]
    print("Installing", *pinned, flush=True)
    user.run("pip", "install", "ninja", *pinned, *test_tools)
    print("Building the C library", flush=True)
    user.shell("meson setup build/c --prefix ~/.local -Dcuda=disabled -Dtests=true")
    user.shell("meson install -C build/c; meson test -C build/c exports")
    print("Building the sdist, and installing it", flush=True)
    user.shell("python -c 'import mesonpy; mesonpy.build_sdist(\"build\")'")
    user.shell("pip install --no-build-isolation --no-deps build/*.tar.gz")
    print("Running the main job", flush=True)
    user.run_main_job("c", "numba", "jax", "torch")
    print(user.run("python", "-m", "fusestep", "check"), flush=True)
    pytest = ["python", "-m", "pytest", "--deselect", NEEDS_NEWER_NUMPY, *pytest_arguments]
    return subprocess.call(pytest, cwd=user.clone, env=user.environment)


if __name__ == "__main__":
    sys.exit(main())
