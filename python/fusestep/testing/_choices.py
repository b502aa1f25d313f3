"""Private module: the shapes and hyper-parameters worth trying. The usual one comes first in each list."""

from ._floats import FINITE_FLAVOURS, FLAVOURS

ODD_SHAPES: list[tuple[int, ...]] = [(), (0,), (3, 0, 2), (1, 1), (2, 1025), (67, 33)]

# Mostly ordinary, since one NaN or overflow can hide the rest of an example.
LIKELY_FLAVOURS = ("ordinary",) * 3 + FLAVOURS
LIKELY_FINITE_FLAVOURS = ("ordinary",) * 2 + FINITE_FLAVOURS

STEPS = [*range(1, 13), 100, 1000, 10**5, 10**6, 10**9]
RATES = [1e-3, 3e-5, 0.1, 1.0, 0.0]
FIRST_BETAS = [0.9, 0.5, 0.0, 0.99]
SECOND_BETAS = [0.999, 0.95, 0.5, 0.0, 0.999999]
EPSILONS = [1e-8, 1e-6, 1e-15, 1e-3]
WEIGHT_DECAYS = [0.01, 0.0, 0.5]
