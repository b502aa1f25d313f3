"""Private: the name under which pickles from 0.1.0 hold this class. See jax/_adamw.py."""

from ._slots.bits import Bits as Bits
