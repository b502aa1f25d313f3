"""Private: launches a traced function on the replicas, and stores the variables' new values."""

import copy
import weakref
from typing import Any

import jax
import numpy as np

from .._variables import jitted
from . import _devices
from ._arguments import Arguments
from ._executables import Executable
from ._lowering import RunVerdict, Safety, TracedFunction
from ._per_replica import PerReplica
from ._signals import uninterrupted
from ._trace import error_position


class ReplicaProgram:
    """An executable, bound to one trace's variables. It keeps none of them alive."""

    def __init__(self, traced: TracedFunction, executable: Executable) -> None:
        trace, self._devices, self._executable = traced.trace, traced.devices, executable
        self._results, self._static_results = traced.results, traced.static_results
        self._safety, self._compared = traced.safety, traced.compared
        self._errors, self._error_structure = trace.errors, traced.error_structure
        self._owners = [weakref.ref(entry.owner) for entry in traced.written + traced.read + traced.fed]
        self._written, self._variables = len(traced.written), len(traced.written) + len(traced.read)
        self._feeds = [entry.get for entry in traced.fed]
        self._are_settings = [entry.is_setting for entry in traced.fed]
        self._constants = [self._devices.replicate(constant) for constant in traced.constants]
        self._watches = [(weakref.ref(watch.owner), watch.get, watch.seen) for watch in trace.watches]
        self.after_launch = trace.launch_checks
        self.has_run = False

    def owners(self) -> list[Any] | None:
        """The variables and optimizers that `launch` needs, or None if the function must be traced again."""
        for reference, get, seen in self._watches:
            if (owner := reference()) is None or get(owner) != seen:
                return None
        owners = [reference() for reference in self._owners]
        return None if any(owner is None for owner in owners) else owners

    def _raise_for(self, verdict: RunVerdict | None, variables: list[Any]) -> None:
        if verdict is None or not np.asarray(verdict.alarm):
            return
        verdict = jax.device_get(verdict)
        if (error := jax.tree.unflatten(self._error_structure, verdict.error)) is not None:
            if (position := error_position(error)) is not None:
                raise copy.copy(self._errors[position])
            error.throw()  # for the function's own checks
        compared = zip(self._compared, verdict.diverged, strict=True)
        if labels := [variables[position]._label for position, diverged in compared if diverged.any()]:
            raise ValueError(
                f"the replicas wrote different values to {labels[0]}, whose copies must stay the same. Give "
                'it an aggregation or synchronization="on_read", or all-reduce what is written. An optimizer '
                "needs the same rate and multiplier on all replicas, and the same gradients if it does not "
                "sum them"
            )

    def launch(self, owners: list[Any], arguments: Arguments) -> Any:
        devices, (program, checks) = self._devices, self._executable
        variables, count = owners[: self._variables], self._written
        # A host variable has a lock of its own, for which no thread may wait while it holds the devices'.
        fed = [get(owner) for get, owner in zip(self._feeds, owners[self._variables :], strict=True)]
        jitted.before_write(variables[:count])
        with _devices.lock:
            if devices.pending and any(variable._is_pending for variable in variables):
                devices.initialize_pending()
            if not devices.is_one_process:
                settings = [x for x, is_setting in zip(fed, self._are_settings, strict=True) if is_setting]
                devices.require_agreement(variables, settings)
            arrays = [variable._array for variable in variables]
            operands = arrays[:count], arrays[count:], fed, arguments.own, arguments.shared, self._constants
            if checks is not None:
                self._raise_for(checks(*operands), variables)
            if keeps_old_values := self._safety is Safety.KEEPS_OLD_VALUES:
                new, results, verdict = jax.block_until_ready(program(*operands))
                self._raise_for(verdict, variables)
            with uninterrupted():
                if not keeps_old_values:
                    new, results, _ = program(*operands)
                for variable, array in zip(variables, new, strict=False):
                    variable._array = array
                self.has_run = True
            if devices.waits_for_launches:
                jax.block_until_ready(new[:1] or results[:1])  # all outputs are ready together
        remaining = iter(results)
        leaves = [PerReplica(devices, next(remaining)) if x is None else x for x in self._static_results]
        return jax.tree.unflatten(self._results, leaves)
