"""What the tests of fusestep.distribute share."""

import contextlib
import functools

import jax
import numpy as np

import fusestep as fs
from fusestep.distribute._arguments import Arguments
from fusestep.distribute._lowering import TracedFunction
from support import snapshots


@functools.cache
def mirrored(replicas=2, use_var_policy=False):
    return fs.distribute.MirroredStrategy(jax.devices()[:replicas], use_var_policy=use_var_policy)


def variable(strategy, value, **options):
    with strategy.scope():
        return fs.Variable(value, **options)


def each(strategy, value):
    """The replicas' arrays, as rows of one."""
    return np.stack([np.asarray(share) for share in strategy.local_results(value)])


def first(strategy, function, *args):
    """The first replica's result of a run."""
    return each(strategy, strategy.run(function, args))[0].tolist()


def traced(strategy, function, *args):
    """The program of `strategy.function`, for inspection."""
    return TracedFunction(strategy._placement, function, Arguments(strategy._devices, args, {}), is_kept=True)


def copies(strategy, variables):
    return [each(strategy, v).tobytes() for v in variables]


@contextlib.contextmanager
def refused(error, *fragments, strategy, unchanged):
    """The block must raise, and change no copy of these variables."""
    before = copies(strategy, unchanged)
    with snapshots.refused(error, *fragments):
        yield
    assert copies(strategy, unchanged) == before


@contextlib.contextmanager
def compilations():
    """Gives a list that gets an entry for each program that XLA compiles."""
    found = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            found.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
