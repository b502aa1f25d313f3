"""Private: the kernels that run inside an XLA program. Its modules import JAX."""
