"""Private: traces a function as one replica sees it, and lowers it to one program for all replicas."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from .._variables.reads import read_if_variable
from . import _analysis, _collectives, _devices
from ._arguments import NUMBERS, Arguments
from ._collectives import AXIS
from ._devices import EACH, SAME, as_share, on_each_replica, own_share
from ._placement import DistributedVariable, ReplicaPlacement
from ._trace import Input
from ._training import TrainingTrace

# Below this many bytes, copying what a program writes takes less time than a launch for its checks.
_WORTH_A_LAUNCH = 256 * 1024


class Safety(enum.Enum):
    """How a launch makes sure that a failure changes no variable."""

    # The program cannot fail, and so writes in the variables' own memory.
    NOT_NEEDED = enum.auto()
    # The checks are cheap, and run first as a program of their own. The rest then cannot fail.
    CHECKS_FIRST = enum.auto()
    # The program writes to new memory, and the old values stay until it has succeeded.
    KEEPS_OLD_VALUES = enum.auto()


class RunVerdict(NamedTuple):
    """What a program's checks have found. The host fetches more than `alarm` only if that is true."""

    alarm: jax.Array
    error: list[jax.Array]  # the leaves of a `checkify.Error`
    diverged: list[jax.Array]  # for each variable that is compared


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, (jax.Array, np.ndarray, np.generic, *NUMBERS))


