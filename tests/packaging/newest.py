"""Installs fusestep from source on conda-forge's newest Python, with the newest NumPy and JAX, and tests it.

python tests/packaging/newest.py [PYTEST ARGUMENT]...
"""

import shutil
import subprocess
import sys

from user import ROOT, User

# Kept afterwards, for looking into a failure.
FOLDER = ROOT / "build/newest"
TEST_TOOLS = ("flax", "hypothesis", "pytest", "pytest-xdist", "safetensors")

# flax.nnx imports JAX's private names, so its latest release often cannot be imported beside JAX's.
LEFT_OUT = [f"--ignore=tests/xla/optimizer/{name}.py" for name in ("test_flax", "test_jax_example")]


def main():
    if not shutil.which("micromamba"):
        return "This check gets its Python from conda-forge, and needs micromamba on the PATH."
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    subprocess.run([*create, "--prefix", FOLDER / "python", "python"], check=True)
    user = User(FOLDER, FOLDER / "python/bin/python")
    user.commit_working_tree()
    user.shell(f"pip install '.[jax]' {' '.join(TEST_TOOLS)} --config-settings=setup-args=-Dcuda=disabled")
    print(user.shell("python --version; pip freeze | grep -E '^(jax|numpy|numba)=='"), flush=True)
    user.run_main_job("c", "numba", "jax")
    pytest = ["python", "-m", "pytest", "--quiet", "tests/xla", *LEFT_OUT, *sys.argv[1:]]
    return subprocess.call(pytest, cwd=user.clone, env=user.environment)


if __name__ == "__main__":
    sys.exit(main())
