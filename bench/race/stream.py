"""The ceiling: `stream.c` on flat buffers, with each pass tuned to this machine."""

import ctypes
import itertools
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from fusestep._bench.inputs import Array, StepInputs
from fusestep._bench.runner import Contender, Runner, is_large_without_autograd

_FLAGS = ["-O3", "-march=native", "-fopenmp"]
_LINE_BYTES = 64
_PAGE_BYTES = 4096
_ELEMENTS_PER_UNIT = 32
_PREFETCHES = [(0, 0), *itertools.product((256, 512, 1024, 2048, 4096, 8192), (3, 2, 0))]  # bytes, hint
_WAYS = (1, 2, 4)


class Walk(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in ("units", "threads", "ways", "prefetch_bytes", "prefetch_hint", "bypass_cache")
    )


_Key = tuple[str, int, int]


def _compile() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "stream.so")
        compiler = shlex.split(os.environ.get("CC", "cc"))
        source = Path(__file__).with_suffix(".c")
        command = [*compiler, *_FLAGS, "-shared", "-fPIC", str(source), "-o", str(library)]
        build = subprocess.run(command, capture_output=True, text=True, check=False)
        if build.returncode:
            raise RuntimeError(f"stream.c did not compile: {build.stderr.strip()}")
        return ctypes.CDLL(str(library))


def _address(buffer: Array) -> ctypes.c_void_p:
    return ctypes.c_void_p(buffer.ctypes.data)


class StreamStep(Runner):
    def __init__(
        self, library: ctypes.CDLL, threads: int, states: int, walks: dict[_Key, Walk], inputs: StepInputs
    ) -> None:
        """`walks` keeps each pass's best walk from one workload to the next."""
        self._library = library
        self._threads = threads
        self._workload = workload = inputs.workload
        chunk = ctypes.c_size_t.in_dll(library, "stream_units_per_chunk").value
        self._units = -(-workload.elements // (chunk * _ELEMENTS_PER_UNIT)) * chunk
        self._grad_lines = 1 if workload.mixed else 2
        self.state = [self._ones(lines_per_unit=2, slot=slot) for slot in range(1, 2 + states)]
        self.sums = self._ones(lines_per_unit=2, slot=4) if workload.micro_batches > 1 else None
        self.micro_batches: list[Array] = []

        self._walks = walks
        self.prepare()
        for name, run in self._passes():
            if self._key(name) not in walks:
                walks[self._key(name)] = self._fastest_walk(name, run)
        self.variants = ("; ".join(dict.fromkeys(self._describe(name) for name, _ in self._passes())),)
        self.release()

    def prepare(self) -> None:
        count = self._workload.micro_batches
        self.micro_batches = [self._ones(self._grad_lines, slot=0) for _ in range(count)]

    def run(self) -> None:
        for name, run in self._passes():
            run(self._walks[self._key(name)])

    def release(self) -> None:
        self.micro_batches = []

    def _key(self, name: str) -> _Key:
        reads_sums = name == "update" and self.sums is not None
        return name, self._units, 2 if reads_sums else self._grad_lines

    def _describe(self, name: str) -> str:
        walk = self._walks[self._key(name)]
        prefetch = (
            f"{walk.prefetch_bytes} B, hint {walk.prefetch_hint}" if walk.prefetch_bytes else "no prefetch"
        )
        return f"{name}: {walk.ways} ways, {prefetch}" + (", streamed" if walk.bypass_cache else "")

    def _ones(self, lines_per_unit: int, slot: int) -> Array:
        """Allocate through NumPy, for its huge pages; slots start in different cache sets."""
        size = self._units * lines_per_unit * _LINE_BYTES
        memory = np.empty(size + 2 * _PAGE_BYTES, np.uint8)
        start = -memory.ctypes.data % _PAGE_BYTES + slot * 11 * _LINE_BYTES
        buffer = memory[start : start + size].view(np.uint32)
        buffer.fill(1)
        return buffer

    def _passes(self) -> list[tuple[str, Callable[[Walk], object]]]:
        def bind(name: str, *arguments: object) -> tuple[str, Callable[[Walk], object]]:
            return name, lambda walk: getattr(self._library, f"stream_{name}")(walk, *arguments)

        first, *later = map(_address, self.micro_batches)
        state = [*map(_address, self.state), None][:3]
        if self.sums is not None:
            sums = _address(self.sums)
            additions = [bind("accumulate", grads, sums) for grads in later]
            update = bind("update", sums, ctypes.c_size_t(2), *state)
            return [bind("overwrite", first, sums), *additions, update]
        lines = ctypes.c_size_t(self._grad_lines)
        norm = [bind("read", first, lines)] if self._workload.clipped else []
        return [*norm, bind("update", first, lines, *state)]

    def _fastest_walk(self, name: str, run: Callable[[Walk], object]) -> Walk:
        def seconds(walk: Walk) -> float:
            start = time.perf_counter()
            run(walk)
            return time.perf_counter() - start

        choices = itertools.product(_WAYS, _PREFETCHES, (0, 1) if name == "overwrite" else (0,))
        trials: list[tuple[Walk, list[float]]] = [
            (Walk(self._units, self._threads, ways, *prefetch, bypass), [])
            for ways, prefetch, bypass in choices
        ]
        # Each round drops the slower half, so that the time goes to telling the best walks apart.
        while len(trials) > 1:
            for walk, times in trials:
                times.append(seconds(walk))
            trials = sorted(trials, key=lambda trial: statistics.median(trial[1]))[: (len(trials) + 1) // 2]
        return trials[0][0]


def load(threads: int, states: int = 2) -> Contender:
    runner = partial(StreamStep, _compile(), threads, states, {})
    return Contender("ceiling", f"({' '.join(_FLAGS)})", runner, runs=is_large_without_autograd)
