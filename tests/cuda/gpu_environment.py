"""An environment for `make gpu`. It borrows this Python's packages, and installs only what is lacking."""

import os
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "build/gpu/venv"
PYTHON = FOLDER / "bin/python"
WHEELS = ROOT / "wheelhouse/gpu"
# pip matches a platform's name exactly. These cover the wheels that Ubuntu 22.04 and later can use.
_GLIBC_MINORS = range(17, 36)


def requirements() -> list[str]:
    """The small packages only: PyTorch, CuPy and JAX take gigabytes, and must suit the driver."""
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["build"]
    return [*build, "pytest", "pytest-xdist", "hypothesis"]


def download_wheels(python_version: str, machine: str) -> None:
    platforms = [f"manylinux2014_{machine}", *(f"manylinux_2_{minor}_{machine}" for minor in _GLIBC_MINORS)]
    options = ["--only-binary=:all:", f"--python-version={python_version}", f"--dest={WHEELS}"]
    options += [f"--platform={platform}" for platform in platforms]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "--quiet", *options, *requirements()], check=True
    )


def create() -> None:
    venv.create(FOLDER, symlinks=True)
    borrowed = "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    packages = sysconfig.get_path("purelib", "venv", {"base": str(FOLDER)})
    Path(packages, "borrowed.pth").write_text(borrowed)


def install_command() -> list[str]:
    source = ["--no-index", f"--find-links={WHEELS}"] if WHEELS.is_dir() else []
    return [str(PYTHON), "-m", "pip", "install", "--retries=1", "--timeout=10", *source, *requirements()]


def variables() -> dict[str, str]:
    """The environment's programs come first, then the borrowed packages', and last CUDA's usual folder."""
    folders = [FOLDER / "bin", sysconfig.get_path("scripts"), os.environ["PATH"], "/usr/local/cuda/bin"]
    return os.environ | {"PATH": os.pathsep.join(map(str, folders)), "PYTHONUNBUFFERED": "1"}
