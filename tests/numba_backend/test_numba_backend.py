"""What is peculiar to the Numba back end: its cache, its compiler and its threads."""

import numpy as np
import pytest
import torch

import fusestep as fs
from fusestep import _arrays
from fusestep._engine.engine import Engine
from fusestep.testing import assert_same_bits
from fusestep.testing._floats import BF16, F16, F32, values
from fusestep.torch import _threads
from support import backends
from support.children import output_of
from support.installs import copy_of_the_package

# Prints how many functions had to be compiled for the smallest call there is.
COUNT_COMPILATIONS = """
    from numba.core import event
    from fusestep.kernels.numba_backend import calls, compiling
    with event.install_recorder("numba:run_pass") as passes:
        compiling.compiled(calls.enter)
    print(len(passes.buffer) > 0)
"""


def compiles(**variables):
    return output_of(COUNT_COMPILATIONS, **variables) == "True"


def test_the_cache_serves_until_any_source_changes_or_it_is_damaged(tmp_path):
    variables = copy_of_the_package(tmp_path, without="*.nb?") | {"NUMBA_CACHE_DIR": ""}
    folder = tmp_path / "fusestep" / "kernels" / "numba_backend"
    assert [compiles(**variables), compiles(**variables)] == [True, False]
    (index,) = folder.glob("__pycache__/*.nbi")
    index.write_bytes(index.read_bytes()[:40])
    assert compiles(**variables)
    index.unlink()
    assert [compiles(**variables), compiles(**variables)] == [True, False]
    with (folder / "memory.py").open("a") as source:
        source.write("# An edit in another file than the function's own.\n")
    assert compiles(**variables)


def test_a_read_only_install_caches_at_home_or_else_not_at_all(tmp_path):
    """Files stand where the folders would be made, which stops root too."""
    variables = copy_of_the_package(tmp_path, without="__pycache__") | {"NUMBA_CACHE_DIR": ""}
    (blocked := tmp_path / "fusestep" / "kernels" / "numba_backend" / "__pycache__").touch()
    at_home, nowhere = (
        variables | {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache")}
        for home in (tmp_path, blocked)
    )
    assert [compiles(**at_home), compiles(**at_home), compiles(**nowhere)] == [True, False, True]


def test_a_processor_without_half_conversions_gets_the_same_bits(tmp_path):
    code = """
        import ctypes
        from fusestep.kernels.numba_backend import formats, loops, records
        from fusestep.kernels.tables import FLOAT16, FLOAT32
        assert not formats._converts_halves() or __import__("platform").machine() != "x86_64"

        def matches_c(x, dtype, *codes):
            # The bare loop, since the rest would take seconds to compile for another processor.
            ours, theirs = np.empty(len(x), dtype), fs.cast(x, dtype)
            arrays = np.array([x.ctypes.data, ours.ctypes.data])
            span = records.Span(length=len(x), arrays=arrays.ctypes.data)
            address = loops.address_of_loop(loops.cast, *codes, 0, 0)
            loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address)
            loop(ctypes.addressof(span), None)
            bits = f"u{ours.itemsize}"
            return ((ours.view(bits) == theirs.view(bits)) | (np.isnan(ours) & np.isnan(theirs))).all()

        halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
        # Every exponent, with each half, each tie and the neighbours of those.
        singles = (np.arange(2**20, dtype=np.uint32)[:, None] << 12) + np.array([0, 1, 0xFFF], np.uint32)
        print(matches_c(halves, np.float32, FLOAT16, FLOAT32))
        print(matches_c(singles.ravel().view(np.float32), np.float16, FLOAT32, FLOAT16))
    """
    assert output_of(code, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path)).split() == ["True"] * 2


def test_a_fork_while_another_thread_compiles_leaves_the_child_able_to_compile(tmp_path):
    code = """
        import os, signal, threading, time
        from numba.core import event
        from fusestep.kernels.numba_backend import calls, compiling, walk
        compiling_now = threading.Event()

        class Dawdle(event.Listener):
            def on_start(self, _):
                if not compiling_now.is_set():
                    compiling_now.set()
                    time.sleep(0.5)

            def on_end(self, _):
                pass

        event.register("numba:run_pass", Dawdle())
        threading.Thread(target=compiling.compiled, args=[calls.enter]).start()
        compiling_now.wait()
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        else:
            signal.alarm(60)
            os._exit(not compiling.compiled(walk.run_task).address)
    """
    assert output_of(code, NUMBA_CACHE_DIR=str(tmp_path)) == "0"


def test_a_hosts_threads_serve_in_their_own_floating_point_mode():
    x = values(np.random.default_rng(0), 2**19, F32) * F32.type(1e-40)
    expected, engine = x * F32.type(0.3), Engine("numba")
    engine.use_threads(_threads.current()._replace(num_threads=4))
    assert torch.set_flush_denormal(True)
    try:
        engine.scale(_arrays.read("x", x), 0.3)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(x, expected)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_outputs_that_stream_past_the_cache_have_the_same_bits(dtype):
    x, out = np.linspace(-3, 3, 2**23 + 5, dtype=F32), np.empty(2**23 + 8, dtype)
    for offset in (0, 3):
        with backends.threads(2):
            actual = fs.cast(x, dtype, out=out[offset : offset + len(x)], backend="numba")
        assert_same_bits(actual, fs.cast(x, dtype))


def test_a_tensor_past_two_to_the_31_is_cut_into_the_chunks_of_c():
    row = values(np.random.default_rng(0), 1031, F32)
    x = np.broadcast_to(row, (2**21 + 1, len(row)))
    assert fs.global_norm(x, backend="numba") == fs.global_norm(x, backend="c")
