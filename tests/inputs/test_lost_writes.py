"""Input on which a call would seem to work, but would do nothing or write where the caller does not think."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fusestep as fs
from fusestep.testing._floats import F32
from support.producers import Exporter, LegacyExporter
from support.snapshots import refused


def ones():
    return [np.ones(2, F32), np.ones(2, F32)]


TAKING_AN_ITERATOR = {
    "global_norm": fs.global_norm,
    "clip_by_value_": lambda x: fs.clip_by_value_(x, 1),
    "clip_by_norm_": lambda x: fs.clip_by_norm_(x, 1),
    "clip_by_global_norm_": lambda x: fs.clip_by_global_norm_(x, 1),
    "accumulate's sums": lambda x: fs.accumulate(x, []),
    "accumulate's gradients": lambda x: fs.accumulate(ones(), x),
    "adamw_update": lambda x: fs.adamw_update(x, [], [], [], step=1),
    "AdamW": fs.AdamW,
    "AdamW.step": lambda x: fs.AdamW(ones()).step(x),
    "AdamW.accumulate": lambda x: fs.AdamW(ones()).accumulate(x),
}


@pytest.mark.parametrize("name", TAKING_AN_ITERATOR)
def test_a_used_up_iterator_is_refused_even_inside_a_new_generator(name):
    arrays = iter(ones())
    assert fs.global_norm(arrays) == 2
    for used_up in (arrays, (x for x in arrays)):
        with refused(ValueError, "used up"):
            TAKING_AN_ITERATOR[name](used_up)


def test_an_empty_list_is_no_arrays():
    assert fs.global_norm([]) == fs.accumulate([], iter([])) == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fs.AdamW(ones(), weight_decay=x),
        lambda x: fs.adamw_update(ones(), ones(), ones(), ones(), step=1, lr=x),
        lambda x: fs.AdamW(ones()).step(x),
    ],
)
def test_an_endless_iterator_is_refused_at_its_first_spare_entry(call):
    taken = itertools.count()
    with refused(ValueError, "more than 2 entries"):
        call(0.1 for _ in itertools.islice(taken, 1000))
    assert next(taken) == 3


@pytest.mark.parametrize("wrap", [nnx.Param, Exporter, LegacyExporter])
def test_a_jax_array_behind_a_wrapper_is_read_and_never_written(wrap):
    wrapped = wrap(array := jnp.array([3.0, 4.0]))
    assert fs.global_norm([wrapped]) == 5
    for write in (fs.AdamW, lambda x: fs.clip_by_value_(x, 1)):
        with refused(ValueError, "read-only"):
            write([wrapped])
    assert array.tolist() == [3, 4]


class CopiesUnlessTold(Exporter):
    def __dlpack__(self, *, max_version=None, copy=None):
        return (self._array if copy is False else self._array.copy()).__dlpack__()


class CanOnlyCopy(Exporter):
    def __dlpack__(self, *, max_version=None, copy=None):
        if copy is False:
            raise BufferError("this array cannot be exported without a copy")
        return self._array.copy().__dlpack__()


def test_a_producer_that_may_copy_is_told_not_to():
    fs.clip_by_value_(CopiesUnlessTold(x := np.array([3, 4], F32)), 1)
    assert x.tolist() == [1, 1]


def test_a_producer_that_must_copy_is_read_and_never_written():
    array = CanOnlyCopy(np.array([3, 4], F32))
    assert fs.global_norm(array) == 5
    with refused(ValueError, "read-only"):
        fs.clip_by_value_(array, 1)
