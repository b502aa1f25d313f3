"""What the tests of the compact formats share."""

import numpy as np

from fusestep.testing._floats import BF16, F16, F32

# (parameter dtype, master_bits, moment_bits): every kind of weight and of moment that is rounded at random.
FORMATS = [
    (BF16, 24, 8),
    (BF16, 24, 16),
    (BF16, 24, 32),
    (BF16, 16, 8),
    (BF16, 16, 16),
    (BF16, 16, 32),
    (BF16, 32, 8),
    (BF16, 32, 16),
    (F32, 32, 8),
    (F32, 32, 16),
    (F16, 32, 8),
]


def keywords(master_bits, moment_bits):
    return {"master_bits": master_bits, "moment_bits": moment_bits}


def contents(opt, params):
    """Every byte of an optimizer's state and of its list of parameters."""
    arrays = opt.state_dict() | {f"param/{index}": param for index, param in enumerate(params)}
    return {key: np.asarray(array).tobytes() for key, array in arrays.items()}
