"""Private: the Numba back end. It needs none of our shared libraries, and gives the same bits as they do.

`backend` describes a call, `job` checks and runs it, and `calls` are the compiled entry points. Those
`walk` the chunks on the `pool`, handing dense runs to the vector `loops`.
"""
