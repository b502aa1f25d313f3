"""The GPT-2 on which the backward modes and the hosts are timed: 50 M parameters with six layers."""

from typing import Any

import torch

from bench.trainers import TOKENS, import_transformers

LAYERS, VOCABULARY, LR = 6, 8192, 5e-5


def new_model(dtype: torch.dtype, layers: int = LAYERS) -> Any:
    transformers = import_transformers()
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_layer=layers,
        activation_function="gelu_pytorch_tanh",  # GPT-2's own formula, as one operation
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
        use_cache=False,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def new_batch() -> dict[str, torch.Tensor]:
    tokens = torch.randint(VOCABULARY, (1, TOKENS))
    return {"input_ids": tokens, "labels": tokens}
