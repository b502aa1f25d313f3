"""Each update kernel of its own, over a whole chunk and a ragged one. The C tests do this under emulation."""

import numpy as np
import pytest

import fusestep as fs
from fusestep.testing import assert_same_bits
from fusestep.testing._floats import BF16, F16, F32

LENGTH = 2 * 16384 + 1187
WEIGHTS = [(F32, 32), (BF16, 32), (BF16, 24), (BF16, 16), (F16, 32)]


@pytest.mark.parametrize("moment_bits", [32, 16, 8])
@pytest.mark.parametrize(("dtype", "master_bits"), WEIGHTS, ids=str)
def test_every_format_gives_the_cpu_s_bits_with_and_without_accumulation(
    real_gpu, dtype, master_bits, moment_bits
):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal(LENGTH).astype(dtype)
    param = real_gpu.put(weights)
    bits = {"master_bits": master_bits, "moment_bits": moment_bits}
    actual, expected = fs.AdamW([param], **bits), fs.AdamW([weights], **bits)
    for accumulates in (False, True, False):
        grad = (rng.standard_normal(LENGTH) * 10 ** rng.uniform(-8, 3, LENGTH)).astype(dtype)
        for optimizer, grads in (actual, [real_gpu.put(grad)]), (expected, [grad]):
            if accumulates:
                optimizer.accumulate(grads), optimizer.accumulate(grads)
            optimizer.step(None if accumulates else grads)
    assert_same_bits(real_gpu.get(param), weights)
    state = actual.state_dict()
    for key, value in expected.state_dict().items():
        assert_same_bits(state[key], value, key)
