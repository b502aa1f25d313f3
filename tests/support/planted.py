"""AdamW kernels in NumPy for `check_adamw`: a correct one, and one for each planted fault."""

import functools
import itertools

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusestep.testing._floats import BF16, F16


def kernel(p, g, m, v, *, step, lr, betas, eps, weight_decay, fault=None):
    """With the faults that lie within the formula."""
    (beta1, beta2), real = betas, p.dtype.type
    first, second = real(1 - beta1**step), real(1 - beta2**step)
    first = 1 if fault in ("no correction", "no correction of m") else first
    second = 1 if fault in ("no correction", "no correction of v") else second
    kept = 1 - (1 if fault == "decay without lr" else lr) * weight_decay
    if fault == "coupled decay":
        g, kept = g + weight_decay * p, 1
    m[...] = beta1 * m + (1 - beta1) * g
    v[...] = beta2 * v + (1 - beta2) * g * g
    divisor = np.sqrt(v / second) + eps
    if fault == "eps inside the root":
        divisor = np.sqrt(v / second + eps)
    elif fault == "eps as a floor":
        divisor = np.maximum(np.sqrt(v / second), eps)
    elif fault == "half of eps, as a floor":
        divisor = np.maximum(np.sqrt(v / second), eps / 2)
    elif fault == "eps before the correction":
        divisor = (np.sqrt(v) + eps) / np.sqrt(second)
    elif fault == "reciprocal root":
        # The instruction reads a subnormal as zero, and the compiler guards against a true zero alone.
        x = v / second
        root = x / np.sqrt(np.where(x < np.finfo(real).tiny, 0, x))
        divisor = np.where(x == 0, 0, root * (root / root)) + eps
    update = lr * (m / first) / divisor
    if fault == "lr in a divisor":
        update = m / (np.sqrt(v / second) * (first / lr) + eps * (first / lr))
    elif fault == "sign from g/|g|":
        update = abs(update) * (m / abs(m))
    p[...] = (p - update) * kept if fault == "decay last" else p * kept - update


def in_formula(fault):
    return lambda: functools.partial(kernel, fault=fault)


def with_options(change):
    return lambda: lambda *arrays, **options: kernel(*arrays, **options | change(**options))


def with_arrays(change):
    return lambda: lambda *arrays, **options: kernel(*change(*arrays), **options)


def on_each(view):
    return with_arrays(lambda *arrays: map(view, arrays))


def then(afterwards):
    return lambda: lambda *arrays, **options: (kernel(*arrays, **options), afterwards(*arrays))


def as_if_dense(x, extra=0):
    return as_strided(x, (x.size + extra,), (x.itemsize,))


def dense_view(x):
    return as_if_dense(x).reshape(x.shape)


def leading(count):
    """Updates as many elements as `count` says, of contiguous arrays."""
    return on_each(lambda x: as_if_dense(x, count(x) - x.size))


def own_counter():
    steps = itertools.count(1)
    return lambda *arrays, **options: kernel(*arrays, **options | {"step": next(steps)})


def kept_rate():
    kept = {}
    return lambda *arrays, lr, **options: kernel(*arrays, lr=kept.setdefault("lr", lr), **options)


def misread(p, g, m, v):
    """As an aligned load would, it reads the wrong bytes of a gradient that is not aligned."""
    return p, g * (g.ctypes.data % 16 == 0), m, v


def unless(skips):
    """Writes only the elements where `skips(p, g)` is false."""

    def update(p, g, m, v, **options):
        kernel(*(new := [x.copy() for x in (p, g, m, v)]), **options)
        written = np.logical_not(skips(p, g))
        for x, result in zip((p, g, m, v), new, strict=True):
            np.copyto(x, result, where=written)

    return lambda: update


VALUES = "within rounding error"
GUARDS = "nothing outside the arrays"

