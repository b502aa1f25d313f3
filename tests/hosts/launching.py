"""Runs a test on one or two loopback ranks, with the variables that torchrun would have set."""

import functools
import importlib
import os
from unittest import mock

import torch.distributed as dist

from pytorch.distributed import ranks

# Importing the hosts takes longer than the tests, so the ranks are forked from a process that has done it.
ranks.preload("tests.hosts.conftest", "transformers.trainer", "fusestep.transformers")


def _launched(module, name, arguments):
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with mock.patch.dict(
        os.environ, variables, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1", ACCELERATE_TORCH_DEVICE="cpu"
    ):
        function = getattr(importlib.import_module(module), name)
        getattr(function, "__wrapped__", function)(**arguments)


def launch(size, function, /, **arguments):
    ranks.run_on_ranks(
        size, _launched, module=function.__module__, name=function.__name__, arguments=arguments
    )


def launched_on(size):
    def decorate(test):
        return functools.wraps(test)(lambda **arguments: launch(size, test, **arguments))

    return decorate


def start_deepspeed():
    """Over the ranks' gloo group. DeepSpeed's own shared-memory transport takes a minute to compile."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return deepspeed
