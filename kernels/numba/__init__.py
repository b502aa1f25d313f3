"""Private: the Numba back end. Numba emits the loops, and the C runtime checks, walks and threads for them.

`backend` keeps the table of loops that the runtime calls, and `compiling` compiles and caches each loop.
`loops` emits the kernels, in terms of the arithmetic in `vectors`.
"""