class TracedFunction:
    """A function's jaxpr, and the SPMD program around it. Making one runs the function's Python.

    The program's operands are six lists: the variables that it writes, those that it only reads, values that
    are fed from the host, the function's own and shared arguments, and the arrays that it closes over.
    """

    def __init__(
        self, placement: ReplicaPlacement, function: Callable[..., Any], arguments: Arguments, is_kept: bool
    ) -> None:
        self.devices, self._arguments = placement.devices, arguments
        self.error_structure: Any = None  # lowering sets it

        def flat_function(own: list[Any], shared: list[Any]) -> list[jax.Array]:
            self.trace.watches.clear()
            with placement.entered(), self.trace.current({}):
                leaves, self.results = jax.tree.flatten(arguments.call(function, own, shared))
                leaves = [read_if_variable(leaf) for leaf in leaves]
            # None marks the arrays; it is never a leaf itself.
            self.static_results = [None if _is_array(leaf) else leaf for leaf in leaves]
            return [_devices.as_jax_array("a result of run()", leaf) for leaf in leaves if _is_array(leaf)]

        def on_a_replica(own: list[Any], shared: list[Any]) -> None:
            self.trace = TrainingTrace(placement, is_kept)
            try:
                self._jaxpr = jax.make_jaxpr(flat_function)(own_share(own), shared)
                if self.trace.outdated_a_loop:
                    self._jaxpr = jax.make_jaxpr(lambda *args: flat_function(*args))(own_share(own), shared)
                self._sort_inputs()
                self._analyze()
            except BaseException:
                self.trace.undo()
                raise

        mapped = on_each_replica(self.devices.mesh, on_a_replica, (EACH, SAME), None)
        jax.eval_shape(mapped, arguments.own, arguments.shared)

    def _sort_inputs(self) -> None:
        self.written: list[Input] = []
        self.read: list[Input] = []
        self.fed: list[Input] = []
        for entry in self.trace.inputs.values():
            if not isinstance(entry.owner, DistributedVariable):
                self.fed.append(entry)
            else:
                (self.written if entry.owner._serial in self.trace.written else self.read).append(entry)
        # As operands, arrays stay out of the lowered text, so that other contents need no other executable.
        ours = {id(entry.ref) for entry in self.trace.inputs.values()}
        others = [constant for constant in self._jaxpr.consts if id(constant) not in ours]
        self.constants = [x for x in others if isinstance(jax.typeof(x), jax.core.ShapedArray)]
        # What remains is a `jax.Ref` of the user's own, to which an executable is bound.
        self.has_other_constants = len(others) > len(self.constants)

    def _analyze(self) -> None:
        jaxpr = self._jaxpr.jaxpr
        self.survey = _analysis.Survey(jaxpr)
        variable_of = dict(zip(map(id, self._jaxpr.consts), jaxpr.constvars, strict=True))
        for entry in self.written:
            serial, ref = entry.owner._serial, variable_of.get(id(entry.ref))
            dtypes = serial in self.trace.assigned and self.trace.rounded_reads.get(serial)
            if dtypes and _analysis.is_rounded_into(jaxpr, ref, dtypes):
                raise ValueError(
                    f"the value for {entry.owner._label} was computed from its autocast read, and would "
                    "round its storage; compute it outside the scope, or write the change with assign_sub"
                )
        # The positions of the written variables whose copies are compared at the end.
        self.compared = self._may_diverge(variable_of)
        if not (self.survey.has_checks or self.compared or self.survey.has_callbacks):
            self.safety = Safety.NOT_NEEDED
        elif self._checks_can_go_first():
            self.safety = Safety.CHECKS_FIRST
        else:
            self.safety = Safety.KEEPS_OLD_VALUES

    def _may_diverge(self, variable_of: dict[int, Any]) -> list[int]:
        """Comparing copies is dear, so those that provably agree, as after a usual step, are left out."""
        jaxpr, devices = self._jaxpr.jaxpr, self.devices
        mirrored = [at for at, entry in enumerate(self.written) if entry.owner._is_mirrored]
        if devices.count == 1 or not mirrored:
            return []
        inputs = [entry.ref for entry in self.written + self.read if not entry.owner._is_mirrored]
        arguments = jaxpr.invars[: len(self._arguments.own)]
        # Each process has Python values of its own, down to the numbers in the program.
        suspects = set() if devices.is_one_process else self.trace.assigned
        if not devices.is_one_process:
            inputs += [*self.constants, *(entry.ref for entry in self.fed if not entry.is_setting)]
            arguments = jaxpr.invars
        differing = _analysis.may_differ(
            jaxpr, [*arguments, *(variable_of[id(x)] for x in inputs if id(x) in variable_of)]
        )
        return [
            at
            for at in mirrored
            if variable_of.get(id(self.written[at].ref)) in differing
            or self.written[at].owner._serial in suspects
        ]

    def _checks_can_go_first(self) -> bool:
        """Running part of the program twice must be unseen and cheap, and must save a large copy."""
        if self.compared or self.survey.has_outside_effects or self.has_other_constants:
            return False
        jaxpr = self._jaxpr.jaxpr
        size = sum(entry.owner.size * entry.owner.dtype.itemsize for entry in self.written)
        return size >= _WORTH_A_LAUNCH and _analysis.checks_are_cheap(
            jaxpr, [*jaxpr.constvars, *jaxpr.invars]
        )

    def _evaluate(self, written: Any, read: Any, fed: Any, own: Any, shared: Any, constants: Any) -> Any:
        inputs = zip(self.written + self.read + self.fed, written + read + as_share(fed), strict=True)
        stand_ins = {id(entry.ref): jax.new_ref(share) for entry, share in inputs}
        stand_ins.update(zip(map(id, self.constants), constants, strict=True))
        consts = [stand_ins.get(id(constant), constant) for constant in self._jaxpr.consts]
        results = jax.core.eval_jaxpr(self._jaxpr.jaxpr, consts, *own_share(own), *shared)
        return [jax.freeze(stand_ins[id(entry.ref)]) for entry in self.written], as_share(results)

    def _on_a_replica(self, *operands: Any) -> tuple[Any, Any, RunVerdict | None]:
        """Gives the variables' new values, the function's results, and a verdict if anything is checked."""
        if self.survey.has_checks:
            error, (new, results) = checkify.checkify(self._evaluate)(*operands)
        else:
            error, (new, results) = None, self._evaluate(*operands)
        diverged = [_collectives.differs_from_neighbour(new[position]) for position in self.compared]
        # Every process must hear of every replica's failure.
        error, diverged = jax.lax.all_gather((error, diverged), AXIS)
        details, self.error_structure = jax.tree.flatten(error)
        alarms = [flags.any() for flags in (*details, *diverged) if flags.dtype == bool]
        return new, results, RunVerdict(jnp.stack(alarms).any(), details, diverged) if alarms else None

    def _lower(self, function: Callable[..., Any], outputs: Any, **options: Any) -> jax.stages.Lowered:
        """Lowering needs no array on any device."""
        devices, specs = self.devices, (EACH, EACH, SAME, EACH, SAME, SAME)

        def stand_ins(entries: Sequence[Input], *leading: int) -> list[Any]:
            return [jax.ShapeDtypeStruct((*leading, *x.ref.shape[1:]), x.ref.dtype) for x in entries]

        def shardings(specs: Any) -> Any:
            return jax.tree.map(lambda spec: jax.NamedSharding(devices.mesh, spec), specs)

        return jax.jit(
            on_each_replica(devices.mesh, function, specs, outputs),
            in_shardings=shardings(specs),
            out_shardings=shardings(outputs),
            **options,
        ).lower(
            stand_ins(self.written, devices.count),
            stand_ins(self.read, devices.count),
            stand_ins(self.fed),
            self._arguments.own,
            self._arguments.shared,
            [jax.ShapeDtypeStruct(constant.shape, constant.dtype) for constant in self.constants],
        )

    def lower(self) -> jax.stages.Lowered:
        # Were unused operands dropped, two programs that use different ones could have the same text.
        donated = () if self.safety is Safety.KEEPS_OLD_VALUES else 0
        return self._lower(self._on_a_replica, (EACH, EACH, SAME), donate_argnums=donated, keep_unused=True)

    def lower_checks(self) -> jax.stages.Lowered:
        """The program without all that its verdict does not need."""
        return self._lower(lambda *operands: self._on_a_replica(*operands)[-1], SAME)
