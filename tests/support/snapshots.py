"""Exact records of arrays and optimizers, to show that nothing changed or that two runs agree."""

import contextlib
import sys

import numpy as np
import pytest

import fusestep as fs


def snapshot(x):
    """A value that can be compared with ==. It includes PyTorch's version counters."""
    if isinstance(x, fs.AdamW):
        return snapshot(x.state_dict()), x.steps, x.skipped_steps, x.accumulated
    if isinstance(x, fs.Variable):
        return snapshot(x.numpy())
    if isinstance(x, dict):
        return {key: snapshot(entry) for key, entry in x.items()}
    if isinstance(x, list | tuple):
        return [snapshot(entry) for entry in x]
    if isinstance(x, np.ndarray):
        return x.dtype, x.shape, x.tobytes()
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor) and x.is_cpu and x.layout == torch.strided:
        return x._version, snapshot(x.detach().double().resolve_neg().numpy())
    return id(x)


@contextlib.contextmanager
def refused(error, *fragments, unchanged=()):
    """The block must raise `error`, with each fragment in its message, and write to none of `unchanged`."""
    before = snapshot(unchanged)
    with pytest.raises(error) as caught:
        yield
    if missing := [fragment for fragment in fragments if fragment not in str(caught.value)]:
        raise AssertionError(f"{caught.value!r} does not mention {missing}")
    if snapshot(unchanged) != before:
        raise AssertionError(f"something was written before {caught.value!r}")
