"""Keeps the hosts from reporting to their makers. Child processes inherit these settings."""

import os

os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="disabled",
    # libtpu would otherwise ask a cloud's metadata server which machine this is.
    TPU_SKIP_MDS_QUERY="1",
)
