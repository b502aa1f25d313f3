"""Update rules: `define` makes one from a NumPy function of one element, and five are built in."""

from ._built_in import adagrad, adam, adamw, lion, sgd
from ._define import define
from ._rule import Rule

__all__ = ["Rule", "adagrad", "adam", "adamw", "define", "lion", "sgd"]
