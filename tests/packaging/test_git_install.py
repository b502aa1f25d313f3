"""`pip install git+file://...`."""

from manual import INSTALL_COMMANDS
from user import User


def test_a_git_url_installs_and_runs_the_main_job(tmp_path):
    user = User(tmp_path)
    user.commit_working_tree()
    output = user.shell(INSTALL_COMMANDS["From source"])
    assert "built without" in output.split("\nCUDA ")[1].splitlines()[0]
    user.run_main_job("c")
