"""Private: `run`, which traces its function at every call, and `function`, which keeps the programs."""

import threading
from collections.abc import Callable
from typing import Any

import jax

from .._variables import replicas
from .._variables.autocast import scope_dtype
from ._arguments import Arguments
from ._executables import Executables, keep_newest
from ._lowering import TracedFunction
from ._placement import ReplicaPlacement
from ._program import ReplicaProgram
from ._trace import refuse_under_jax

# What a `strategy.function` keeps, by signature.
Programs = dict[Any, ReplicaProgram]

# Those of JAX's settings that change what a program computes.
_JAX_SETTINGS = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
)


class ProgramRunner:
    def __init__(self, placement: ReplicaPlacement) -> None:
        self._placement, self._executables = placement, Executables()
        # A trace may make an optimizer's state, and take it back if the launch fails. No other may see that.
        self._tracing = threading.RLock()

    def _trace_and_launch(
        self, function: Callable[..., Any], arguments: Arguments, programs: Programs | None, key: Any
    ) -> tuple[ReplicaProgram, Any]:
        with self._tracing:
            scope, program = replicas.current.placement, None
            try:
                traced = TracedFunction(self._placement, function, arguments, programs is not None)
            finally:
                # A signal can skip a context manager's exit, and the user's handler may then want to save.
                replicas.current.placement, replicas.current.trace = scope, None
            try:
                program = ReplicaProgram(traced, self._executables.get(traced, function))
                owners = [entry.owner for entry in traced.written + traced.read + traced.fed]
                results = program.launch(owners, arguments)
            except BaseException:
                if program is None or not program.has_run:
                    traced.trace.undo()
                raise
            if traced.trace.made_state:
                # The next call must be traced too: it may make other variables, or use these and branch.
                self._placement.devices.initialize_pending()
            elif programs is not None:
                keep_newest(programs, key, program)
        return program, results

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, programs: Programs | None) -> Any:
        """Traces `function`, unless `programs` has one that is still good for this signature."""
        refuse_under_jax("run()" if programs is None else "a strategy.function()")
        arguments, key, program = Arguments(self._placement.devices, args, kwargs), None, None
        if programs is not None:
            key = arguments.signature(), scope_dtype(), *[setting.value for setting in _JAX_SETTINGS]
            program = programs.get(key)
        if program is not None and (owners := program.owners()) is not None:
            results = program.launch(owners, arguments)
        else:
            program, results = self._trace_and_launch(function, arguments, programs, key)
        for check in program.after_launch:
            check()
        return results
