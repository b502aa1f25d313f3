"""Private module: Flax's two holders of an optimizer, with `tx.step` in place of `tx.update`."""

import inspect
from collections.abc import Mapping
from typing import Any, Self

import flax
import jax
import jax.numpy as jnp
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

if not hasattr(nnx, "as_pure") or "graph" not in inspect.signature(nnx.Optimizer.__init__).parameters:
    raise ImportError(
        f"fusestep.flax needs nnx.as_pure and nnx.Optimizer's graph argument, which Flax {flax.__version__} "
        "lacks: pip install --upgrade 'fusestep[flax]'"
    )


def _require_step(tx: Any, stock: str) -> None:
    if not callable(getattr(tx, "step", None)):
        raise TypeError(
            f"tx must come straight from fusestep.jax, since a {type(tx).__name__} has no fused step. For a "
            f"chain or a wrapper use {stock}, or else the optimizer's own clips, skip and accumulate_steps"
        )


class Optimizer(nnx.Optimizer[Any]):
    """`nnx.Optimizer` for a `fusestep.jax` optimizer. It steps in place if it and the model are donated."""

    # Pickles name the class, and must not depend on a private module.
    __module__ = "fusestep.flax"

    def __init__(self, model: Any, tx: Any, *, wrt: Any, graph: bool | None = None) -> None:
        _require_step(tx, "nnx.Optimizer")
        super().__init__(model, tx, wrt=wrt, graph=graph)

    def update(self, model: Any, grads: Any, /, *, grad_multiplier: Any = 1.0) -> Any:  # type: ignore[override]
        """Steps the model. Returns the parameters' moves, which cost nothing under `jit` if unused."""
        params, grads = (nnx.as_pure(nnx.state(x, self.wrt, graph=self.graph)) for x in (model, grads))
        stepped, state = self.tx.step(
            params, grads, nnx.as_pure(self.opt_state), grad_multiplier=nnx.as_pure(grad_multiplier)
        )
        nnx.update(model, stepped)
        nnx.update(self.opt_state, nnx.state(state, graph=self.graph))
        self.step[...] += 1
        return jax.tree.map(jnp.subtract, stepped, params)


class TrainState(train_state.TrainState):
    """Flax's `TrainState` for a `fusestep.jax` optimizer. It steps in place if it is donated."""

    __module__ = "fusestep.flax"

    @classmethod
    def create(cls, *, apply_fn: Any, params: Any, tx: Any, **kwargs: Any) -> Self:
        """A state at step 0. `kwargs` fill the fields that a subclass adds."""
        _require_step(tx, "Flax's own TrainState")
        state: Self = super().create(apply_fn=apply_fn, params=params, tx=tx, **kwargs)
        return state

    def apply_gradients(self, *, grads: Any, grad_multiplier: Any = 1.0, **kwargs: Any) -> Self:
        """The state after one step, with the fields in `kwargs` replaced."""

        def step(params: Any, grads: Any) -> Any:
            return self.tx.step(params, grads, self.opt_state, grad_multiplier=grad_multiplier)

        if isinstance(grads, Mapping) and OVERWRITE_WITH_GRADIENT in grads:
            # Flax's float8 layers hand over their next scales as gradients, which no optimizer may touch.
            trained, opt_state = step(self.params["params"], grads["params"])
            params = {"params": trained, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        else:
            params, opt_state = step(self.params, grads)
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **kwargs)
