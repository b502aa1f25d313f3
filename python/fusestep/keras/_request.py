"""Private: one step, as the optimizer hands it to the module for Keras's back end."""

from typing import Any, NamedTuple

from ..kernels.protocol import StepOptions
from ..kernels.tables import Group


class Request(NamedTuple):
    """Tensors are the back end's own, and each list has an entry for each variable that has a gradient."""

    rows: list[dict[str, Any]]  # Keras variables, under the fields of fusestep_adamw_args that take them
    grads: list[Any]
    decays: list[bool]
    positions: list[int]  # among the variables that the optimizer was built with, for the random bits
    steps: Any  # taken so far
    learning_rate: Any
    weight_decay: Any
    group: Group  # without its decay
    options: StepOptions
