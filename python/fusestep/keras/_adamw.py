"""Private module: the Keras optimizer. It replaces the clip, the decay and the update, and nothing else."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
from keras import ops

from .._arrays.structure import refuse_used_up
from .._engine import options as _options
from .._slots.bits import read_bits
from ..kernels.protocol import Clipping, StepOptions
from ..kernels.tables import Group
from . import _state
from ._exclusions import Exclusions
from ._hooks import get_autocast_scope, in_stateless_scope
from ._request import Request

_BACKEND = keras.config.backend()
_IS_FUSED = _BACKEND in ("jax", "torch")
if _BACKEND == "jax":
    from ._on_jax import step as _fused_step
elif _BACKEND == "torch":
    from ._on_torch import step as _fused_step


def _is_one_of(value: Any, dtypes: Sequence[str]) -> bool:
    return hasattr(value, "dtype") and keras.backend.standardize_dtype(value.dtype) in dtypes


def _widened(value: Any) -> Any:
    """A variable's tensor, and float32 in place of 16 bits. Anything else passes."""
    value = value.value if isinstance(value, keras.Variable) else value
    return ops.cast(value, "float32") if _is_one_of(value, _state.NARROW) else value


def _listed(name: str, entries: Any) -> list[Any]:
    refuse_used_up(name, entries, listed := [] if entries is None else list(entries))
    return listed


def _gradient(grad: Any, variable: Any) -> Any:
    """As a tensor. The kernels widen a 16-bit one as they read it."""
    dtype = None if _is_one_of(grad, _state.NARROW) else _state.wide_dtype(variable)
    grad = ops.convert_to_tensor(grad, dtype, sparse=False)
    if tuple(grad.shape) != tuple(variable.shape):
        raise ValueError(f"{variable.path} has shape {variable.shape}, but its gradient {tuple(grad.shape)}")
    return grad


def _refuse_overwriting(variables: Sequence[Any]) -> None:
    """Keras averages and overwrites the rounded weights, which undoes the small updates in their masters."""
    if narrow := [x for x in variables if x.dtype in _state.NARROW]:
        raise ValueError(
            f"ema_overwrite_frequency would stall the {narrow[0].dtype} variable {narrow[0].path}: leave it "
            'out, or keep the variables in float32, as the policy "mixed_bfloat16" does'
        )


