"""Private: a pool of threads that live in compiled code, behind a fusestep_parallel_for.

Numba's own threading layers kill a forked child or abort under two callers, and with Python's threads an
interrupt could leave a call while its workers still write. Concurrent callers share the workers.
"""

import ctypes
import os
import signal
import sys
import threading

from ..protocol import Refusal, Status
from .compiling import compiled, helper
from .memory import call, fetch_add, libc, peek, record_at, stack_for
from .records import fields

_SPINS = 200  # about 0.1 ms: enough to stay awake from a step's measure to its apply
_OPAQUE_WORDS = 32  # room for any system's mutex, condition or signal set
_BLOCK_SIGNALS = int(signal.SIG_BLOCK)


class _Region(ctypes.Structure):
    """One caller's work. `helpers` are the workers inside, and `seats` are for more."""

    _fields_ = fields("next_task helpers seats tasks run work next")


class _Shared(ctypes.Structure):
    _fields_ = fields("free_seats open lock posted helper_left signals")


class _Crew(ctypes.Structure):
    """What a caller passes as its `pool`."""

    _fields_ = fields("shared seats")


_region_at, _shared_at, _crew_at = map(record_at, (_Region, _Shared, _Crew))
_new_region = stack_for(_Region)
_NEXT_TASK, _HELPERS, _FREE_SEATS = (
    _Region.next_task.offset,
    _Region.helpers.offset,
    _Shared.free_seats.offset,
)
_lock, _unlock = libc("pthread_mutex_lock"), libc("pthread_mutex_unlock")
_wait, _wake_one, _wake_all = (libc(f"pthread_cond_{verb}") for verb in ("wait", "signal", "broadcast"))
_set_signals, _yield = libc("pthread_sigmask"), libc("sched_yield")


@helper
def _drain(address: int) -> None:
    region, task = _region_at(address, 0), fetch_add(address + _NEXT_TASK, 1)
    while task < region.tasks:
        call(region.run, region.work, task)
        task = fetch_add(address + _NEXT_TASK, 1)


def _serve(shared_address: int) -> None:
    shared = _shared_at(shared_address, 0)
    _set_signals(_BLOCK_SIGNALS, shared.signals, 0)
    while shared.lock:
        spins = _SPINS
        while spins and not peek(shared_address + _FREE_SEATS):
            _yield()
            spins -= 1
        _lock(shared.lock)
        while not shared.free_seats:
            _wait(shared.posted, shared.lock)
        address = shared.open
        while not _region_at(address, 0).seats:
            address = _region_at(address, 0).next
        _region_at(address, 0).seats -= 1
        fetch_add(address + _HELPERS, 1)
        fetch_add(shared_address + _FREE_SEATS, -1)
        _unlock(shared.lock)
        _drain(address)
        _lock(shared.lock)
        if fetch_add(address + _HELPERS, -1) == 1:
            _wake_all(shared.helper_left)
        _unlock(shared.lock)


def _parallel_for(crew_address: int, tasks: int, run: int, work: int) -> None:
    crew, address = _crew_at(crew_address, 0), _new_region()
    shared, region = _shared_at(crew.shared, 0), _region_at(address, 0)
    region.next_task = region.helpers = 0
    region.seats, region.tasks, region.run, region.work = crew.seats, tasks, run, work
    _lock(shared.lock)
    region.next, shared.open = shared.open, address
    fetch_add(crew.shared + _FREE_SEATS, crew.seats)
    _unlock(shared.lock)
    for _ in range(crew.seats):
        _wake_one(shared.posted)

    _drain(address)

    # Closing the region first means that a worker who is slow to wake is not waited for.
    _lock(shared.lock)
    if shared.open == address:
        shared.open = region.next
    else:
        before = _region_at(shared.open, 0)
        while before.next != address:
            before = _region_at(before.next, 0)
        before.next = region.next
    fetch_add(crew.shared + _FREE_SEATS, -region.seats)
    _unlock(shared.lock)
    spins = _SPINS
    while spins and peek(address + _HELPERS):
        _yield()
        spins -= 1
    _lock(shared.lock)
    while region.helpers:
        _wait(shared.helper_left, shared.lock)
    _unlock(shared.lock)


class _Pool:
    def __init__(self) -> None:
        self._libc = library = ctypes.CDLL(None)
        library.calloc.restype = ctypes.c_void_p
        self._starting = threading.Lock()
        self._workers: list[ctypes.c_void_p] = []
        self._steered: tuple[set[int], int] = set(), 0
        # Never freed, as the workers outlive the interpreter.
        self._shared, lock, posted, helper_left, signals = (
            ctypes.c_void_p(library.calloc(_OPAQUE_WORDS, 8)) for _ in range(5)
        )
        library.pthread_mutex_init(lock, None)
        library.pthread_cond_init(posted, None)
        library.pthread_cond_init(helper_left, None)
        # Signals belong to the host's threads. Faults stay open, so that its crash handler still sees them.
        library.sigfillset(signals)
        library.sigdelset(signals, signal.SIGSEGV)
        library.sigdelset(signals, signal.SIGBUS)
        shared = _Shared.from_address(self._shared.value or 0)
        shared.lock, shared.posted = lock.value, posted.value
        shared.helper_left, shared.signals = helper_left.value, signals.value

    def _keep_workers_off_this_cpu(self) -> None:
        """Linux tends to wake a thread on the waker's core, and may be slow to move it."""
        others = os.sched_getaffinity(0) - {self._libc.sched_getcpu()}
        if not others or self._steered == (others, len(self._workers)):
            return
        self._steered = others, len(self._workers)
        mask = sum(1 << cpu for cpu in others).to_bytes(8 * (max(others) // 64 + 1), "little")
        for worker in self._workers:
            self._libc.pthread_setaffinity_np(worker, ctypes.c_size_t(len(mask)), mask)

    def reserve(self, threads: int) -> _Crew:
        serve = ctypes.c_void_p(compiled(_serve).address)
        with self._starting:
            while len(self._workers) < threads - 1:
                worker = ctypes.c_void_p()
                if self._libc.pthread_create(ctypes.byref(worker), None, serve, self._shared):
                    raise Refusal(Status.THREADS_FAILED, "num_threads", -1, "", -1, 0)
                self._workers.append(worker)
            if sys.platform == "linux":
                self._keep_workers_off_this_cpu()
        return _Crew(self._shared.value, threads - 1)


_pool = _Pool()


def _forget_workers() -> None:
    """A child has none of the threads, and perhaps a lock that one of them held."""
    global _pool
    _pool = _Pool()


os.register_at_fork(after_in_child=_forget_workers)


def reserve(threads: int) -> tuple[int, ctypes.Structure]:
    """Starts enough workers, and returns a fusestep_parallel_for and the `pool` to give it."""
    return compiled(_parallel_for).address, _pool.reserve(threads)
