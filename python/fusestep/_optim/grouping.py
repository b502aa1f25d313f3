"""Private: sorts a call's tensors into groups, by the hyper-parameters that each of them has."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays.structure import Structure, is_one_value
from .._engine import options as _options
from ..kernels.tables import AnyGroup, Array, Groups
from ..rules._rule import Rule


def groups_for(
    rule: Rule, hyper: Mapping[str, Any], rates: Sequence[Any], structure: Structure, lazy_rows: bool
) -> tuple[Groups, Array]:
    """The groups, and each one's entry of `rates`."""
    rule._check_names(hyper)
    varying = {
        name: _options.per_tensor(name, value, structure, rule._number_check(name))
        for name, value in hyper.items()
        if rule._takes_one_number(name) and not is_one_value(value)
    }

    def group_for(values: tuple[Any, ...]) -> AnyGroup:
        return rule._group({**hyper, **dict(zip(varying, values, strict=True))})._replace(lazy_rows=lazy_rows)

    settings = list(zip(*varying.values(), strict=True)) or [()] * structure.length
    groups, group_rates = _options.make_groups(rates, settings, group_for)
    if not structure.length:  # a table with no row still needs its rule
        return Groups([rule._group({name: hyper[name] for name in hyper.keys() - varying})], []), np.zeros(1)
    return groups, group_rates
