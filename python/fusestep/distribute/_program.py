"""Private: one function, traced and compiled for all replicas, with the variables that it uses."""

import copy
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.extend.core
import numpy as np
from jax.experimental import checkify

from .._arrays import torch_tensors
from .._arrays.numpy_arrays import is_masked
from .._variables import values
from .._variables.autocast import enable_auto_cast_variables
from .._variables.reads import read_if_variable
from . import _devices
from ._collectives import AXIS
from ._devices import EACH, SAME, Devices, as_share, on_each_replica, own_share
from ._fingerprint import fingerprint
from ._per_replica import PerReplica
from ._trace import Input, RunTrace
from ._variables import DistributedVariable

if TYPE_CHECKING:
    from ._strategy import Strategy

_ARGUMENT = "an argument of run()"
_NUMBERS = (int, float, complex)
_COLLECTIVES = ("all_", "pmax", "pmin", "ppermute", "psum", "reduce_scatter")


def _checked_argument(leaf: Any) -> Any:
    if type(leaf) is int:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(int))
        if not limits.min <= leaf <= limits.max:
            raise ValueError(f"{_ARGUMENT} is out of range for {limits.dtype}")
    # Otherwise a tensor would count by its identity, whatever it holds, and a mask would be dropped.
    elif torch_tensors.is_tensor(leaf) or is_masked(leaf):
        return values.as_array(_ARGUMENT, leaf)
    return leaf


class Arguments:
    """Arrays and numbers are operands. The other leaves, `True` among them, are part of the program."""

    def __init__(self, devices: Devices, args: Sequence[Any]) -> None:
        leaves, self.structure = jax.tree.flatten(tuple(args))
        self.statics: list[Any] = []
        self.own: list[Any] = []
        self.shared: list[Any] = []
        kinds = []
        for leaf in map(_checked_argument, leaves):
            if isinstance(leaf, PerReplica):
                kind, leaf = "own", leaf._on(devices)
            elif isinstance(leaf, np.ndarray | np.generic):
                kind, leaf = "shared", _devices.narrowed(_ARGUMENT, np.asarray(leaf))
            elif isinstance(leaf, jax.Array):
                kind, leaf = "shared", jax.device_put(leaf, devices.same)
            else:
                kind = "shared" if type(leaf) in _NUMBERS else "statics"
            kinds.append(kind)
            getattr(self, kind).append(leaf)
        self._kinds = tuple(kinds)
        types = map(jax.typeof, self.own + self.shared)
        self.signature = self.structure, self._kinds, *((x.shape, x.dtype, x.weak_type) for x in types)

    def filled_with(self, own: Sequence[Any], shared: Sequence[Any]) -> Any:
        sources = {"own": iter(own), "shared": iter(shared), "statics": iter(self.statics)}
        return jax.tree.unflatten(self.structure, [next(sources[kind]) for kind in self._kinds])


