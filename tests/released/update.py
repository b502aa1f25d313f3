"""Records the installed package: its interfaces, the reference page, and checkpoints of its version.

A break of the Python interface is recorded only if CHANGELOG.md lists it, and a break of the C ABI never is.
Stored checkpoints are never rewritten.
"""

import sys
from pathlib import Path

import c_abi
import python_api
import reference_page
import stored_runs

import fusestep as fs

HERE = Path(__file__).parent


def record(name, module, lines, *allowed):
    path = HERE / name
    if found := module.breaks(path.read_text().splitlines(), lines, *allowed):
        sys.exit("\n".join([f"{name}: these changes break released programs", *found]))
    path.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    record("python_api.txt", python_api, python_api.describe(), python_api.CHANGELOG.read_text())
    record("c_abi.txt", c_abi, c_abi.describe(c_abi.headers()))
    reference_page.PAGE.write_text(reference_page.text())
    folder = HERE / "checkpoints" / fs.info()["version"]
    folder.mkdir(exist_ok=True)
    for kind in stored_runs.KINDS:
        if not (folder / f"{kind}.expected.npz").exists():
            stored_runs.store(kind, folder)
    if not (folder / "torch-distributed.tar.xz").exists():
        sys.path.append(str(HERE.parent))
        from pytorch.distributed import stored_checkpoints

        stored_checkpoints.store(folder)
