"""Private: turns an update rule, written as a NumPy function of one element, into a program.

`symbols` records what the function does, as the nodes of `graph`. `program` splits those into the part that a
loop repeats for each element and the part that is worked out once a tensor. Numba, jnp and the testing kit
each evaluate a program with their own table of operations.
"""
