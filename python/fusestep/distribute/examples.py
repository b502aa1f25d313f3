"""Three small models and plain descent, for one replica or many: `python -m fusestep.distribute.examples`.

Make them in a strategy's scope, and call their model functions through its `function` or `run`. They work
without a strategy too.
An optimizer is anything with `apply_gradients`, and a dataset is an iterator of NumPy arrays.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._engine import options as _options
from .._variables import rates, replicas, schedules, values
from .._variables.adam import AdamWeightDecay
from .._variables.gradients import Pair, as_pairs, pairs_to_step
from .._variables.slices import IndexedSlices, densify
from .._variables.variable import Variable
from . import MirroredStrategy, value_and_grad
from ._training import TrainingTrace

__all__ = ["SGD", "batchnorm_example", "minimize_loss_example", "single_loss_example"]

_Model = Callable[[Any], Any]
_Dataset = Callable[[], Iterator[Any]]

_EPSILON = 1e-3
_RENORM_MOMENTUM = 0.99


class SGD:
    """Plain descent, on gradients that are summed over the replicas. `learning_rate` is settable."""

    __slots__ = ("__weakref__", "_learning_rate")  # pickles hold this name

    def __init__(self, learning_rate: float = 0.01) -> None:
        self._learning_rate = rates.held_number(learning_rate)

    def _rate(self) -> float:
        return rates.LearningRate(self._learning_rate).for_float32()

    @property
    def learning_rate(self) -> Any:
        """The rate as it was set. Inside `strategy.function` it is traced, so as to follow changes."""
        if (replica := replicas.replica()) is not None and replica.is_kept:
            return replica.operand(self, SGD._rate)
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        replicas.refuse_in_run("learning_rate cannot be set inside run(); set it before")
        self._learning_rate = rates.held_number(rate)

    def apply_gradients(self, grads_and_vars: Iterable[Pair], name: str | None = None) -> None:
        """Takes one step with (gradient, variable) pairs. `name` is ignored."""
        if not (pairs := as_pairs(grads_and_vars)):
            return
        active = pairs_to_step(pairs)
        if not isinstance(trace := replicas.replica(), TrainingTrace):
            for variable, delta in [(v, self._host_delta(grad, v)) for grad, v in active]:
                variable.assign_sub(delta)
            return
        for _, variable in active:
            trace.check_writable(variable)
        rate = trace.operand(self, SGD._rate)
        for variable, own in [(v, trace.gradient(v, grad)) for grad, v in active]:
            # The step is the same on every replica, so it must not be aggregated again.
            step = rate * own.astype(values.full_precision(variable.dtype)).summed().dense()
            trace.store(variable, (trace.share(variable) - step).astype(variable.dtype))

    def _host_delta(self, grad: Any, variable: Variable) -> Any:
        if variable._placement is not None:
            raise RuntimeError("apply_gradients works on replicas' gradients: call it inside strategy.run()")
        label, dtype = f"the gradient of {variable._label}", values.full_precision(variable.dtype)
        if isinstance(grad, IndexedSlices):
            grad = densify(variable._label, grad, variable.shape, dtype, None)
        array = values.on_host(label, values.as_gradient(label, grad))
        if array.shape != variable.shape:
            raise ValueError(f"{label} has shape {array.shape}, but must have shape {variable.shape}")
        return self._rate() * array.astype(dtype)


class _Dense:
    """One unit. Its `bias` is None without `use_bias`."""

    def __init__(self, inputs: int, use_bias: bool) -> None:
        limit = np.sqrt(6 / (inputs + 1))  # Glorot's, for one unit
        kernel = np.random.default_rng().uniform(-limit, limit, (inputs, 1))
        self.kernel = Variable(kernel, dtype=np.float32, name="dense/kernel")
        self.bias = Variable([0.0], name="dense/bias") if use_bias else None
        self.trainable_variables = [self.kernel] if self.bias is None else [self.kernel, self.bias]

    def __call__(self, x: Any) -> Any:
        y = jnp.matmul(x, self.kernel.value())
        return y if self.bias is None else y + self.bias.value()


class _BatchNormalization:
    """In training mode. `dense` is the layer that it feeds."""

    def __init__(self, width: int, momentum: float, renorm: bool) -> None:
        def variable(name: str, value: float, **modes: Any) -> Variable:
            return Variable(np.full(width, value, np.float32), name=f"batch_normalization/{name}", **modes)

        def average(name: str, value: float) -> Variable:
            return variable(name, value, synchronization="on_read", aggregation="mean")

        self._momentum, self._renorm = momentum, renorm
        self.gamma, self.beta = variable("gamma", 1), variable("beta", 0)
        self.trainable_variables = [self.gamma, self.beta]
        self.moving_mean, self.moving_variance = average("moving_mean", 0), average("moving_variance", 1)
        if renorm:
            self.moving_stddev = average("moving_stddev", 1)
            self.renorm_mean, self.renorm_stddev = average("renorm_mean", 0), average("renorm_stddev", 1)
        self.dense = _Dense(width, use_bias=False)

    def __call__(self, x: Any) -> Any:
        mean, stddev = x.mean(0), jnp.sqrt(x.var(0) + _EPSILON)
        normal = (x - mean) / stddev
        if self._renorm:
            scale = jnp.maximum(self.renorm_stddev.value(), _EPSILON**0.5)
            r, d = jax.lax.stop_gradient((stddev / scale, (mean - self.renorm_mean.value()) / scale))
            normal = normal * r + d
        return normal * self.gamma.value() + self.beta.value()

    def _update_averages(self, x: Any) -> None:
        def follow(average: Variable, new: Any, momentum: float = self._momentum) -> None:
            average.assign_sub((average.value() - new) * (1 - momentum))

        mean, variance = x.mean(0), x.var(0)
        follow(self.moving_mean, mean)
        if not self._renorm:
            return follow(self.moving_variance, variance)
        stddev = jnp.sqrt(variance + _EPSILON)
        follow(self.renorm_mean, mean, _RENORM_MOMENTUM)
        follow(self.renorm_stddev, stddev, _RENORM_MOMENTUM)
        follow(self.moving_stddev, stddev)
        self.moving_variance.assign(jnp.maximum(self.moving_stddev.value() ** 2 - _EPSILON, 0))


def _minimize(optimizer: Any, loss_fn: Callable[[], Any], variables: list[Variable]) -> Any:
    loss, grads = value_and_grad(loss_fn, variables)
    optimizer.apply_gradients(zip(grads, variables, strict=True))
    return loss


def minimize_loss_example(
    optimizer: Any, use_bias: bool = False, use_callable_loss: bool = True
) -> tuple[_Model, _Dataset, _Dense]:
    """One dense unit, whose output for an input of 1 is to become 1.

    Returns `model_fn(x)`, which takes one step and gives the loss before it, `dataset_fn()` and the layer.
    `use_callable_loss` changes nothing, since JAX always differentiates a function.
    """
    layer = _Dense(1, _options.flag("use_bias", use_bias))

    def model_fn(x: Any) -> Any:
        return _minimize(optimizer, lambda: (layer(x).reshape(()) - 1) ** 2, layer.trainable_variables)

    return model_fn, lambda: (np.ones((1, 1, 1), np.float32) for _ in itertools.count()), layer


def single_loss_example(
    optimizer_fn: Callable[[], Any], distribution: Any, use_bias: bool = False, iterations_per_step: int = 1
) -> tuple[Callable[[], None], _Dense]:
    """The same model under the strategy `distribution`, whose scope it enters itself.

    Returns a function that takes `iterations_per_step` steps in one launch, and the layer.
    """
    count = _options.integer("iterations_per_step", iterations_per_step, 1, 2**31 - 1)
    with distribution.scope():
        model_fn, _, layer = minimize_loss_example(optimizer := optimizer_fn(), use_bias)

    def steps(x: Any) -> None:
        jax.lax.scan(lambda *_: (None, model_fn(x)), None, length=count)

    traced_once, x = distribution.function(steps), np.ones((1, 1), np.float32)

    def step() -> None:
        # An optimizer or a schedule of the caller's own may read any Python value, which only `run` follows.
        rate = optimizer.learning_rate if type(optimizer) in (SGD, AdamWeightDecay) else None
        if rate is not None and (not callable(rate) or schedules.is_built_in(rate)):
            traced_once(x)
        else:
            distribution.run(steps, (x,))

    return step, layer


def batchnorm_example(
    optimizer_fn: Callable[[], Any],
    batch_per_epoch: int = 1,
    momentum: float = 0.9,
    renorm: bool = False,
    update_ops_in_replica_mode: bool = False,
) -> tuple[_Model, _Dataset, _BatchNormalization]:
    """Batch normalization of 16 x 8 inputs and a dense unit; the loss is the sum of the outputs, less 1.

    Returns `model_fn(x)`, `dataset_fn()` and the normalization layer. Give the replicas consecutive batches.
    `update_ops_in_replica_mode` changes nothing, since every step updates the averages.
    """
    count = _options.integer("batch_per_epoch", batch_per_epoch, 1, 2**31 - 1)
    if not 0 <= (momentum := _options.real("momentum", momentum)) <= 1:
        raise ValueError(f"momentum must be from 0 to 1, not {momentum}")
    optimizer, layer = optimizer_fn(), _BatchNormalization(8, momentum, _options.flag("renorm", renorm))
    variables = layer.trainable_variables + layer.dense.trainable_variables

    def model_fn(x: Any) -> Any:
        x = jnp.asarray(x)
        loss = _minimize(optimizer, lambda: layer.dense(layer(x)).sum() - 1, variables)
        layer._update_averages(x)
        return loss

    def dataset_fn() -> Iterator[Any]:
        return (
            np.arange(128, dtype=np.float32).reshape(16, 8) + 100 * (z % count) for z in itertools.count()
        )

    return model_fn, dataset_fn, layer


def _main() -> None:
    strategy = MirroredStrategy()
    count = strategy.num_replicas_in_sync
    print(f"{count} replica(s)")
    step, layer = single_loss_example(lambda: SGD(0.2 / count), strategy, iterations_per_step=2)
    for _ in range(5):
        step()
        print(f"single loss: kernel {layer.kernel.numpy().item():.4f}")
    with strategy.scope():
        examples = {
            "minimize loss": minimize_loss_example(SGD(0.1 / count), use_bias=True),
            "batch normalization": batchnorm_example(lambda: SGD(1e-5 / count), 2, renorm=True),
        }
    for name, (model_fn, dataset_fn, _) in examples.items():
        batches, train = dataset_fn(), strategy.function(model_fn)
        for _ in range(5):
            losses = train(strategy.per_replica(itertools.islice(batches, count)))
            print(f"{name}: loss {float(strategy.reduce('mean', losses)):.4f}")


if __name__ == "__main__":
    _main()
