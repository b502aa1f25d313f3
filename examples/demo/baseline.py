"""The same accumulate, clip, AdamW and cast in plain NumPy: in place, with no temporary arrays."""

import math

import numpy as np

from .model import Tensors


class NumpyAdamW:
    """Trains bfloat16 `weights` through float32 masters, with the methods of `fusestep.AdamW`."""

    def __init__(
        self,
        weights: Tensors,
        *,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: dict[str, float],
        clip_global_norm: float,
    ) -> None:
        self._weights = weights
        self._lr, self._betas, self._eps = lr, betas, eps
        self._weight_decay, self._max_norm = weight_decay, clip_global_norm
        self._masters = {name: weight.astype(np.float32) for name, weight in weights.items()}
        self._sums, self._m, self._v, self._scratch = (
            {name: np.zeros_like(master) for name, master in self._masters.items()} for _ in range(4)
        )
        self._accumulated = 0
        self._steps = 0

    def master_weights(self) -> Tensors:
        return {name: master.copy() for name, master in self._masters.items()}

    def accumulate(self, gradients: Tensors) -> None:
        for name, total in self._sums.items():
            if self._accumulated:
                total += gradients[name]
            else:
                # Overwriting saves a pass to clear the sum.
                np.copyto(total, gradients[name])
        self._accumulated += 1

    def step(self, *, grad_multiplier: float) -> None:
        norm = grad_multiplier * self._norm_of_sums()
        scale = grad_multiplier * (1 if norm <= self._max_norm else self._max_norm / norm)
        self._accumulated = 0
        self._steps += 1
        beta1, beta2 = self._betas
        root_correction = math.sqrt(1 - beta2**self._steps)
        step_size = self._lr * root_correction / (1 - beta1**self._steps)

        for name, master in self._masters.items():
            total, m, v, scratch = self._sums[name], self._m[name], self._v[name], self._scratch[name]
            # Averaging and clipping are folded into the moments' coefficients, which saves another pass.
            m *= beta1
            m += np.multiply(total, (1 - beta1) * scale, out=scratch)
            v *= beta2
            np.square(total, out=scratch)
            v += np.multiply(scratch, (1 - beta2) * scale**2, out=scratch)
            np.sqrt(v, out=scratch)
            scratch += self._eps * root_correction
            np.divide(m, scratch, out=scratch)
            if self._weight_decay[name]:
                master *= 1 - self._lr * self._weight_decay[name]
            master -= np.multiply(scratch, step_size, out=scratch)
            np.copyto(self._weights[name], master, casting="unsafe")

    def _norm_of_sums(self) -> float:
        # Rows in float32 and their total in float64: nearly the speed of one, and a short error bound.
        rows = (np.vecdot(total, total) for total in self._sums.values())
        return math.sqrt(sum(float(np.sum(squares, dtype=np.float64)) for squares in rows))
