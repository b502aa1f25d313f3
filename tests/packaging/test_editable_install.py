"""`pip install -e .`, with pip's temporary build tools and with the user's own."""

import pytest
from user import User

EDITABLE = "pip install -e . --config-settings=setup-args=-Dcuda=disabled"
SHOW_EDITS = (
    "import fusestep as fs; from fusestep.kernels import library as c; "
    "print(fs.edited, c.ffi.string(c.load().fusestep_status_message(0)).decode())"
)


def test_an_editable_install_follows_python_and_never_runs_stale_c(tmp_path):
    user = User(tmp_path)
    user.commit_working_tree()
    user.shell(EDITABLE)
    user.run_main_job("c")
    user.shell("echo 'edited = True' >> python/fusestep/__init__.py")
    assert user.run("python", "-c", SHOW_EDITS) == "True no error\n"

    user.shell("sed -i 's/no error/all is well/' csrc/calls/status.c")
    with pytest.raises(AssertionError, match=r"status\.c has changed .* run pip install -e \. again"):
        user.run("python", "-c", SHOW_EDITS)

    user.shell(f"pip install --group build; {EDITABLE} --no-build-isolation")
    assert user.run("python", "-c", SHOW_EDITS) == "True all is well\n"
    user.shell("sed -i 's/all is well/rebuilt/' csrc/calls/status.c")
    assert user.run("python", "-c", SHOW_EDITS) == "True rebuilt\n"
