"""Runs the shell commands of the manual's pages on PyTorch, such as docs/pytorch.md, as they stand there."""

import contextlib
import os
import signal
import subprocess
import sys

from support.docs import ROOT, snippets

_HANG_SECONDS = 600


def command_for(example, page="docs/pytorch.md"):
    (command,) = (block for block in snippets(page, "sh") if f"examples/{example}" in block)
    return command.strip()


def output_of_shell(command, *first_on_path, **variables):
    """From the repository's root, with this interpreter as `python`. It must succeed."""
    path = os.pathsep.join([*map(str, first_on_path), os.path.dirname(sys.executable), os.environ["PATH"]])
    with subprocess.Popen(
        ["sh", "-ec", command],
        cwd=ROOT,
        env=os.environ | variables | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as shell:
        try:
            output, errors = shell.communicate(timeout=_HANG_SECONDS)
        finally:
            # Unlike a kill, this lets torchrun end its workers.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)
    assert shell.returncode == 0, output + errors
    return output
