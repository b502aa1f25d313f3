"""A method is all or nothing under KeyboardInterrupt."""

import itertools
import threading

import numpy as np
import pytest
import torch

import fusestep as fs
from fusestep.testing._floats import BF16, F32
from support import backends
from support.children import output_of
from support.interrupts import interrupt_at
from support.snapshots import snapshot


def grads(value=2):
    return [np.full(3, value, F32), np.full(3, value, BF16)]


def prepared(pending, backend=None):
    params = [torch.ones(3), np.ones(3, BF16)]
    opt = fs.AdamW(params, lambda t: 0.1 / (1 + t), clip_global_norm=1, backend=backend)
    opt.step(grads(1))
    if pending:
        opt.accumulate(grads(3))
    return opt, params


def visible(opt):
    return snapshot([opt, opt.master_weights()])


def visible_after_another_step(opt):
    """Shows damage to state that `state_dict` leaves out, such as the measures of a sum."""
    opt.accumulate([None, grads(5)[1]])
    return opt.step().grad_norm, visible(opt)


def is_unlocked(opt):
    reader = threading.Thread(target=lambda: opt.steps, daemon=True)
    reader.start()
    reader.join(300)
    return not reader.is_alive()


OTHER_STATE = prepared(pending=True)[0].state_dict() | {"steps": np.int64(7), "m/0": np.zeros(3, F32)}
CALLS = {
    "step": (False, lambda opt: opt.step(grads())),
    "skipped step": (False, lambda opt: opt.step(grads(np.nan))),
    "step of a sum": (True, lambda opt: opt.step()),
    "first accumulate": (False, lambda opt: opt.accumulate(grads())),
    "later accumulate": (True, lambda opt: opt.accumulate(grads())),
    "reset_accumulation": (True, lambda opt: opt.reset_accumulation()),
    "set_master_weights": (False, lambda opt: opt.set_master_weights(grads(0.3))),
    "load_state_dict": (False, lambda opt: opt.load_state_dict(OTHER_STATE)),
}


def interrupted_runs(name, backend=None):
    """Yields the place, the optimizer, its parameters and their version, for an interrupt at each line."""
    pending, call = CALLS[name]
    for position in itertools.count():
        opt, params = prepared(pending, backend)
        version = params[0]._version
        with interrupt_at(position) as place:
            call(opt)
        if not place:
            assert position > 0
            return
        yield place[0], opt, params, version


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "c") for name in CALLS), ("step of a sum", "numba"), ("later accumulate", "numba")],
)
def test_an_interrupt_at_any_line_leaves_all_or_nothing(name, backend):
    pending, call = CALLS[name]
    untouched, finished = prepared(pending, backend)[0], prepared(pending, backend)[0]
    call(finished)
    outcomes = [(visible(opt), visible_after_another_step(opt)) for opt in (untouched, finished)]
    assert outcomes[0] != outcomes[1]
    for place, opt, _, _ in interrupted_runs(name, backend):
        assert is_unlocked(opt), place
        assert (visible(opt), visible_after_another_step(opt)) in outcomes, place


def test_an_interrupted_step_that_wrote_a_tensor_has_advanced_its_version():
    written = [
        (place, params[0]._version > old)
        for place, opt, params, old in interrupted_runs("step")
        if opt.steps == 2
    ]
    assert written
    assert [place for place, advanced in written if not advanced] == []


@pytest.mark.parametrize("backend", backends.COMPILED_NAMES)
def test_ctrl_c_in_the_middle_of_the_kernel_lets_the_step_finish_and_be_counted(backend):
    code = """
        import os, signal, sys, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        fs.set_num_threads(2)
        p, small = np.ones(2**22, np.float32), np.ones(1, np.float32)
        opt, twin = fs.AdamW(p, backend=sys.argv[1]), fs.AdamW(small)

        def interrupt_a_half_written_step():
            while not p[0] < p[-1]:
                pass
            os.kill(os.getpid(), signal.SIGINT)

        try:
            threading.Thread(target=interrupt_a_half_written_step, daemon=True).start()
            while True:
                opt.step(np.broadcast_to(np.float32(1), p.shape))
        except KeyboardInterrupt:
            pass
        for _ in range(opt.steps):
            twin.step(np.ones(1, np.float32))
        pairs = zip((p, *opt.moments()), (small, *twin.moments()))
        print(opt.steps > 0, all((ours == theirs).all() for ours, theirs in pairs))
    """
    assert output_of(code, backend) == "True True"
