"""Keras 3's AdamW, fused on the JAX and PyTorch back ends."""

from .. import _extras

with _extras.needed_by(__name__, extra="keras"):
    from ._adamw import AdamW

__all__ = ["AdamW"]
