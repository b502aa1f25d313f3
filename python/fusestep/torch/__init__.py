"""Drop-in replacements for `torch.optim.AdamW` and `torch.nn.utils.clip_grad_norm_`."""

from ._adamw import AdamW
from ._clip import clip_grad_norm_

__all__ = ["AdamW", "clip_grad_norm_"]