# For each: what makes the kernel, the broken property, the likely mistake, and the smallest failing size.
FAULTS = {
    "eps inside the root": (in_formula("eps inside the root"), VALUES, "eps is inside the square root", 1),
    "eps before the correction": (in_formula("eps before the correction"), VALUES, "eps_style='keras'", 1),
    "eps as a floor": (in_formula("eps as a floor"), VALUES, "eps is a floor", 1),
    "half of eps, as a floor": (in_formula("half of eps, as a floor"), VALUES, None, 1),
    "no eps": (with_options(lambda **_: {"eps": 0}), VALUES, "eps is left out", 1),
    "step + 1": (with_options(lambda step, **_: {"step": step + 1}), VALUES, "one too high", 1),
    "step - 1": (with_options(lambda step, **_: {"step": step - 1}), VALUES, "one too low", 1),
    "step in 16 bits": (with_options(lambda step, **_: {"step": step % 2**16}), VALUES, None, 1),
    "no correction": (in_formula("no correction"), VALUES, "the bias correction is missing", 1),
    "no correction of m": (in_formula("no correction of m"), VALUES, "correction of m is missing", 1),
    "no correction of v": (in_formula("no correction of v"), VALUES, "correction of v is missing", 1),
    "coupled decay": (in_formula("coupled decay"), VALUES, "decay is coupled", 1),
    "decay last": (in_formula("decay last"), VALUES, "after the update", 1),
    "decay without lr": (in_formula("decay without lr"), VALUES, "not multiplied by lr", 1),
    "swapped betas": (
        with_options(lambda betas, **_: {"betas": betas[::-1]}),
        VALUES,
        "betas are swapped",
        1,
    ),
    "beta1 in float16": (
        with_options(lambda betas, **_: {"betas": (float(F16.type(betas[0])), betas[1])}),
        VALUES,
        "beta1 is rounded to float16",
        1,
    ),
    "beta2 in bfloat16": (
        with_options(lambda betas, **_: {"betas": (betas[0], float(BF16.type(betas[1])))}),
        VALUES,
        "beta2 is rounded to bfloat16",
        1,
    ),
    "update 1e-5 too long": (
        with_options(
            lambda lr, weight_decay, **_: {"lr": lr * 1.00001, "weight_decay": weight_decay / 1.00001}
        ),
        VALUES,
        None,
        1,
    ),
    "v in bfloat16": (then(lambda p, g, m, v: np.copyto(v, v.astype(BF16))), VALUES, "stored in bfloat16", 1),
    "NaN at lr = 0": (in_formula("lr in a divisor"), VALUES, "divides by lr", 1),
    "NaN at g = 0": (in_formula("sign from g/|g|"), VALUES, "a zero gradient gives 0/0", 1),
    "NaN at a subnormal v": (in_formula("reciprocal root"), VALUES, "root of a subnormal v", 1),
    "NaN hidden": (
        with_arrays(lambda p, g, m, v: (p, np.nan_to_num(g), m, v)),
        VALUES,
        "non-finite gradient is hidden",
        1,
    ),
    "infinity hidden": (
        with_arrays(lambda p, g, m, v: (p, np.where(np.isinf(g), 0, g), m, v)),
        VALUES,
        "non-finite gradient is hidden",
        1,
    ),
    "eps or its default": (with_options(lambda eps, **_: {"eps": eps or 1e-8}), VALUES, None, 1),
    "lazy": (unless(lambda p, g: g == 0), VALUES, "a zero gradient is skipped", 1),
    "five axes": (unless(lambda p, g: p.ndim > 4), VALUES, "left as it was", 1),
    "whole tiles": (unless(lambda p, g: p.size % 768 == 0), VALUES, "left as it was", 32 * 768),
    "large and strided": (
        unless(lambda p, g: p.size > 2**12 and not p.flags.forc),
        VALUES,
        "layouts=",
        2**12 + 257,
    ),
    "another order": (with_arrays(lambda p, g, m, v: (p, v, g, m)), "gradient must not", "another order", 1),
    "skipped tail": (leading(lambda x: x.size // 8 * 8), VALUES, "the tail is skipped", 1),
    "skipped tail after a vector": (
        leading(lambda x: x.size // 16 * 16 or x.size),
        VALUES,
        "the tail is skipped",
        17,
    ),
    "only 1,024 elements": (leading(lambda x: min(x.size, 1024)), VALUES, "only the first 1024", 1025),
    "first row": (on_each(lambda x: x[:1] if x.ndim > 1 else x), VALUES, "only the first row", 2),
    "len for size": (leading(lambda x: len(x) if x.ndim and x.size else x.size), VALUES, "first axis", 2),
    "past the end": (leading(lambda x: -(-x.size // 8) * 8), GUARDS, "runs past the end", 1),
    "a block past the end": (leading(lambda x: -(-x.size // 1024) * 1024), GUARDS, "runs past the end", 1),
    "stride of g": (with_arrays(lambda p, g, m, v: (p, dense_view(g), m, v)), VALUES, "strides of g are", 4),
    "stride of p": (with_arrays(lambda p, g, m, v: (dense_view(p), g, m, v)), VALUES, "strides of p are", 4),
    "ravel copies": (on_each(np.ravel), VALUES, "a contiguous copy of", 4),
    "alignment": (with_arrays(misread), VALUES, "alignment of g is assumed", 1),
    "g as scratch": (then(lambda p, g, m, v: np.square(g, out=g)), "gradient must not", "scratch", 1),
    "not in place": (
        with_arrays(lambda p, g, m, v: (p.copy(), g, m, v)),
        VALUES,
        "p is not updated in place",
        1,
    ),
    "no 0-d arrays": (on_each(lambda x: x[:]), "must not raise", None, 1),
    "own counter": (own_counter, "same input must give the same", "state is kept between calls", 1),
    "kept rate": (kept_rate, VALUES, "lr=0.001, hard-coded or kept from the first call", 1),
}
