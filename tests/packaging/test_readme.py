"""The README's first screen, as a new user follows it."""

from manual import blocks
from user import ROOT, User

(COMMANDS,) = blocks("../README.md", "sh").values()
(PROGRAM,) = blocks("../README.md", "python").values()
INSTALL, *TARGETS = (line.partition("#")[0].strip() for line in COMMANDS.splitlines())


def test_the_install_runs_the_first_program(tmp_path):
    user = User(tmp_path)
    user.commit_working_tree()
    # The wheel's test compiles CUDA, which takes minutes.
    user.shell(INSTALL, PIP_CONFIG_SETTINGS="setup-args=-Dcuda=disabled")
    assert f"# {user.run('python', '-c', PROGRAM)}" in PROGRAM


def test_ci_runs_the_other_commands():
    assert TARGETS and set(TARGETS) <= set((ROOT / ".ci" / "run").read_text().splitlines())
