"""An optimizer's step, compiled for TPUs as a user would compile it."""

import math

from tpu_compiler import Program, placed

# isort: split
import jax
import jax.numpy as jnp
import optax

# Smaller arrays are the step's own scalars and measures.
TENSOR_ELEMENTS = 512


class Step(Program):
    """Of our optimizer or one of optax's. `wrap` may put the step in a loop or a shard_map."""

    def __init__(
        self, tx, params, mesh, *, spec_of=lambda leaf: jax.P(), wrap=lambda step: step, donate=True
    ):
        def step(params, state, grads):
            if hasattr(tx, "step"):
                return tx.step(params, grads, state)
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        params, state = placed((params, jax.eval_shape(tx.init, params)), mesh, spec_of)
        super().__init__(mesh, wrap(step), params, state, params, donate_argnums=(0, 1) if donate else ())
        self.elements = sum(x.size for x in params)
        self.written = jax.tree.leaves((params, state))

    @property
    def bytes_per_parameter(self):
        return self.bytes_accessed / self.elements

    def assert_in_place(self):
        large = [x for x in self.written if x.size >= TENSOR_ELEMENTS]
        copies = self.copies(at_least=TENSOR_ELEMENTS)
        assert not copies, [(x.opcode, x.type) for x in copies]
        shard_bytes = [math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in large]
        assert self.memory.alias_size_in_bytes >= sum(shard_bytes), self.memory
        # Scalars take a tile each, which can add up to megabytes, but not to a large leaf.
        assert self.memory.temp_size_in_bytes < max(shard_bytes) / 2, self.memory


def tensors(shapes, dtype=jnp.float32):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
