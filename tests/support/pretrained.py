"""The real distilgpt2, and a cheap way to train it."""

import contextlib
import ctypes
import sys

import pytest
import torch

_NAME = "distilbert/distilgpt2"


def distilgpt2(dtype, text):
    """The model without dropout, and the text's tokens."""
    with pytest.MonkeyPatch.context() as patch:
        # Hub kernels are further downloads, and our kernels/ folder shadows their package.
        patch.setenv("USE_HUB_KERNELS", "NO")
        patch.setitem(sys.modules, "kernels", None)
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(_NAME, dtype=dtype).eval()
        return model, transformers.AutoTokenizer.from_pretrained(_NAME)(text, return_tensors="pt").input_ids


@contextlib.contextmanager
def frugal():
    """Faulting in fresh pages for each gradient, or spinning on a busy machine, costs many times the work."""
    libc, threads = ctypes.CDLL(None), torch.get_num_threads()
    trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
    libc.mallopt(mmap_max, 0), libc.mallopt(trim_threshold, -1)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        # The values that glibc reaches by itself once large blocks have been freed.
        for option, value in [(mmap_max, 2**16), (mmap_threshold, 2**25), (trim_threshold, 2**26)]:
            libc.mallopt(option, value)
        libc.malloc_trim(0)
