"""A compact step in jnp is the full-precision one from the decoded state, rounded as specified."""

import numpy as np
import pytest
from portable_steps import PATHS, as_step, call

from fusestep.kernels.reference import compact as spec
from fusestep.kernels.xla.protocol import Noise, XlaLeaf, adamw_leaf
from fusestep.testing._floats import BF16, F32, values, wide
from support.problems import Problem, Row
from xla.jax_support import assert_same_trees

SEED = 2**63 + 2**31 + 5
STEP = 7
# The parameter's shape, dtype and master_bits, moment_bits, and AMSGrad.
KINDS = [
    ((3, 2, 64), BF16, 24, 8, False),
    ((7, 11), F32, 32, 8, True),
    ((40,), BF16, 16, 16, False),
    ((), BF16, 32, 16, False),
]
OFFSETS = (0, np.uint32(64), np.uint32(2**32 - 7), np.uint32(3))


def store_moment(exact, codes_dtype, noise, bits):
    """The stored values, and their scales."""
    if bits == 16:
        return spec.to_bfloat16(wide(exact), noise, BF16), None
    codes, scales = spec.encode(wide(exact), noise, np.dtype(codes_dtype))
    in_rows = codes.shape[-1] % 32 == 0
    return codes, scales.reshape(*codes.shape[:-1], -1) if in_rows else scales


def stored(leaf, kind, noise):
    """A full-precision leaf in its compact form."""
    _, _, master_bits, moment_bits, amsgrad = kind
    param, (m, v, *_), master, _ = leaf
    if master_bits == 24:
        param, master = spec.split_short_master(wide(param), noise, BF16)
    elif master_bits == 16:
        param = spec.to_bfloat16(wide(param), noise, BF16)
    moments = []
    for k, moment in enumerate(leaf.slots[: 2 + amsgrad]):
        if moment_bits == 8:
            moment = spec.without_outliers(wide(m), wide(moment if k else v))[k > 0]
        moments.append(store_moment(moment, np.uint8 if k else np.int8, noise, moment_bits))
    slots, scales = zip(*moments, strict=True)
    return XlaLeaf(param, slots, master, scales)


def decoded(leaf, grad, kind, lr):
    moments = [
        (wide(codes) if scales is None else spec.decode(codes, scales.ravel())).astype(F32)
        for codes, scales in zip(leaf.slots, leaf.scales, strict=True)
    ]
    param, master = leaf.param, leaf.master
    if kind[2] < 32:
        param, master = (
            (wide(param) if master is None else spec.join_short_master(param, master)).astype(F32),
            None,
        )
    return Row(param, grad, *[*moments, None][:3], master, step=STEP, lr=lr, weight_decay=0.0)


def random_state(rng, kind, flavour):
    shape, dtype, master_bits = kind[:3]

    def spread(largest):
        """Powers of two, wide enough in range that blocks lose some elements, and with zeros."""
        return np.array(2.0 ** rng.integers(-24, largest, shape) * (rng.random(shape) < 0.8))

    param = values(rng, shape, dtype if master_bits == 32 else F32)
    master = (
        np.array(rng.integers(-(2**15), 2**15, shape), np.int16)
        if (dtype, master_bits) == (BF16, 32)
        else None
    )
    leaf = adamw_leaf(param, values(rng, shape, F32) * spread(3), spread(3), spread(3), master)
    grad = values(rng, shape, F32, flavour) * spread(3)
    if flavour == "outliers":
        grad = grad * 2.0 ** (rng.integers(20, 90, shape) * (rng.random(shape) < 0.3))
    return stored(leaf, kind, spec.NO_NOISE), np.array(grad, F32)


@np.errstate(all="ignore")
@pytest.mark.parametrize(
    ("flavour", "lr", "skip"),
    [
        *((flavour, 2**-6, False) for flavour in ("ordinary", "non-finite", "outliers")),
        ("ordinary", 0, False),
        ("ordinary", 1, True),
    ],
)
def test_a_step_has_the_specified_bits(flavour, lr, skip):
    rng = np.random.default_rng(0)
    leaves, grads = zip(*(random_state(rng, kind, flavour) for kind in KINDS), strict=True)
    # Products by these are exact, so both programs have the same bits whichever ones XLA fuses with a sum.
    full = as_step(
        Problem([decoded(*x, lr) for x in zip(leaves, grads, KINDS, strict=True)], betas=(0.5, 0.0))
    )
    full = full._replace(skip=np.bool_(skip))
    noise = Noise(np.uint32(SEED % 2**32), SEED >> 32, tuple(range(len(KINDS))), OFFSETS)
    actual = call(PATHS["pallas"].update, full._replace(leaves=leaves, noise=noise)).leaves

    for position, exact in enumerate(call(PATHS["jnp"].update, full).leaves):
        old, kind = leaves[position], KINDS[position]
        words = spec.noise(spec.noise_key(SEED, position, STEP), int(OFFSETS[position]), kind[0])
        expected = old if skip else stored(exact, kind, words)
        expected = expected if lr else expected._replace(param=old.param, master=old.master)
        assert_same_trees({position: actual[position]}, {position: expected})