def _equations(jaxpr: Any, conditional: bool = False) -> Iterator[tuple[str, bool]]:
    """Each primitive's name, and whether a replica may skip it."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        yield name, conditional
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _equations(inner, conditional or name in ("cond", "while"))


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, (jax.Array, np.ndarray, np.generic, *_NUMBERS))


class Traced:
    """The function's jaxpr, and the SPMD program around it."""

    def __init__(self, strategy: "Strategy", function: Callable[..., Any], arguments: Arguments) -> None:
        self.devices, self._arguments = strategy._devices, arguments

        def flat_function(own: list[Any], shared: list[Any]) -> list[jax.Array]:
            self.trace.watches.clear()
            with strategy._entered(), self.trace.current({}), enable_auto_cast_variables(None):
                leaves, self.results = jax.tree.flatten(function(*arguments.filled_with(own, shared)))
                leaves = [read_if_variable(leaf) for leaf in leaves]
            # None marks the arrays; it is never a leaf itself.
            self.static_results = [None if _is_array(leaf) else leaf for leaf in leaves]
            return [_devices.as_jax_array("a result of run()", leaf) for leaf in leaves if _is_array(leaf)]

        def on_a_replica(own: list[Any], shared: list[Any]) -> None:
            self.trace = RunTrace(strategy)
            try:
                self._jaxpr = jax.make_jaxpr(flat_function)(own_share(own), shared)
                if self.trace.outdated_a_loop:
                    self._jaxpr = jax.make_jaxpr(lambda *args: flat_function(*args))(own_share(own), shared)
                self._inspect()
            except BaseException:
                self.trace.undo()
                raise

        jax.eval_shape(
            on_each_replica(self.devices.mesh, on_a_replica, (EACH, SAME), None),
            arguments.own,
            arguments.shared,
        )
        self.written: list[Input] = []
        self.read: list[Input] = []
        self.fed: list[Input] = []
        for entry in self.trace.inputs.values():
            if not isinstance(entry.owner, DistributedVariable):
                self.fed.append(entry)
            else:
                (self.written if id(entry.owner) in self.trace.written else self.read).append(entry)

    def _inspect(self) -> None:
        equations = set(_equations(self._jaxpr.jaxpr))
        if any(conditional and name.startswith(_COLLECTIVES) for name, conditional in equations):
            raise RuntimeError(
                "an aggregated write, apply_gradients or an all-reduce is inside a lax.cond or while_loop, "
                "where a replica that skipped it would leave the others waiting; every replica must reach it"
            )
        self._has_checks = any(name == "check" for name, _ in equations)
        # A program that may fail cannot be given the variables' memory to write in.
        self.may_fail = self._has_checks or any("callback" in name for name, _ in equations)

    def _evaluate(self, written: Any, read: Any, fed: Any, own: Any, shared: Any) -> Any:
        inputs = zip(self.written + self.read + self.fed, written + read + as_share(fed), strict=True)
        refs = {id(entry.ref): jax.new_ref(share) for entry, share in inputs}
        constants = [refs.get(id(constant), constant) for constant in self._jaxpr.consts]
        results = jax.core.eval_jaxpr(self._jaxpr.jaxpr, constants, *own_share(own), *shared)
        return [jax.freeze(refs[id(entry.ref)]) for entry in self.written], as_share(results)

    def _on_a_replica(self, *operands: Any) -> Any:
        if not self._has_checks:
            return *self._evaluate(*operands), None
        verdict, outputs = checkify.checkify(self._evaluate)(*operands)
        # Every process must hear of every replica's error.
        return *outputs, jax.lax.all_gather(verdict, AXIS)

    def lower(self) -> jax.stages.Lowered:
        """It needs no array on any device."""
        devices = self.devices

        def stand_ins(entries: list[Input], *leading: int) -> list[Any]:
            return [jax.ShapeDtypeStruct((*leading, *x.ref.shape[1:]), x.ref.dtype) for x in entries]

        specs = EACH, EACH, SAME, EACH, SAME
        return jax.jit(
            on_each_replica(devices.mesh, self._on_a_replica, specs, (EACH, EACH, SAME)),
            in_shardings=tuple(jax.NamedSharding(devices.mesh, spec) for spec in specs),
            out_shardings=(devices.each, devices.each, devices.same),
            donate_argnums=() if self.may_fail else 0,
        ).lower(
            stand_ins(self.written, devices.count),
            stand_ins(self.read, devices.count),
            stand_ins(self.fed),
            self._arguments.own,
            self._arguments.shared,
        )


class Program:
    """It keeps none of the user's objects alive, and cannot run once one that it needs has died."""

    def __init__(self, traced: Traced) -> None:
        trace = traced.trace
        self._devices, self._compiled = traced.devices, traced.lower().compile()
        self._results, self._static_results = traced.results, traced.static_results
        self._may_fail, self._errors, self.afterwards = traced.may_fail, trace.errors, trace.afterwards
        self._owners = [weakref.ref(entry.owner) for entry in traced.written + traced.read + traced.fed]
        self._written, self._variables = len(traced.written), len(traced.written) + len(traced.read)
        self._feeds = [entry.get for entry in traced.fed]
        self._watches = [(weakref.ref(x.owner), x.get, x.seen.parts) for x in trace.watches]
        self.has_run = False

    def owners(self) -> list[Any] | None:
        """What `run` needs, or None if the function has to be traced again."""
        for reference, get, parts in self._watches:
            if (owner := reference()) is None or fingerprint(get(owner)).parts != parts:
                return None
        owners = [reference() for reference in self._owners]
        return None if any(owner is None for owner in owners) else owners

    def _raise_for(self, verdict: checkify.Error) -> None:
        if ours := re.search(r"<fusestep error (\d+)>", verdict.get() or ""):
            raise copy.copy(self._errors[int(ours[1])])
        verdict.throw()  # for the function's own checks

    def run(self, owners: list[Any], arguments: Arguments) -> Any:
        variables, count = owners[: self._variables], self._written
        with _devices.lock:
            if self._devices.pending and any(variable._is_pending for variable in variables):
                self._devices.initialize_pending()
            fed = [get(owner) for get, owner in zip(self._feeds, owners[self._variables :], strict=True)]
            arrays = [variable._array for variable in variables]
            operands = arrays[:count], arrays[count:], fed, arguments.own, arguments.shared
            if self._may_fail:
                new, results, verdict = jax.block_until_ready(self._compiled(*operands))
                if verdict is not None:
                    self._raise_for(jax.device_get(verdict))
            with _devices.uninterrupted():
                if not self._may_fail:
                    new, results, _ = self._compiled(*operands)
                for variable, array in zip(variables, new, strict=False):
                    variable._array = array
                self.has_run = True
        remaining = iter(results)
        leaves = [
            PerReplica(self._devices, next(remaining)) if x is None else x for x in self._static_results
        ]
        return jax.tree.unflatten(self._results, leaves)
