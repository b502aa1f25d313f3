"""Private: the step on Keras's PyTorch back end, where it writes over the variables' own tensors."""

from typing import Any

import numpy as np
import torch

from .. import _arrays
from .._arrays.structure import Structure
from .._engine import options as _options
from .._engine.engine import Engine
from .._engine.table import BoundTable
from ..kernels.tables import Groups, Rows
from ..torch import _threads
from ..torch._plain import readable
from ..torch._sharding import is_dtensor
from ._hooks import in_stateless_scope
from ._request import Request


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def step(request: Request) -> Any:
    """Returns whether the step was skipped."""
    names = tuple(row["params"].path for row in request.rows)
    if sharded := [row["params"].path for row in request.rows if is_dtensor(row["params"].value)]:
        raise TypeError(
            f"{sharded[0]} is sharded, which fusestep.keras.AdamW supports only on the JAX back end; "
            "use that, or keras.optimizers.AdamW"
        )
    # `stateless_apply` must leave the tensors that it was given alone.
    stateless = in_stateless_scope()
    tensors = [
        {key: x.value.clone() if stateless else x.value for key, x in row.items()} for row in request.rows
    ]
    structure = Structure("variables", len(names), names)

    def column(key: str) -> _arrays.Column:
        found = (row.get(key) for row in tensors)
        flat = (x.view(-1) if x is not None and key.endswith("_scales") else x for x in found)
        return _arrays.read_entries(key, structure, tuple(flat))

    state = {key: column(key) for key in set().union(*tensors)}
    params, base = state.pop("params"), request.group
    grads = _arrays.read_entries("grads", structure, tuple(readable(x.to_dense()) for x in request.grads))
    decay = _options.scalar("weight_decay", request.weight_decay, None, _options.scheduled)
    groups = Groups([base._replace(weight_decay=decay), base], [0 if x else 1 for x in request.decays])
    groups.rates[:] = _options.scalar("learning_rate", request.learning_rate, None, _options.scheduled)
    rows = Rows(groups, np.full(len(names), int(request.steps), np.int64))
    rows.records["position"] = request.positions
    engine = Engine(None)
    engine.use_threads(_threads.current())
    result = BoundTable(engine, params, state, rows, request.options, grads=grads).step()
    if stateless:
        for row, stepped in zip(request.rows, tensors, strict=True):
            for key, variable in row.items():
                variable.assign(stepped[key])
    return result.skipped
