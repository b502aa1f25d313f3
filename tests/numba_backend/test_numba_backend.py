"""What is peculiar to the Numba back end: its table of loops, its compiler and its cache."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import fusestep as fs
from fusestep import _arrays, kernels
from fusestep._engine.engine import Engine
from fusestep.kernels.library import constant
from fusestep.kernels.numba import compiling
from fusestep.kernels.numba.backend import NumbaBackend
from fusestep.testing import assert_same_bits
from fusestep.testing._floats import BF16, F16, F32, F64, values
from fusestep.torch import _threads
from support import backends
from support.children import output_of, python
from support.installs import copy_of_the_package

# Prints whether the smallest call there is had to compile its loop.
COUNT_COMPILATIONS = """
    from numba.core import event
    with event.install_recorder("numba:run_pass") as passes:
        assert fs.global_norm(np.ones(4), backend="numba") == 2
    print(len(passes.buffer) > 0)
"""


def compiles(**variables):
    return output_of(COUNT_COMPILATIONS, **variables) == "True"


def test_the_cache_serves_until_any_source_changes_or_a_file_is_cut_short(tmp_path):
    variables = copy_of_the_package(tmp_path, without="*.nb?") | {"NUMBA_CACHE_DIR": ""}
    folder = tmp_path / "fusestep" / "kernels" / "numba"
    assert [compiles(**variables), compiles(**variables)] == [True, False]
    (index,) = folder.glob("__pycache__/*.nbi")
    index.write_bytes(index.read_bytes()[:40])
    assert compiles(**variables)
    index.unlink()
    assert [compiles(**variables), compiles(**variables)] == [True, False]
    for source in (folder / "loops" / "frames.py", folder.parent / "_ffi.py"):
        with source.open("a") as file:
            file.write("# An edit in another file than the function's own.\n")
        assert compiles(**variables)


def test_a_read_only_install_caches_at_home_or_else_not_at_all(tmp_path):
    """Files stand where the folders would be made, which stops root too."""
    variables = copy_of_the_package(tmp_path, without="__pycache__") | {"NUMBA_CACHE_DIR": ""}
    (blocked := tmp_path / "fusestep" / "kernels" / "numba" / "__pycache__").touch()
    at_home, nowhere = (
        variables | {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache")}
        for home in (tmp_path, blocked)
    )
    assert [compiles(**at_home), compiles(**at_home), compiles(**nowhere)] == [True, False, True]


def test_a_processor_without_half_conversions_gets_the_same_bits(tmp_path):
    code = """
        from fusestep.kernels.numba.vectors import formats
        assert not formats._converts_halves() or __import__("platform").machine() != "x86_64"

        def matches_c(x, dtype):
            ours, theirs = fs.cast(x, dtype, backend="numba"), fs.cast(x, dtype)
            bits = f"u{ours.itemsize}"
            return ((ours.view(bits) == theirs.view(bits)) | (np.isnan(ours) & np.isnan(theirs))).all()

        halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
        # Every exponent, with each half, each tie and the neighbours of those.
        singles = (np.arange(2**20, dtype=np.uint32)[:, None] << 12) + np.array([0, 1, 0xFFF], np.uint32)
        print(matches_c(halves, np.float32))
        print(matches_c(singles.ravel().view(np.float32), np.float16))
    """
    assert output_of(code, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path)).split() == ["True"] * 2


def test_a_fork_while_another_thread_compiles_leaves_the_child_able_to_compile(tmp_path):
    code = """
        import os, signal, threading, time
        from numba.core import event
        compiling_now = threading.Event()

        class Dawdle(event.Listener):
            def on_start(self, _):
                if not compiling_now.is_set():
                    compiling_now.set()
                    time.sleep(0.5)

            def on_end(self, _):
                pass

        event.register("numba:run_pass", Dawdle())
        threading.Thread(target=lambda: fs.global_norm(np.ones(4), backend="numba")).start()
        compiling_now.wait()
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        else:
            signal.alarm(60)
            os._exit(fs.global_norm(np.ones(4, np.float32), backend="numba") != 2)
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


def test_every_kind_of_kernel_but_zeroing_is_a_loop_of_numbas(monkeypatch):
    """The same bits from both back ends would prove nothing if C's kernels ran for both."""
    monkeypatch.setattr(kernels, "_numba_backend", mock.Mock(return_value=(backend := NumbaBackend())))
    x, options = np.ones((2, 40), F32), {"backend": "numba"}
    fs.AdamW(x, clip_global_norm=1.0, **options).step(+x)
    (compact := fs.AdamW(x, moment_bits=8, **options)).step(+x)
    compact.moments()
    fs.accumulate(x, +x, **options)
    fs.clip_by_value_(x, 1.0, **options)
    fs.cast(x, F16, **options)
    Engine("numba").scatter(_arrays.read("x", x), np.array([1, 0]), _arrays.read("y", +x), "add")
    assert {key % 16 for key in backend._table.addresses} == set(range(constant("FS_ZERO")))


def test_an_interrupt_while_a_later_loop_compiles_leaves_the_step_untaken(monkeypatch):
    monkeypatch.setattr(kernels, "_numba_backend", mock.Mock(return_value=NumbaBackend()))
    params, twins = ([np.ones(40, dtype) for dtype in (F32, F64)] for _ in range(2))
    grads, address_of = [x / 3 for x in params], compiling.address_of

    def interrupted(loop):
        if loop.name.startswith("adamw") and not loop.single:
            raise KeyboardInterrupt
        return address_of(loop)

    optimizer = fs.AdamW(params, clip_global_norm=1.0, backend="numba")
    with mock.patch.object(compiling, "address_of", interrupted), pytest.raises(KeyboardInterrupt):
        optimizer.step(grads)
    assert all((x == 1).all() for x in params)
    optimizer.step(grads)
    fs.AdamW(twins, clip_global_norm=1.0).step(grads)
    for x, twin in zip(params, twins, strict=True):
        assert_same_bits(x, twin)


def test_threads_that_meet_new_loops_at_once_all_get_theirs(monkeypatch):
    monkeypatch.setattr(kernels, "_numba_backend", mock.Mock(return_value=NumbaBackend()))
    tensors = [np.full(2**18, 0.5, dtype) for dtype in (F16, BF16, F32, F64) * 4]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda x: fs.global_norm(x, backend="numba"), tensors)) == [256] * len(tensors)


def test_numba_without_its_jit_is_refused_by_name():
    child = python("-c", "import fusestep; fusestep.global_norm([], backend='numba')", NUMBA_DISABLE_JIT="1")
    assert "backend 'numba' is unavailable: NUMBA_DISABLE_JIT is set" in child.stderr
