"""Three update rules as NumPy functions: each one trains a small model, and has its fused step checked.

Run with `python examples/write_a_rule.py`.
"""

# A rule is called with numbers, arrays and stand-ins alike, so the rules here have no annotations.
# mypy: allow-untyped-defs

from collections.abc import Callable
from typing import Any

import numpy as np

import fusestep as fs
from fusestep import testing


@fs.rules.define(m="signed", v="positive")
def cautious_adamw(p, g, m, v, *, step, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.1):
    """AdamW that decays a weight only where its update also points towards zero."""
    m = betas[0] * m + (1 - betas[0]) * g
    v = betas[1] * v + (1 - betas[1]) * g * g
    update = m / (1 - betas[0] ** step) / (np.sqrt(v / (1 - betas[1] ** step)) + eps)
    return p - lr * (update + np.where(update * p >= 0, weight_decay * p, 0)), m, v


@fs.rules.define(m="signed", slow="exact", v="positive")
def ademamix(
    p, g, m, slow, v, *, step, lr, betas=(0.9, 0.999, 0.9999), alpha=5.0, eps=1e-8, weight_decay=0.0
):
    """AdamW with a second, much slower average of the gradients in its numerator."""
    m = betas[0] * m + (1 - betas[0]) * g
    v = betas[1] * v + (1 - betas[1]) * g * g
    slow = betas[2] * slow + (1 - betas[2]) * g
    update = (m / (1 - betas[0] ** step) + alpha * slow) / (np.sqrt(v / (1 - betas[1] ** step)) + eps)
    return p - lr * (update + weight_decay * p), m, slow, v


@fs.rules.define(m="signed", average="exact")
def averaged_sgd(p, g, m, average, *, step, lr, momentum=0.9, decay=0.99):
    """SGD with momentum that also keeps a running average of the master weights, in the same pass."""
    m = momentum * m + g
    p = p - lr * m
    return p, m, np.where(step == 1, p, decay * average + (1 - decay) * p)


def train(rule: fs.rules.Rule, lr: float) -> tuple[fs.Optimizer, Callable[[Any], float]]:
    """Fits a linear model to noisy data. Returns the optimizer, and a function that scores weights."""
    rng = np.random.default_rng(0)
    truth, weights = rng.standard_normal(64).astype(np.float32), np.zeros(64, np.float32)
    opt = fs.Optimizer(weights, rule, lr, clip_global_norm=5.0)
    for _ in range(600):
        x = rng.standard_normal((32, 64), np.float32)
        y = x @ truth + 0.5 * rng.standard_normal(32, np.float32)
        opt.step(x.T @ (x @ weights - y) / 32)
    return opt, lambda w: float(np.mean((w - truth) ** 2))


def check(rule: fs.rules.Rule) -> None:
    """Holds the compiled step to the function's own float64 result. Any other kernel can take its place."""

    def update(*arrays: Any, **keywords: Any) -> None:
        fs.update(rule, *arrays, **keywords)

    testing.check_rule(update, rule, layouts=[], examples=20)


def main() -> None:
    for rule in (cautious_adamw, ademamix, averaged_sgd):
        opt, error_of = train(rule, lr=0.02)
        check(rule)
        print(f"{rule.__name__}: error {error_of(opt.master_weights()):.4f}, and its step passes the check")
    _, average = opt.moments()
    print(f"The running average: error {error_of(average):.4f}")


if __name__ == "__main__":
    main()
