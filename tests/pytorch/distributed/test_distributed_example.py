"""The FSDP2 example runs by the manual's command, and resumes from what that saved."""

import contextlib
import io
import re
import runpy
import shlex
import sys

from pytorch.distributed.ranks import run_on_ranks
from pytorch.shell_commands import ROOT, command_for, output_of_shell

EXAMPLE = "train_with_fsdp2.py"
# torchrun's store listens on a fixed port of every interface, unless it finds one to share.
_TORCHRUN_ON_LOOPBACK = """
import socket, sys
from torch.distributed import TCPStore, run

listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
run.main([f"--master-port={port}", *sys.argv[1:]])
"""


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", output)}


def resume(folder, highest_loss):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(ROOT / "examples" / EXAMPLE))["train"](50, folder)
    assert "resumed after step 40" in printed.getvalue()
    assert losses(printed.getvalue()).keys() == {50}
    assert losses(printed.getvalue())[50] < highest_loss


def test_the_example_learns_and_resumes_at_another_world_size(tmp_path):
    torchrun, folder = tmp_path / "torchrun", tmp_path / "checkpoint"
    torchrun.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", _TORCHRUN_ON_LOOPBACK])} "$@"\n')
    torchrun.chmod(0o755)
    command = command_for(EXAMPLE).replace("build/fsdp2", shlex.quote(str(folder)))
    first = losses(output_of_shell(command, tmp_path, OMP_NUM_THREADS="1"))
    assert first[40] < first[1] / 2
    # Ten steps from fresh weights get no further than the first run's did.
    run_on_ranks(1, resume, folder=folder, highest_loss=first[10] / 2)
