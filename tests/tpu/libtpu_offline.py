"""Importing this keeps libtpu off the network and off any TPU, so that it only compiles.

`make check-tpu` also installs it into libtpu's environment, where every interpreter imports it at start-up.
"""

import os

SETTINGS = {
    # Otherwise libtpu asks a cloud metadata address which machine it is on.
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    "TPU_LOG_DIR": "disabled",
    # These two only silence errors.
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    # Otherwise a second process that loads it aborts.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}

os.environ.update(SETTINGS)
