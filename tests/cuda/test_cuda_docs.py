"""The examples of docs/cuda.md run as they are written."""

import contextlib

from support.docs import snippets
from support.emulated_torch import CudaMeansCpu


def test_the_examples_run_and_their_assertions_hold(torch_gpu):
    examples = snippets("docs/cuda.md", "py")
    assert examples
    with CudaMeansCpu() if torch_gpu.emulated else contextlib.nullcontext():
        exec(compile("\n".join(examples), "cuda.md", "exec"), {})
