"""An interrupt leaves the device's state whole, and the host's count of micro-batches true to it."""

import itertools

import numpy as np
import pytest

import fusestep as fs
from fusestep.testing._floats import F32
from support.interrupts import interrupt_at
from support.snapshots import snapshot

# The windows that matter, between a launch and the host's note of it, are several times as long.
LINES_APART = 5


@pytest.mark.parametrize("name", ["accumulate", "step", "load_state_dict"])
def test_an_interrupt_leaves_all_or_nothing(emulated, name):
    grad = emulated.put(np.ones(3, F32))
    arguments = {
        "accumulate": [grad],
        "step": [],
        "load_state_dict": [fs.AdamW(np.ones(3, F32)).state_dict()],
    }

    def outcome(position):
        opt = fs.AdamW(emulated.put(np.ones(3, F32)))
        opt.accumulate(grad)
        with interrupt_at(position) as place:
            getattr(opt, name)(*arguments[name])
        return place, (opt.accumulated, snapshot([opt]))

    nothing, everything = outcome(0)[1], outcome(-1)[1]
    assert nothing != everything
    for position in itertools.count(1, LINES_APART):
        place, state = outcome(position)
        assert state in (nothing, everything), place
        if not place:
            break
