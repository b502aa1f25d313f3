"""`pip install git+file://...`."""

import re

from manual import INSTALL_COMMANDS, blocks
from user import User


def test_a_git_url_installs_and_runs_the_main_job_and_its_own_check(tmp_path):
    user = User(tmp_path)
    user.commit_working_tree()
    output = user.shell(INSTALL_COMMANDS["From source"])
    assert "built without" in output.split("\nCUDA ")[1].splitlines()[0]
    user.run_main_job("c")
    report = user.run("bash", "-ec", blocks("testing.md", "sh")["Check the installation"])
    assert re.search(r"^numba .*passed", report, re.MULTILINE | re.IGNORECASE), report
