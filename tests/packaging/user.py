"""A new user in a temporary folder: an empty home, an empty environment and a clone of the working tree."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_LEAKS = ("PYTHON", "FUSESTEP_", "NUMBA_", "VIRTUAL_ENV", "PKG_CONFIG_", "LD_LIBRARY_PATH", "GIT_")
_HANG_SECONDS = 1800


class User:
    def __init__(self, folder, python=sys.executable, venv_options=()):
        self.home, self.venv, self.clone = folder / "home", folder / "venv", folder / "clone"
        self.home.mkdir()
        self.clone.mkdir()
        shutil.copy(Path(__file__).with_name("main_job.py"), self.home)
        system_path = [entry for entry in os.get_exec_path() if not Path(entry, "../pyvenv.cfg").exists()]
        self.environment = {
            # So that pip keeps its settings and its downloads.
            "XDG_CONFIG_HOME": str(Path.home() / ".config"),
            "XDG_CACHE_HOME": str(Path.home() / ".cache"),
            **{name: value for name, value in os.environ.items() if not name.startswith(_LEAKS)},
            "HOME": str(self.home),
            "PATH": os.pathsep.join([str(self.venv / "bin"), *system_path]),
            "JAX_PLATFORMS": "cpu",
            # Most of what is installed is never imported.
            "PIP_COMPILE": "0",
        }
        # Debian's Python has no ensurepip.
        self.run(python, "-m", "venv", "--without-pip", *venv_options, self.venv)
        self.run(sys.executable, "-m", "pip", "--python", self.venv, "install", "--ignore-installed", "pip")

    def commit_working_tree(self):
        """Git installs and sdists see only commits, and what is not yet committed should be tested too."""
        names = self.run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
        for name in filter(None, names.split("\0")):
            if os.path.lexists(ROOT / name):
                (self.clone / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, self.clone / name, follow_symlinks=False)
        git = "git -c user.name=user -c user.email=user@localhost -c commit.gpgsign=false"
        self.shell(f"git init --quiet; git add --all; {git} commit --quiet --message snapshot")

    def run(self, *command, cwd=None, **variables):
        """What the command prints. It must succeed, and runs in the home, away from any source."""
        child = subprocess.run(
            list(map(str, command)),
            cwd=cwd or self.home,
            env=self.environment | {name: str(value) for name, value in variables.items()},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_HANG_SECONDS,
        )
        if child.returncode:
            raise AssertionError(f"{command} exited with {child.returncode}:\n{child.stdout}{child.stderr}")
        return child.stdout

    def shell(self, script, **variables):
        """Runs in the clone, and stops at the first failure."""
        return self.run("bash", "-euo", "pipefail", "-c", script, cwd=self.clone, **variables)

    def run_main_job(self, *front_ends, python=("python",), **variables):
        output = self.run(*python, "main_job.py", *front_ends, **variables)
        assert output.splitlines() == [f"{name} passed" for name in front_ends]
