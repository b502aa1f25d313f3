"""The FSDP2 example runs under torchrun."""

import os
import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_with_fsdp2.py"
LOOPBACK = "127.0.0.1"
_HANG_SECONDS = 120

# torchrun's store listens on every interface, unless it finds one on its port to share.
_TORCHRUN = f"""
import socket, sys
from torch.distributed import TCPStore, run

listener = socket.create_server(("{LOOPBACK}", 0))
port = listener.getsockname()[1]
store = TCPStore("{LOOPBACK}", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
run.main([f"--master-port={{port}}", *sys.argv[1:]])
"""


def torchrun(processes, *arguments):
    options = f"--nproc-per-node={processes}", f"--master-addr={LOOPBACK}", f"--local-addr={LOOPBACK}"
    with subprocess.Popen(
        [sys.executable, "-c", _TORCHRUN, *options, EXAMPLE, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as launcher:
        try:
            output, errors = launcher.communicate(timeout=_HANG_SECONDS)
        finally:
            # Unlike a kill, this lets torchrun end its workers.
            launcher.terminate()
    assert launcher.returncode == 0, output + errors
    return output


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", output)}


def test_the_example_learns_and_resumes_at_another_world_size(tmp_path):
    first = losses(torchrun(2, "--steps=40", f"--checkpoint={tmp_path}"))
    assert first[40] < first[1] / 2

    output = torchrun(1, "--steps=50", f"--checkpoint={tmp_path}")
    assert "resumed after step 40" in output
    assert losses(output).keys() == {50}
    # Ten steps from fresh weights get no further than the first run's did.
    assert losses(output)[50] < first[10] / 2
