"""Streams and graphs."""

import numpy as np
import pytest

import fusestep as fs
from fusestep._arrays import device_of
from fusestep.testing._floats import F32

LENGTH = 20_001  # two blocks, and a tail


def test_a_step_is_ordered_on_the_current_stream(streaming_gpu):
    gpu = streaming_gpu
    param, grad = gpu.ones(LENGTH), gpu.ones(LENGTH)
    opt = fs.AdamW(param, weight_decay=0, clip_global_norm=np.inf)
    opt.step(grad), gpu.fill(grad, 1)  # loading a kernel may wait, and CuPy fills zeros without one
    # On a real GPU the stream is kept busy, so a step on another would see the old gradient.
    with gpu.other_stream(), gpu.never_waiting():
        gpu.fill(grad, 2)
        result = opt.step(grad)
        gpu.fill(grad, 3)
    assert result.grad_norm == np.sqrt(4 * LENGTH)


@pytest.mark.parametrize("read", [fs.AdamW.master_weights, fs.AdamW.moments], ids=lambda read: read.__name__)
def test_copies_of_the_state_wait_for_a_step_on_another_stream(streaming_gpu, read):
    gpu = streaming_gpu
    opt, grad, expected = fs.AdamW(gpu.ones(9)), gpu.ones(9), fs.AdamW(np.ones(9, F32))
    opt.step(grad), read(opt)  # loading a kernel may wait
    with gpu.other_stream(), gpu.never_waiting():
        opt.step(grad)
    expected.step(np.ones(9, F32)), expected.step(np.ones(9, F32))
    assert np.array_equal(read(opt), read(expected))


def test_a_sample_s_pinned_memory_outlives_its_copy(emulated):
    array = emulated.ones(4)
    fetch = device_of(array).download_later(array)
    assert fetch() is None and emulated.cupy.waits == 0
    del fetch
    assert emulated.cupy.waits == 1


def test_a_graph_replays_with_a_changing_rate(gpu):
    param, grad, lr = gpu.ones(LENGTH), gpu.ones(LENGTH), gpu.put(np.float32(9))
    expected = fs.AdamW(weights := np.ones(LENGTH, F32), clip_global_norm=1.0)
    opt = fs.AdamW(param, lr, clip_global_norm=1.0)
    result, replay = gpu.capture(lambda: opt.step(grad))
    for rate, value in [(1e-3, 1), (0, 2), (5e-4, np.inf), (5e-4, 3)]:
        gpu.fill(lr, rate), gpu.fill(grad, value), replay()
        fs.global_norm(gpu.ones(5))  # must not take the graph's table
        expected.lr = rate
        assert repr(result) == repr(expected.step(np.full(LENGTH, value, F32)))
    assert opt.steps == 3 and np.array_equal(gpu.get(param), weights)


def test_a_replay_uses_a_bad_rate_rather_than_skip_in_silence(gpu):
    param, grad, lr = gpu.ones(9), gpu.ones(9), gpu.put(np.float32(0))
    opt = fs.AdamW(param, lr, eps=0, weight_decay=0)
    _, replay = gpu.capture(lambda: opt.step(grad))
    gpu.fill(lr, -0.5), replay()
    assert opt.steps == 1 and (gpu.get(param) > 1).all()
    gpu.fill(lr, np.nan), replay()
    assert opt.steps == 2 and np.isnan(gpu.get(param)).all()


def test_graphs_may_split_accumulating_from_stepping_and_outlive_a_load(gpu):
    param, grad = gpu.ones(9), gpu.ones(9)
    opt = fs.AdamW(param, clip_global_norm=np.inf)
    blank = opt.state_dict()
    opt.accumulate(grad), opt.step()
    _, add = gpu.capture(lambda: opt.accumulate(grad))
    result, step = gpu.capture(opt.step)
    opt.load_state_dict(blank)
    add(), add()
    assert opt.accumulated == 2
    step()
    assert (result.grad_norm, opt.steps, opt.accumulated) == (6, 1, 0)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_a_replay_would_get_wrong_is_refused_during_capture(gpu):
    p, g, m, v = (gpu.ones(4) for _ in range(4))
    opt, norm = fs.AdamW(p, lambda step: 0.1), fs.global_norm(g)
    for mistake, words in [
        (lambda: opt.step(g), "lr is a function"),
        (lambda: opt.accumulate(g), "first accumulate"),
        (lambda: opt.steps, "waits"),
        (lambda: float(norm), "waits"),
        (lambda: fs.AdamW(m), "making an optimizer"),
        (lambda: fs.adamw_update(p, g, m, v, step=1), "step number"),
    ]:
        with pytest.raises(RuntimeError, match=f"{words}.*captured"):
            gpu.capture(mistake)
    assert opt.accumulated == 0 and gpu.get(p).tolist() == [1] * 4
