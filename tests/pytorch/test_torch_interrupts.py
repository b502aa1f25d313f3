"""A step and a load are all or nothing under KeyboardInterrupt.

These interrupt the adapter's own lines. test_interrupts.py does those of the engine under it.
"""

import copy
import itertools
import threading

import pytest
import torch

from fusestep.torch import AdamW
from pytorch.oracle import contents, ones, params_of
from support.interrupts import interrupt_at


def prepared(steps):
    opt = AdamW([ones(), ones(dtype=torch.bfloat16)], clip_global_norm=1)
    for _ in range(steps):
        opt.step()
    return opt


def converted():
    opt = prepared(1)
    param = params_of(opt)[1]
    param.data, param.grad = param.data.half(), None
    param.grad = torch.ones_like(param)
    return opt


SAVED = prepared(3).state_dict()
CALLS = {
    "first step": (lambda: prepared(0), lambda opt: opt.step()),
    "later step": (lambda: prepared(1), lambda opt: opt.step()),
    "step after a conversion": (converted, lambda opt: opt.step()),
    "load": (lambda: prepared(1), lambda opt: opt.load_state_dict(copy.deepcopy(SAVED))),
}


def future(opt):
    """Blank state counts as none, so look after one more step. Another thread's also shows a held lock."""
    thread = threading.Thread(target=opt.step, daemon=True)
    thread.start()
    thread.join(300)
    return contents(opt)


@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_at_any_line_leaves_all_or_nothing(name):
    make, call = CALLS[name]
    call(finished := make())
    outcomes = [future(make()), future(finished)]
    assert outcomes[0] != outcomes[1]
    for position in itertools.count():
        opt = make()
        with interrupt_at(position, "torch") as place:
            call(opt)
        if not place:
            break
        assert future(opt) in outcomes, place
    assert position > 0
