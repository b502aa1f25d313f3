"""The real distilgpt2."""

import sys

import pytest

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
