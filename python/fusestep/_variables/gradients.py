"""Private module: functions of (gradient, variable) pairs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import _arrays
from .._arrays.sparse import DenseWithRows, remembers_rows
from .._engine import options as _options
from .._engine.engine import Engine
from ..kernels.protocol import Clipping
from . import replicas, values
from .reads import read_if_variable
from .slices import IndexedSlices, as_slices, with_float_rows
from .variable import check_trainable, distinct

Pair = tuple[Any, Any]
Transform = Callable[[Iterable[Pair]], Iterable[Pair]]


def as_pairs(grads_and_vars: Iterable[Pair]) -> list[Pair]:
    pairs = values.as_list("grads_and_vars", grads_and_vars)
    for position, pair in enumerate(pairs):
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError(
                f"entry {position} is not a (gradient, variable) pair; pass zip(grads, variables)"
            )
    return [(as_slices("a gradient", grad), variable) for grad, variable in pairs]


def threshold(name: str, value: Any) -> float | None:
    """Unlike the other front ends, this one accepts a threshold of 0, as TensorFlow does."""
    if value is None:
        return None
    if not (number := _options.real(name, value)) >= 0:
        raise ValueError(f"{name} must not be negative, but is {number}")
    return number


def filter_empty_gradients(grads_and_vars: Iterable[Pair]) -> tuple[Pair, ...]:
    """The pairs that have a gradient. Logs a warning about the others, and raises if all are None."""
    pairs = as_pairs(grads_and_vars)
    missing = [getattr(variable, "name", variable) for grad, variable in pairs if grad is None]
    if pairs and len(missing) == len(pairs):
        raise ValueError(f"no variable has a gradient: {missing}")
    if missing:
        import logging  # slow to import

        logging.getLogger("fusestep").warning("these variables have no gradient: %s", missing)
    return tuple(pair for pair in pairs if pair[0] is not None)


def pairs_to_step(pairs: Sequence[Pair]) -> tuple[Pair, ...]:
    """The pairs that have a gradient, with their variables unwrapped and checked."""
    variables = distinct([variable for _, variable in pairs])
    active = filter_empty_gradients(zip((grad for grad, _ in pairs), variables, strict=True))
    for _, variable in active:
        check_trainable(variable)
    return active


def _with_gradients(pairs: Sequence[Pair], grads: Iterable[Any]) -> list[Pair]:
    """Puts `grads` in place of the gradients that are not None."""
    replacements = iter(grads)
    return [(None if grad is None else next(replacements), variable) for grad, variable in pairs]


def all_reduce_sum_gradients(grads_and_vars: Iterable[Pair]) -> list[Pair]:
    """Sums each gradient over the replicas, if there are any. None stays in place, unless all are None."""
    pairs = as_pairs(grads_and_vars)
    grads = [grad for grad, _ in filter_empty_gradients(pairs)]
    if replicas.current.placement is None or not grads:
        return pairs
    return _with_gradients(pairs, replicas.require_replica("all_reduce_sum_gradients").sum_gradients(grads))


def _copy_of_stored_values(label: str, grad: Any, backend: str | None) -> Any:
    stored = with_float_rows(grad).values if isinstance(grad, IndexedSlices) else read_if_variable(grad)
    if values.is_traced(stored):
        replicas.refuse_in_run("the clip functions work on the host; in run(), use AdamWeightDecay's clips")
    array = values.on_host(label, values.as_gradient(label, stored))
    return values.copy_as(array, values.default_dtype(stored, array), backend)


def _in_form_of(grad: Any, stored: Any) -> Any:
    if isinstance(grad, IndexedSlices):
        return IndexedSlices(stored, grad.indices, grad.dense_shape)
    return DenseWithRows.of(stored, grad._rows) if remembers_rows(grad) else stored


def _clip_fn(clipping: Clipping, backend: str | None) -> Transform:
    Engine(backend)  # refuses a wrong name now, and not at the first call
    if clipping == Clipping():
        return lambda grads_and_vars: grads_and_vars

    def clip(grads_and_vars: Iterable[Pair]) -> list[Pair]:
        pairs = as_pairs(grads_and_vars)
        grads = {position: grad for position, (grad, _) in enumerate(pairs) if grad is not None}
        copies = [_copy_of_stored_values(f"gradient {at}", grad, backend) for at, grad in grads.items()]
        Engine(backend).clip(_arrays.read("gradients", copies), clipping)
        return _with_gradients(pairs, map(_in_form_of, grads.values(), copies))

    return clip


def make_gradient_clipvalue_fn(clipvalue: float | None, *, backend: str | None = None) -> Transform:
    """A function of pairs that returns new ones, with every element clamped to [-clipvalue, clipvalue]."""
    return _clip_fn(Clipping(value=threshold("clipvalue", clipvalue)), backend)


def make_gradient_clipnorm_fn(clipnorm: float | None, *, backend: str | None = None) -> Transform:
    """A function of pairs that returns new ones, in which each gradient's norm is at most `clipnorm`."""
    return _clip_fn(Clipping(tensor_norm=threshold("clipnorm", clipnorm)), backend)


def make_global_gradient_clipnorm_fn(clipnorm: float | None, *, backend: str | None = None) -> Transform:
    """A function of pairs that returns new ones, whose gradients' joint norm is at most `clipnorm`."""
    return _clip_fn(Clipping(global_norm=threshold("clipnorm", clipnorm)), backend)
