"""Huge tensors, very many tensors, and costs that must not grow with either."""

import collections
import ctypes
import mmap
import os
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import fusestep as fs
from fusestep.kernels import NATIVE
from fusestep.testing import assert_same_bits, place
from fusestep.testing._floats import BF16, F32, values
from fusestep.testing._layouts import NAMED
from support.snapshots import refused

_TILE = 2**22  # bytes
_MAP_FIXED = 0x10


def lazy_zeros(count, dtype):
    """Takes memory only for the pages that are written."""
    return np.frombuffer(mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE), dtype)


def fold(array, file, spared):
    """Maps every whole tile of `array` onto `file`, except those that hold the `spared` elements."""
    call = ctypes.CDLL(None).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = (
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_long,
    )
    flags = mmap.MAP_SHARED | _MAP_FIXED | mmap.MAP_POPULATE
    for tile in set(range(array.nbytes // _TILE)) - {index * array.itemsize // _TILE for index in spared}:
        address = array.ctypes.data + tile * _TILE
        assert call(address, _TILE, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fileno(), 0) == address


def test_a_tensor_of_more_than_two_to_the_31_elements():
    count = 2**31 + 17
    marked = [0, 2**31 - 1, 2**31, count - 1]
    grad = lazy_zeros(count, BF16)
    grad[marked] = 1
    outputs = [lazy_zeros(count, F32) for _ in range(3)]
    # A step turns zeros into zeros, so the 24 GiB far from the marks can all be the same few pages.
    with open(os.memfd_create("zeros"), "r+b") as file:
        file.truncate(_TILE)
        for array in outputs:
            fold(array, file, marked)
        p, m, v = outputs
        assert fs.adamw_update(p, grad, m, v, step=1, clip_global_norm=1).grad_norm == 2
        assert not np.fromfile(file, np.uint8).any()

    small = [np.zeros(4, F32) for _ in range(3)]
    fs.adamw_update(small[0], np.ones(4, BF16), *small[1:], step=1, clip_global_norm=1)
    tile = _TILE // F32.itemsize
    for array, expected in zip(outputs, small, strict=True):
        assert_same_bits(array[marked], expected)
        assert np.count_nonzero(array[:tile]) + np.count_nonzero(array[2**31 - tile :]) == len(marked)


def test_strides_of_more_than_two_to_the_32_bytes():
    memory = lazy_zeros(2**31 + 64, F32)
    rows = np.lib.stride_tricks.as_strided(memory, (3, 5), (2**32 + 4, 4))
    twin, grad = np.zeros((3, 5), F32), values(np.random.default_rng(0), (3, 5), F32)
    for p in (rows, twin):
        fs.AdamW(p).step(grad)
    assert_same_bits(rows, twin)


def test_a_hundred_thousand_tensors_step_like_one():
    rng = np.random.default_rng(0)
    split, grad = (values(rng, (100_000, 3), F32) for _ in range(2))
    whole, order = split.copy(), rng.permutation(len(split))
    params = [split[i] for i in order]
    fs.AdamW(params).step([grad[i] for i in order])
    fs.AdamW(whole).step(grad)
    assert_same_bits(split, whole)
    with refused(ValueError, "[77777]", "[100000]", "overlap", unchanged=split):
        fs.clip_by_value_([*params, params[77_777][2:]], 0.1)


def operations(params, grads):
    """Each operation that a training loop repeats, over the given tensors."""
    opt = fs.AdamW(params, clip_global_norm=1, amsgrad=True)
    m, v, sums = ([np.zeros(p.shape, F32) for p in params] for _ in range(3))
    return {
        "step": lambda: opt.step(grads),
        "accumulated step": lambda: (opt.accumulate(grads), opt.step()),
        "adamw_update": lambda: fs.adamw_update(sums, grads, m, v, step=1, clip_value=1, clip_tensor_norm=1),
        "accumulate": lambda: fs.accumulate(sums, grads),
        "global_norm": lambda: fs.global_norm(grads),
        "clip": lambda: fs.clip_by_global_norm_(grads, 0.1),
        "cast": lambda: fs.cast(grads[0], F32, out=sums[0]),
    }


def peak_bytes(call):
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("layout", ["dense", "transposed", "strided", "misaligned"])
def test_nothing_is_allocated_that_grows_with_the_parameters(layout):
    def peaks(side):
        params, grads = ([place(np.ones((side, side), BF16), NAMED[layout])] for _ in range(2))
        return {name: peak_bytes(call) for name, call in operations(params, grads).items()}

    small, large = peaks(8), peaks(1500)
    # The header's limit on a row's workspace.
    assert {name: peak for name, peak in large.items() if peak > small[name] + 20 * 1024} == {}


class CountingLibrary:
    def __init__(self, library):
        self._library, self.calls = library, collections.Counter()

    def __getattr__(self, name):
        def counted(*arguments):
            self.calls[name] += 1
            return getattr(self._library, name)(*arguments)

        return counted


def python_calls(call):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        call()
    finally:
        sys.setprofile(None)
    return events.count("call")


@pytest.mark.parametrize("ones", [lambda n: np.ones(n, F32), torch.ones], ids=["numpy", "torch"])
def test_a_step_of_2000_tensors_makes_as_few_calls_as_one_of_two(monkeypatch, ones):
    library, counts = CountingLibrary(NATIVE._lib), []
    monkeypatch.setattr(NATIVE, "_lib", library)
    for count in (2, 2000):
        params, grads = ([ones(64) for _ in range(count)] for _ in range(2))
        step = operations(params, grads)["step"]
        step()
        library.calls.clear()
        counts.append(python_calls(step))
        assert 1 <= library.calls.total() <= 2
    assert counts[0] == counts[1]
