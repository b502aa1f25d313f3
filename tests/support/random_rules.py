"""Update rules made of random formulas, which between them use all that a rule may."""

import operator

import numpy as np

import fusestep as fs
from fusestep.testing._floats import FINITE_FLAVOURS, values

_COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
# Each takes three operands and a comparison, and uses what it needs.
_ON_ANYTHING = [
    lambda a, b, c, _: a + b,
    lambda a, b, c, _: a - b,
    lambda a, b, c, _: a * b + c,
    lambda a, b, c, _: -a * b,
    lambda a, b, c, _: a / (abs(b) + 0.25),
    lambda a, b, c, _: np.sqrt(a * a + abs(b)),
    lambda a, b, c, _: np.sign(a - b) * c,
    lambda a, b, c, _: np.minimum(a, b) - np.maximum(b, c),
    lambda a, b, c, _: np.clip(a, -0.5, abs(b)),
    lambda a, b, c, _: a**3 - (abs(b) + 1) ** -2,
    lambda a, b, c, compare: np.where(compare(a, b), c, a),
    lambda a, b, c, compare: np.where(compare(a, 0) & (b < c) | np.logical_not(a > -1), b, 2.5),
    lambda a, b, c, compare: a * compare(b, c),
]
_ON_SCALARS = [
    lambda a, b, c, _: np.exp(-abs(a)),
    lambda a, b, c, _: np.log(2 + abs(a)),
    lambda a, b, c, _: (1 / (1.5 + abs(a))) ** abs(b),
]


def _formula(rng, leaves, operations, depth):
    if depth == 0:
        return leaves[rng.integers(len(leaves))]
    operation, compare = operations[rng.integers(len(operations))], _COMPARISONS[rng.integers(6)]
    return operation(*(_formula(rng, leaves, operations, rng.integers(depth)) for _ in range(3)), compare)


def random_rule(seed):
    """Its four states and its weight are five formulas, so that one compilation tries many operations."""

    @fs.rules.define(a="signed", b="positive", c="exact", d="signed")
    def rule(p, g, a, b, c, d, *, step, lr, x=0.7, pair=(-1.3, 0.01)):
        rng = np.random.default_rng(seed)
        given = [step, lr, x, *pair]
        scalars = [_formula(rng, given, _ON_ANYTHING + _ON_SCALARS * 2, 2) for _ in range(3)]
        leaves = [p, g, g, a, b, c, d, *scalars]
        new = [_formula(rng, leaves, _ON_ANYTHING, 3) for _ in range(5)]
        return new[0], new[1], abs(new[2]), new[3], new[4]

    return rule


def inputs(seed, dtype, flavours=(*FINITE_FLAVOURS, "ordinary", "ordinary", "ordinary")):
    """p, g and four states of every flavour, with a stretch of near ties and exact zeros."""
    rng = np.random.default_rng(seed)
    ties = np.nextafter(
        rng.integers(-1, 2, (6, 100)).astype(dtype), rng.integers(-1, 2, (6, 100)).astype(dtype)
    )
    arrays = [np.concatenate([*(values(rng, 101, dtype, f) for f in flavours), each]) for each in ties]
    arrays[3] = abs(arrays[3])
    return arrays


def assert_within_bounds(results, rule, arrays, **keywords):
    """The bounds are taken around the function's own results, and most of them must be finite."""
    with np.errstate(all="ignore"):
        exact = rule(*(x.astype(np.float64) for x in arrays), **keywords | {"step": float(keywords["step"])})
    bounds = fs.testing.rule_bounds(rule, *arrays, **keywords)
    for name, result, value, (_, error) in zip("pabcd", results, exact, bounds, strict=True):
        fs.testing.assert_within(result, fs.testing.Bounded(np.broadcast_to(value, error.shape), error), name)
    assert np.mean([np.isfinite(error) for _, error in bounds]) > 0.5
