"""Times runners against each other on a machine whose speed drifts."""

import gc
import random
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fusestep._bench.runner import Runner

PAUSE_SECONDS = 0.03  # OpenMP workers spin for about 10 ms after their work, and would slow the next runner
_TRIALS_PER_VARIANT = 3


class Timing(NamedTuple):
    """Seconds for one run."""

    p20: float
    median: float
    p80: float


def _time_once(runner: Runner, pause: float) -> float:
    runner.prepare()
    gc.disable()
    try:
        if pause:
            time.sleep(pause)
        start = time.perf_counter()
        runner.run()
        return time.perf_counter() - start
    finally:
        gc.enable()
        runner.release()


def _warm_up(runner: Runner, pause: float) -> None:
    """Let the runner compile and touch its memory, and leave it on its fastest variant."""
    runner.variant = runner.variants[0]
    _time_once(runner, 0.0)
    trials = []
    for variant in runner.variants * (_TRIALS_PER_VARIANT if len(runner.variants) > 1 else 1):
        runner.variant = variant
        trials.append((_time_once(runner, pause), variant))
    runner.variant = min(trials)[1]


def time_interleaved(
    runners: Mapping[str, Runner], rounds: int, pause: float = PAUSE_SECONDS
) -> dict[str, Timing]:
    """Run each runner once a round, in a new order each time, so that drift falls on all alike."""
    for runner in runners.values():
        _warm_up(runner, pause)
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    rng = random.Random(0)
    for _ in range(rounds):
        for name in rng.sample(list(runners), len(runners)):
            seconds[name].append(_time_once(runners[name], pause))
    return {name: Timing(*np.percentile(samples, [20, 50, 80]).tolist()) for name, samples in seconds.items()}
