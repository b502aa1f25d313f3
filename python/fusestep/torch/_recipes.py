"""Private: what differs between the PyTorch optimizers: the rule, and the keys of its settings and state."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import rules
from .._slots.bits import Bits
from ..kernels.rules import Slot, Slots
from ..kernels.tables import AnyGroup
from ..rules._built_in import BuiltInRule
from ..rules._rule import REQUIRED, Rule


class Recipe:
    """That of `Optimizer`, whose state has the rule's own names. PyTorch's classes have other keys.

    Attributes:
        defaults: The hyper-parameters in a group, with defaults that show what kind of value each is.
        keys: The key of each slot in a parameter's entry.
        optional: The slots that an entry may lack, since a setting can switch them on later.
        name: What a group holds under "rule". PyTorch's classes have no such key.
    """

    def __init__(self, rule: Rule) -> None:
        self.rule, self.title, self.defaults = rule, rule.__name__, dict(rule._defaults)
        self.keys = {slot: slot.name for slot in rule._slots}
        self.name: str | None = rule._stored_name

    @functools.cached_property
    def optional(self) -> set[Slot]:
        if any(default is REQUIRED for default in self.rule._defaults.values()):
            return set()
        return set(self.keys) - set(self.rule._group({}).slots)

    @property
    def counts_from_its_buffer(self) -> bool:
        """PyTorch's SGD has no count. It takes its first step whenever it finds no momentum buffer."""
        return self.rule is rules.sgd

    def groups(self, settings: Sequence[Mapping[str, Any]]) -> list[AnyGroup]:
        """Those of one step, for each parameter group's hyper-parameters."""
        return list(map(self.rule._group, settings))


class Form(NamedTuple):
    """Which state a parameter has, under which keys and in which formats."""

    recipe: Recipe
    slots: Slots
    bits: Bits

    def bits_of(self, slot: Slot) -> Bits:
        return self.bits._replace(moment=32) if slot.kind == "exact" else self.bits


class _StandIn(Recipe):
    """For a class that replaces one of PyTorch's, and exchanges state with it."""

    def __init__(self, rule: Rule, title: str, keys: Sequence[str]) -> None:
        super().__init__(rule)
        self.title, self.keys, self.name = title, dict(zip(rule._slots, keys, strict=True)), None


class _Adam(_StandIn):
    def __init__(self, title: str) -> None:
        super().__init__(rules.adam, title, ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"))
        self.defaults["decoupled_weight_decay"] = False
        self.optional = set(self.rule._slots[2:])

    def groups(self, settings: Sequence[Mapping[str, Any]]) -> list[AnyGroup]:
        """Without an L2 penalty Adam is AdamW, whose kernels need no compiler and run on GPUs too."""
        hypers = [dict(each) for each in settings]
        has_l2 = [
            not hyper.pop("decoupled_weight_decay") and rules.adam._hyper(hyper)["weight_decay"] > 0
            for hyper in hypers
        ]
        if not any(has_l2):
            return list(map(rules.adamw._group, hypers))
        if self is ADAMW:
            raise ValueError(
                "decoupled_weight_decay=False is not supported: that is Adam's L2 penalty, not AdamW's; use "
                "fusestep.torch.Adam"
            )
        each_rule = (rules.adam if l2 else rules.adamw for l2 in has_l2)
        return list(map(BuiltInRule._traced_group, each_rule, hypers))  # type: ignore[arg-type]


ADAMW, ADAM, SGD = _Adam("AdamW"), _Adam("Adam"), _StandIn(rules.sgd, "SGD", ["momentum_buffer"])
