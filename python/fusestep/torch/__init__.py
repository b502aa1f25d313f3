"""Drop-ins for PyTorch's AdamW, Adam, SGD and `clip_grad_norm_`, and an optimizer for any rule."""

from .. import _extras

with _extras.needed_by(__name__, extra="torch"):
    from ._classes import SGD, Adam, AdamW, Optimizer
    from ._clip import clip_grad_norm_

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "clip_grad_norm_"]
