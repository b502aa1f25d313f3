"""Threads lose no write, and see each step whole."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusestep as fs
from support.children import output_of

# Large enough that NumPy and the kernels let other threads run meanwhile.
SIZE = 1 << 16


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def beside(background, foreground, rounds):
    """Calls `foreground` so many times, while another thread keeps calling `background`."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            background()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            for _ in range(rounds):
                foreground()
        finally:
            done.set()
        running.result()


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("use_locking", [False, True])
def test_every_write_arrives(dtype, use_locking):
    v, one = fs.Variable(np.zeros((2, SIZE // 2), dtype)), np.ones((2, SIZE // 2), dtype)

    def work(_):
        for _ in range(40):
            v.assign_add(one, use_locking)
            v.scatter_add(fs.IndexedSlices(one, [1, 0]), use_locking)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert np.unique(v).tolist() == [4 * 40 * 2]


def test_a_read_beside_a_step_is_a_snapshot():
    v, optimizer = fs.Variable(np.zeros(8 * SIZE, np.float32)), fs.AdamWeightDecay()
    optimizer.apply_gradients(pairs := [(np.ones(8 * SIZE, np.float32), v)])

    def read():
        for values in v.numpy(), v[::7], optimizer.get_slot(v, "v").value():
            assert values.min() == values.max()

    beside(lambda: optimizer.apply_gradients(pairs), read, 60)


def test_a_save_beside_an_assignment_holds_one_instant(tmp_path):
    v, twin = (fs.Variable(np.zeros(4 * SIZE, np.float32)) for _ in range(2))
    one = np.ones(4 * SIZE, np.float32)

    def save_and_load():
        fs.AdamWeightDecay().save(tmp_path / "state", [v])
        fs.AdamWeightDecay().load(tmp_path / "state", [twin])
        assert np.min(twin) == np.max(twin)

    beside(lambda: v.assign_add(one), save_and_load, 15)


def test_optimizers_that_list_shared_variables_in_opposite_orders_do_not_wait_for_each_other():
    pairs = [(1.0, fs.Variable(0.0)) for _ in range(8)]
    first, second = fs.AdamWeightDecay(), fs.AdamWeightDecay()
    beside(lambda: first.apply_gradients(pairs), lambda: second.apply_gradients(pairs[::-1]), 200)
    assert len({float(v) for _, v in pairs}) == 1 and second.iterations == 200


def test_a_child_forked_beside_a_writing_thread_gets_whole_values_and_free_locks():
    code = """
    import os, signal, threading, numpy as np
    v, one = fs.Variable(np.zeros(1 << 20, np.float32)), np.ones(1 << 20, np.float32)

    def write():
        while True:
            v.assign_add(one)

    threading.Thread(target=write, daemon=True).start()
    statuses = set()
    for _ in range(10):
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(int(np.ptp(v)))
        statuses.add(os.waitpid(child, 0)[1])
    print(statuses, flush=True)
    os._exit(0)
    """
    assert output_of(code) == "{0}"
