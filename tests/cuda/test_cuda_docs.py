"""The examples of docs/cuda.md run as they are written."""

import contextlib
import re

from support.emulated_cuda import ROOT
from support.emulated_torch import CudaMeansCpu


def test_the_examples_run_and_their_assertions_hold(torch_gpu):
    page = (ROOT / "docs/cuda.md").read_text()
    snippets = re.findall(r"^```py\n(.*?)^```$", page, re.DOTALL | re.MULTILINE)
    assert snippets
    with CudaMeansCpu() if torch_gpu.emulated else contextlib.nullcontext():
        exec(compile("\n".join(snippets), "cuda.md", "exec"), {})
