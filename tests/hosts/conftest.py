"""Keeps the hosts from reporting to their makers. Child processes inherit these settings."""

import os
import sys

os.environ.update(
    DO_NOT_TRACK="1",
    DS_ACCELERATOR="cpu",
    GLOO_SOCKET_IFNAME="lo",
    # Hub kernels are further downloads.
    USE_HUB_KERNELS="NO",
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="disabled",
    # libtpu would otherwise ask a cloud's metadata server which machine this is.
    TPU_SKIP_MDS_QUERY="1",
)
# transformers looks for an optional package of this name, and would find the repository's folder.
sys.modules["kernels"] = None
