"""Drop-in replacements for `torch.optim.AdamW` and `torch.nn.utils.clip_grad_norm_`."""

from .. import _extras

with _extras.needed_by(__name__, extra="torch"):
    from ._adamw import AdamW
    from ._clip import clip_grad_norm_

__all__ = ["AdamW", "clip_grad_norm_"]
