"""Gloo processes on loopback, which stay up for the whole run and are replaced after a failure."""

import atexit
import datetime
import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback

import torch
import torch.distributed as dist

_HANG_SECONDS = 360
# A rank that waits for a collective gives up sooner, so that its traceback says where.
_COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=180)

# Importing these takes longer than most tests, so it is done once, and the ranks are forked from there.
_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = [
    "pytest",
    "fusestep.testing",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.tensor.debug",
    "torch.distributed.tensor.parallel",
]


def preload(*modules):
    """It has an effect only before the first ranks start."""
    _PRELOADED.extend(modules)
    _CONTEXT.set_forkserver_preload(_PRELOADED)


preload()


def _serve(rank, size, store_path, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(store_path, size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT)
    while True:
        module, name, arguments = pipe.recv()
        try:
            function = getattr(importlib.import_module(module), name)
            getattr(function, "__wrapped__", function)(**arguments)
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)


class _World:
    def __init__(self, size):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            arguments = rank, size, os.path.join(self._folder.name, "store"), theirs
            process = _CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, function, arguments):
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        busy = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        while busy:
            ready = multiprocessing.connection.wait(busy, _HANG_SECONDS)
            if not ready:
                raise TimeoutError(f"ranks {list(busy.values())} hang")
            for pipe in ready:
                rank = busy.pop(pipe)
                if failure := pipe.recv():
                    raise AssertionError(f"on rank {rank}:\n{failure}")

    def stop(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join(_HANG_SECONDS)
            pipe.close()
        self._folder.cleanup()


_worlds = {}


def run_on_ranks(size, function, /, **arguments):
    """Calls a module's function on every rank of a world, and fails if any of them does."""
    if size not in _worlds:
        _worlds[size] = _World(size)
    try:
        _worlds[size].run(function, arguments)
    except BaseException:
        # The other ranks may be stuck in a collective.
        _worlds.pop(size).stop()
        raise


def on_ranks(size):
    """Makes a test's body run on every rank."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            run_on_ranks(size, test, **arguments)

        return launch

    return decorate


@atexit.register
def _stop_ranks():
    while _worlds:
        _worlds.popitem()[1].stop()
