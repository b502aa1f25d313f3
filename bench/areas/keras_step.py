"""Keras's `apply` on the `clipped` workload, on each back end that is fused.

Keras chooses its back end on import, so each race has a process of its own.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from bench.targets import Target
from fusestep._bench.workloads import Shape, gpt2_shapes

TARGETS = {
    backend: Target(f"Keras on {name}, clipped, speed vs keras.optimizers.AdamW", "x", at_least=1.5)
    for backend, name in (("jax", "JAX"), ("torch", "PyTorch"))
}


def _speedup_on(backend: str, rounds: int, shapes: tuple[Shape, ...]) -> float:
    os.environ["KERAS_BACKEND"] = backend
    from bench.areas import keras_runners

    return keras_runners.speedup(rounds, shapes)


def measure(rounds: int, shapes: tuple[Shape, ...] = gpt2_shapes()) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return {backend: pool.submit(_speedup_on, backend, rounds, shapes).result() for backend in TARGETS}
