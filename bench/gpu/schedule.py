"""Runs races in processes of their own. They compile side by side, which takes minutes, and then race alone.

A process for each also returns the memory that JAX would keep, and lets the others go on when one fails.
"""

import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

import torch

from bench.gpu.races import Race

CONTEXT_MEMORY = 800 * 2**20  # what a process takes of the GPU before it allocates anything
_COMPILING = ("compile", "optax")

# The races of one process.
Job = list[Race]


def _in_turn(jobs: Sequence[Job]) -> list[Job]:
    """Small jobs go first, and then those that hold memory, so that large races find the most free."""
    return sorted(jobs, key=lambda job: (job[-1].workload.elements, -job[-1].memory_while_waiting))


def _peak_memory(jobs: Sequence[Job]) -> int:
    peak = waiting = 0
    for job in reversed(_in_turn(jobs)):
        peak = max(peak, waiting + CONTEXT_MEMORY + max(race.memory_while_racing for race in job))
        waiting += CONTEXT_MEMORY + job[0].memory_while_waiting
    return peak


def waves(races: Sequence[Race], memory: int, processes: int) -> list[list[Job]]:
    """Packs the races into sets of processes that fit the machine together."""
    jobs = [[race] for race in races if race.rival in _COMPILING]
    eager = sorted(
        (race for race in races if race.rival not in _COMPILING), key=lambda race: race.workload.elements
    )
    packed: list[list[Job]] = []
    for job in [eager] * bool(eager) + sorted(jobs, key=lambda job: job[0].memory_while_waiting):
        roomy = (wave for wave in packed if len(wave) < processes and _peak_memory([*wave, job]) <= memory)
        if (wave := next(roomy, None)) is None:
            packed.append(wave := [])
        wave.append(job)
    return list(map(_in_turn, packed))


def _work(job: Job, rounds: int, parent: Connection) -> None:
    prepared = [race.prepare() for race in job]
    parent.send("ready")
    parent.recv()
    for run in prepared:
        parent.send(run(rounds))
        torch.cuda.empty_cache()


def run_races(races: Sequence[Race], rounds: int, memory: int) -> Iterator[tuple[Race, tuple[float, float]]]:
    """Yields the races that finish. A process that fails prints why, and its remaining races are left out."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # JAX never gives memory back. This is room for its own state and gradients, and leaves room for ours.
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name; JAX refuses both at once
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.6")
    spawn = multiprocessing.get_context("spawn")
    for wave in waves(races, memory, len(os.sched_getaffinity(0))):
        workers = []
        for job in wave:
            ours, theirs = spawn.Pipe()
            (process := spawn.Process(target=_work, args=(job, rounds, theirs))).start()
            theirs.close()
            workers.append((job, process, ours))
        for _, _, pipe in workers:
            pipe.poll(None)
        for job, process, pipe in workers:
            try:
                pipe.recv()
                pipe.send("go")
                for race in job:
                    yield race, pipe.recv()
            except EOFError:
                print(f"The process for {job[-1]} failed", file=sys.stderr)
            process.join()
