"""Checks PyTorch's and optax's AdamW, which pass, and then a kernel with a mistake, which is named.

python examples/check_a_kernel.py
"""

from typing import Any

import jax
import numpy as np
import optax
import torch
from numpy.typing import NDArray

from fusestep.testing import check_adamw

Floats = NDArray[Any]
Betas = tuple[float, float]


def pytorch_update(p: Floats, g: Floats, m: Floats, v: Floats, *, step: int, **options: Any) -> None:
    """The tensors share the arrays' memory, so PyTorch meets their strides."""
    param = torch.from_numpy(p)
    param.grad = torch.from_numpy(g)
    optimizer = torch.optim.AdamW([param], **options)
    optimizer.state[param] = {
        "step": torch.tensor(step - 1.0),
        "exp_avg": torch.from_numpy(m),
        "exp_avg_sq": torch.from_numpy(v),
    }
    optimizer.step()


@jax.jit
def optax_step(p: Any, g: Any, m: Any, v: Any, step: int, lr: float, betas: Betas, **options: float) -> Any:
    optimizer = optax.adamw(lr, *betas, **options)
    state = optax.tree.set(optimizer.init(p), count=step - 1, mu=m, nu=v)
    updates, state = optimizer.update(g, state, p)
    return optax.apply_updates(p, updates), optax.tree.get(state, "mu"), optax.tree.get(state, "nu")


def optax_update(p: Floats, g: Floats, m: Floats, v: Floats, **options: Any) -> None:
    """JAX returns new arrays, which are copied back. Padding spares it a compilation for each shape."""
    padded = [np.pad(x.ravel(), (0, -x.size % 4096)) for x in (p, g, m, v)]
    for x, new in zip((p, m, v), optax_step(*padded, **options), strict=True):
        x[...] = np.asarray(new)[: x.size].reshape(x.shape)


def faulty_update(
    p: Floats,
    g: Floats,
    m: Floats,
    v: Floats,
    *,
    step: int,
    lr: float,
    betas: Betas,
    eps: float,
    weight_decay: float,
) -> None:
    """It trains well enough that a loss curve would not show what is wrong."""
    m += (1 - betas[0]) * (g - m)
    v += (1 - betas[1]) * (g * g - v)
    p *= 1 - lr * weight_decay
    p -= lr * (m / (1 - betas[0] ** step)) / np.sqrt(v / (1 - betas[1] ** step) + eps)


def main() -> None:
    for name, update in {
        "PyTorch": pytorch_update,
        "optax": optax_update,
        "The faulty kernel": faulty_update,
    }.items():
        try:
            check_adamw(update)
        except AssertionError as error:
            print(f"{name} fails.\n\n{error}")
        else:
            print(f"{name} passes.")


if __name__ == "__main__":
    main()
