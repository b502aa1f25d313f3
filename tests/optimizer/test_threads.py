"""Python threads and forked processes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusestep as fs
from fusestep.testing._floats import BF16, F32, values
from support import backends
from support.children import output_of
from support.snapshots import snapshot

LARGE = 2**18  # enough for the pool to be used

on_each_pool = pytest.mark.parametrize("name", backends.COMPILED_NAMES)


def at_once(*jobs):
    start = threading.Barrier(len(jobs))

    def run(job):
        start.wait()
        return job()

    with backends.threads(2), ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run, jobs))


def model(seed=0, backend=None):
    rng = np.random.default_rng(seed)
    params, grads = ([values(rng, LARGE, F32), values(rng, 999, BF16)] for _ in range(2))
    return fs.AdamW(params, lambda t: 0.1 / (1 + t), clip_global_norm=1, backend=backend), params, grads


@pytest.mark.parametrize("method", ["step", "accumulate"])
def test_two_threads_on_one_optimizer_take_turns(method):
    (shared, params, grads), (alone, twins, _) = model(), model()

    def repeat(opt):
        for _ in range(40):
            getattr(opt, method)(grads)

    at_once(lambda: repeat(shared), lambda: repeat(shared))
    repeat(alone), repeat(alone)
    assert snapshot([shared, params]) == snapshot([alone, twins])


def test_a_reader_never_sees_half_a_step():
    opt, done = fs.AdamW(np.ones(LARGE, F32), betas=(0.99, 0.999)), threading.Event()

    def write():
        try:
            for _ in range(100):
                opt.step(np.ones(LARGE, F32))
        finally:
            done.set()

    def read():
        spreads = []
        while not (spreads and done.is_set()):
            spreads += [np.ptp(x) for x in (opt.master_weights(), opt.state_dict()["v/0"], *opt.moments())]
        return spreads

    assert not any(at_once(write, read)[1])


@on_each_pool
def test_different_optimizers_and_the_functions_run_at_once(name):
    def train(seed):
        opt, params, grads = model(seed, name)
        norms = [(opt.step(grads).grad_norm, fs.global_norm(params, backend=name)) for _ in range(20)]
        return norms, snapshot([opt, params])

    assert at_once(*[lambda seed=seed: train(seed) for seed in range(3)]) == list(map(train, range(3)))


@on_each_pool
def test_python_runs_while_a_kernel_does(name):
    p, grad = np.ones(2**22, F32), np.ones(2**22, F32)
    opt, done, seen = fs.AdamW(p, weight_decay=0, backend=name), threading.Event(), threading.Event()

    def watch():
        # Weights only fall, so the first is below the last, read later, only in the middle of a step.
        while not done.is_set():
            if p[0] < p[-1]:
                return seen.set()

    def train():
        try:
            while opt.steps < 1000 and not seen.is_set():
                opt.step(grad)
        finally:
            done.set()

    at_once(watch, train)
    assert seen.is_set()


@on_each_pool
@pytest.mark.parametrize("busy", [False, True], ids=["idle pool", "pool in use"])
def test_a_forked_child_steps_like_its_parent(name, busy):
    code = """
        import os, signal, sys, threading, zlib
        fs.set_num_threads(4)
        grad = np.linspace(-1, 1, 2**22, dtype=np.float32)
        opt = fs.AdamW(p := np.ones_like(grad), clip_global_norm=1, backend=sys.argv[2])
        opt.step(grad)
        started, done = threading.Event(), threading.Event()

        def keep_the_pool_busy():
            while sys.argv[1] == "True" and not done.is_set():
                fs.global_norm(grad, backend=sys.argv[2])
                started.set()
            started.set()

        threading.Thread(target=keep_the_pool_busy).start()
        started.wait()
        child = os.fork()
        signal.alarm(60)
        done.set()
        opt.step(grad)
        os.write(1, b"%d\\n" % zlib.crc32(p))
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
    """
    first, second = output_of(code, busy, name).split()
    assert first == second


def test_a_child_forked_during_another_threads_step_gets_an_error_and_not_a_hang():
    code = """
        import os, signal, threading
        inside, leave = threading.Event(), threading.Event()
        busy = fs.AdamW(np.ones(3), lr=lambda steps: inside.set() or leave.wait() * 1e-3)
        idle = fs.AdamW(np.ones(3))
        threading.Thread(target=busy.step, args=[np.ones(3)]).start()
        inside.wait()
        if child := os.fork():
            leave.set()
            os.waitpid(child, 0)
            print(busy.steps)
        else:
            signal.alarm(60)
            idle.step(np.ones(3))
            try:
                busy.steps
            except RuntimeError as error:
                print("forked" in str(error), idle.steps, flush=True)
            os._exit(0)
    """
    assert output_of(code).split() == ["True", "1", "1"]


@pytest.mark.parametrize("name", backends.COMPILED_NAMES)
def test_a_thread_with_a_small_stack_is_refused_before_it_could_overflow(name):
    """A sparse gradient and a strided parameter with a tail take the deepest ways through the library."""
    code = """
        import sys, threading
        table = fs.Variable(np.ones((40, 33), np.float16, order="F"), backend=sys.argv[1])
        opt = fs.AdamWeightDecay(amsgrad=True, global_clipnorm=1, backend=sys.argv[1])
        array = np.ones((40, 33), np.float16, order="F")
        lazy = fs.AdamW(array, lazy_rows=True, moment_bits=16, backend=sys.argv[1])
        rows = fs.IndexedSlices(np.ones((3, 66), np.float32)[:, ::2], [1, 1, 7])

        def work():
            try:
                opt.apply_gradients([(rows, table)])
                table.scatter_add(rows)
                lazy.step(rows)
                print("ran")
            except RuntimeError as error:
                print("refused" if "threading.stack_size" in str(error) else error)

        work()
        for kibibytes in range(48, 132, 4):
            threading.stack_size(kibibytes << 10)
            (thread := threading.Thread(target=work)).start()
            thread.join()
        print(int(opt.iterations))
    """
    *outcomes, steps = output_of(code, name).splitlines()
    assert (outcomes[1], outcomes[-1], set(outcomes)) == ("refused", "ran", {"refused", "ran"})
    assert int(steps) == outcomes.count("ran")
