"""A user's parallel loops. Run as a script, this prints what each call ended with."""

import json

import numba
import numpy as np
from numba import guvectorize, njit, prange

from fusestep.numba import adamw_update, sum_squares

ROWS = 8


@njit(cache=True)
def step_row(p, g, m, v, lr):
    adamw_update(p, g, m, v, 1, lr)


@njit(parallel=True, cache=True)
def step_rows(p, g, m, v, rates, finished):
    squares = 0.0
    for row in prange(len(p)):
        step_row(p[row], g[row], m[row], v[row], rates[row])
        squares += sum_squares(g[row])
    finished[0] = True
    return squares


@njit(cache=True)
def catches(p, g, m, v, rates, finished):
    try:
        return step_rows(p, g, m, v, rates, finished)
    except Exception:
        return -1.0


@guvectorize("f4[::1], f4[::1], f4[::1], f4[::1], f8", "(n),(n),(n),(n),()", target="parallel", cache=True)
def broadcast(p, g, m, v, lr):
    adamw_update(p, g, m, v, 1, lr)


def broadcasts(p, g, m, v, rates, finished):
    broadcast(p, g, m, v, rates)
    finished[0] = True


def outcome(function, bad_row):
    arrays, rates, finished = np.ones((4, ROWS, 40), np.float32), np.full(ROWS, 0.1), np.zeros(1, bool)
    if bad_row is not None:
        rates[bad_row] = -1
    try:
        result = function(*arrays, rates, finished)
    except ValueError as error:
        result = str(error)
    return result, bool(finished[0]), bool((arrays[0] < 1).all())


if __name__ == "__main__":
    functions = {"prange": step_rows, "try": catches, "guvectorize": broadcasts}
    report = {name: [outcome(f, row) for row in (*range(ROWS), None)] for name, f in functions.items()}
    print(json.dumps(report | {"layer": numba.threading_layer(), "cached": bool(step_rows.stats.cache_hits)}))