@keras.saving.register_keras_serializable(package="fusestep")
class AdamW(keras.optimizers.AdamW):  # type: ignore[misc]
    """`keras.optimizers.AdamW` in one fused pass, with float32 masters for 16-bit variables.

    It takes Keras's arguments. `skip_nonfinite`, `master_bits`, `moment_bits` and `seed` are those of
    `fusestep.AdamW`. On a back end other than JAX and PyTorch it runs Keras's own arithmetic.
    """

    # Saved models and pickles name the class, and must not depend on a private module.
    __module__ = "fusestep.keras"

    def __init__(
        self,
        *args: Any,
        skip_nonfinite: bool = False,
        master_bits: int | None = None,
        moment_bits: int | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.skip_nonfinite, self.seed = skip_nonfinite, seed
        self._bits = read_bits(master_bits, moment_bits)
        self._exclusions = Exclusions()
        # Identities, since Keras would take the variables for the optimizer's own. None until the variables
        # of a config's exclusions have been found.
        self._excluded: set[int] | None = set()
        self._skipped: Any = None
        self._missed_a_load = False
        self._settings()

    def _settings(self) -> tuple[Group, StepOptions]:
        """Read at each step, since callbacks set these attributes. In Keras a threshold of 0 is no clip."""
        group = Group(
            _options.beta("beta_1", self.beta_1),
            _options.beta("beta_2", self.beta_2),
            _options.non_negative("epsilon", self.epsilon),
            weight_decay=0.0,
            keras_eps=True,
            amsgrad=bool(self.amsgrad),
            seed=_options.seed(self.seed),
        )
        names = "clipvalue", "clipnorm", "global_clipnorm"
        clipping = Clipping(*(_options.threshold(name, getattr(self, name) or None) for name in names))
        skips = _options.flag("skip_nonfinite", self.skip_nonfinite)
        return group, StepOptions(clipping, skips, compact=self._bits.compact)

    def _arrays_of(self, variable: Any) -> dict[str, Any]:
        if getattr(variable, "overwrite_with_gradient", False):
            return {}
        return _state.arrays_of(variable, self._bits, bool(self.amsgrad))

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """As Keras's, but the exclusions are saved with the optimizer."""
        if isinstance(var_names, str):
            raise TypeError(
                f"var_names must be a list, such as [{var_names!r}]: each letter would be a pattern"
            )
        var_list, var_names = _listed("var_list", var_list), _listed("var_names", var_names)
        if "" in var_names:
            raise ValueError("var_names holds an empty pattern, which would exclude every variable")
        super().exclude_from_weight_decay(var_list, var_names)
        self._exclusions = Exclusions(var_names, [x.path for x in var_list if x.trainable])
        self._excluded = set(map(id, var_list))

    def add_variable_from_reference(
        self, reference_variable: Any, name: Any = None, initializer: Any = "zeros"
    ) -> Any:
        """As Keras's, but in the dtype that the state needs, which is never a 16-bit variable's own."""
        reference = _state.reference(reference_variable, self._arrays_of(reference_variable).get(name))
        return super().add_variable_from_reference(reference, name, initializer)

    def build(self, var_list: Any) -> None:
        """Makes Keras's own variables in Keras's order, and after them any scales and masters."""
        if self.built:
            return
        # A state tree, as of an Orbax checkpoint, gives an unbuilt optimizer the count without the moments.
        if _IS_FUSED and not in_stateless_scope() and self._iterations.numpy():
            raise RuntimeError(
                "iterations was set before this optimizer was built, so any saved moments were dropped. Make "
                "a new optimizer, and call its build(model.trainable_variables) before you load or set it"
            )
        variables = list(var_list)
        needed = list(map(self._arrays_of, variables))
        if self._excluded is None:
            self.exclude_from_weight_decay(self._exclusions.find(variables), self._exclusions.var_names)
        self._exclusions = self._exclusions.placed(self._excluded or set(), variables)
        # The most that an optimizer saves before it is built: the count, the rate and any of the user's.
        self._scalar_count = max(2, len(self.variables))
        super().build(variables)
        moments = {"m": self._momentums, "v": self._velocities, "v_max": self.amsgrad and self._velocity_hats}
        self._rows = [
            {
                array.column: moments[array.column][index]
                if array.slot
                else self.add_variable_from_reference(variable, name)
                for name, array in arrays.items()
            }
            for index, (variable, arrays) in enumerate(zip(variables, needed, strict=True))
        ]
        for row in self._rows:
            for variable in row.values():
                _state.guard_format(variable)

    def _refuse_unfused(self, variables: Sequence[Any]) -> None:
        options = {
            "skip_nonfinite": self.skip_nonfinite,
            "master_bits": self._bits.master < 32,
            "moment_bits": self._bits.moment < 32,
        }
        obstacles = [name for name, is_on in options.items() if is_on]
        obstacles += [f"the {x.dtype} variable {x.path}" for x in variables if x.dtype in _state.NARROW]
        if obstacles:
            raise RuntimeError(
                f"fusestep.keras.AdamW cannot train with {obstacles[0]} on Keras's {_BACKEND} back end; "
                "set KERAS_BACKEND to jax or torch"
            )

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        """As Keras's. A step that is skipped does not count in `iterations`."""
        variables = None if trainable_variables is None else list(trainable_variables)
        if get_autocast_scope() is not None:
            raise RuntimeError(
                "call the optimizer outside a layer: in an autocast scope it would step rounded copies"
            )
        if self._missed_a_load:
            raise RuntimeError(
                "the saved optimizer state was dropped, since this optimizer was not built yet. To resume, "
                "call optimizer.build(model.trainable_variables) and load again. To start afresh from the "
                "weights, load them before compile, or compile with a new optimizer"
            )
        if not _IS_FUSED:
            self._refuse_unfused(self._trainable_variables if variables is None else variables)
        elif self.gradient_accumulation_steps or self.loss_scale_factor:
            grads = list(map(_widened, _listed("grads", grads)))  # Keras would add and divide in 16 bits
        try:
            super().apply(grads, variables)
            if self._skipped is not None and self._skipped is not False:
                # Keras's JAX back end steps with every micro-batch, and keeps only the last one's result.
                batches, count = self.gradient_accumulation_steps or 1, self._iterations.value
                was_skipped = ops.logical_and(self._skipped, count % batches == 0)
                self._iterations.assign(ops.where(was_skipped, count - batches, count))
        finally:
            self._skipped = None

    def _clip_gradients(self, grads: Any) -> Any:
        return grads if _IS_FUSED else super()._clip_gradients(grads)

    def _apply_weight_decay(self, variables: Any) -> None:
        if not _IS_FUSED:
            super()._apply_weight_decay(variables)

    def _backend_update_step(self, grads: Any, trainable_variables: Any, learning_rate: Any) -> None:
        if not _IS_FUSED:
            return super()._backend_update_step(grads, trainable_variables, learning_rate)  # type: ignore[no-any-return]
        positions = list(map(self._get_variable_index, trainable_variables))
        if len(set(positions)) < len(positions):
            raise ValueError("a variable is listed twice: add up its gradients, and list it once")
        if self.use_ema and self.ema_overwrite_frequency:
            _refuse_overwriting(trainable_variables)
        request = Request(
            [{"params": x, **self._rows[i]} for x, i in zip(trainable_variables, positions, strict=True)],
            [_gradient(*pair) for pair in zip(grads, trainable_variables, strict=True)],
            list(map(self._use_weight_decay, trainable_variables)),
            positions,
            _widened(self.iterations),
            _widened(learning_rate),
            _widened(0.0 if self.weight_decay is None else self.weight_decay),
            *self._settings(),
        )
        self._skipped = _fused_step(request)

    def _update_model_variables_moving_average(self, trainable_variables: Any) -> None:
        # Keras rounds the momentum to each variable's dtype, and in bfloat16 0.999 is 1.
        super()._update_model_variables_moving_average(list(map(_widened, trainable_variables)))

    def _check_stored(self, stored: Callable[[int], Any]) -> None:
        """`stored` gives the value for a position in `variables`. One at a time need be in memory."""
        positions = {id(variable): position for position, variable in enumerate(self.variables)}
        for variable, row in zip(self._trainable_variables, self._rows, strict=True):
            _state.check_stored(row, self._arrays_of(variable), lambda x: stored(positions[id(x)]))

    def load_own_variables(self, store: Any) -> None:
        """As Keras's, but state in another format raises."""
        stored = len(store.keys())
        if self.built and stored == len(self.variables):
            self._check_stored(lambda position: store[str(position)])
        elif self.built and stored > self._scalar_count:  # Keras would only warn, and start afresh
            raise ValueError(
                f"the optimizer has {len(self.variables)} variables, but {stored} were saved: give it the "
                "options that it was saved with, master_bits and moment_bits among them, and the same "
                "trainable variables. To take only the model, pass compile=False, or load its weights before "
                "compile"
            )
        super().load_own_variables(store)
        # Only training is refused, since a model that is loaded to be evaluated needs no state.
        self._missed_a_load = not self.built and stored > max(2, len(self.variables))

    def set_weights(self, weights: Any) -> None:
        """As Keras's, but state in another format raises."""
        weights = list(weights)
        if self.built:
            if len(weights) != len(self.variables):
                raise ValueError(f"the optimizer has {len(self.variables)} variables, not {len(weights)}")
            self._check_stored(lambda position: ops.convert_to_numpy(weights[position]))
        super().set_weights(weights)
        self._missed_a_load = False

    def get_config(self) -> dict[str, Any]:
        """Keras's config, with the added options and the exclusions from weight decay."""
        config: dict[str, Any] = super().get_config()
        exclusions = {
            key: x if x is None or isinstance(x, int) else list(x)
            for key, x in self._exclusions._asdict().items()
        }
        return config | {
            "skip_nonfinite": self.skip_nonfinite,
            "master_bits": self._bits.master,
            "moment_bits": self._bits.moment,
            "seed": self.seed,
            "exclusions": exclusions,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        """Also takes the config of a `keras.optimizers.AdamW`."""
        config = dict(config)
        exclusions = Exclusions(**config.pop("exclusions", {}))
        optimizer: Self = super().from_config(config, custom_objects)
        optimizer._exclusions, optimizer._excluded = exclusions, None
        return optimizer
