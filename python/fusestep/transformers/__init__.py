"""Makes Hugging Face's `Trainer` step with fusestep, in one call."""

from .. import _extras

with _extras.needed_by(__name__, extra="transformers"):
    from ._fuse import fuse

__all__ = ["fuse"]
