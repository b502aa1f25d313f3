"""Every short length at every misalignment: a value fares the same in a vector's body and in its tail."""

import dataclasses

import numpy as np
import pytest

import fusestep as fs
from fusestep import _arrays
from fusestep._engine.engine import Engine
from fusestep.testing import Layout, assert_guards_intact, assert_same_bits, place
from fusestep.testing._floats import BF16, F16, F32, F64, FLOATS, values
from support.problems import Problem, make_row, run_function, run_optimizer
from support.specification import check_step

LENGTHS = [*range(131), 1023, 1024, 1025]
LONGEST = max(LENGTHS)
_ROW_BYTES = 8 * LONGEST + 504  # a multiple of a cache line, with room for guards on both sides


class Ladder:
    """A prefix of `x` for each length, each `offset` bytes past a cache line and among guard bytes."""

    def __init__(self, x, offset):
        self._offset = 128 + offset
        self._grid = self._lay_out(x)
        self.arrays = [
            row[self._offset : self._offset + length * x.itemsize].view(x.dtype)
            for row, length in zip(self._grid, LENGTHS, strict=True)
        ]

    def _lay_out(self, x):
        grid, raw = place(np.full((len(LENGTHS), _ROW_BYTES), 0xA5, np.uint8)), x.view(np.uint8)
        for row, length in zip(grid, LENGTHS, strict=True):
            row[self._offset : self._offset + length * x.itemsize] = raw[: length * x.itemsize]
        return grid

    def assert_holds(self, x, name):
        assert_same_bits(self._grid, self._lay_out(x), f"{name}, as (length's index, byte)")


def offsets(dtype, shift=0):
    """Zero to seven elements and one odd byte count, starting from the `shift`th."""
    return np.roll([*range(0, 8 * dtype.itemsize, dtype.itemsize), 1], -shift).tolist()


@pytest.mark.parametrize(
    ("dtype", "grad_dtype", "extras"),
    [
        *[(dtype, dtype, False) for dtype in FLOATS],
        (BF16, F32, False),
        (F32, F16, True),
        (BF16, F64, True),
        (F64, BF16, True),
    ],
    ids=str,
)
def test_a_step_of_any_length_and_alignment(compiled_backend, dtype, grad_dtype, extras):
    cast_to = BF16 if extras else None
    row = make_row(np.random.default_rng(0), (LONGEST,), dtype, grad_dtype, amsgrad=extras, cast_to=cast_to)
    problem = Problem([row], clip_value=1.0 if extras else None, zero_grads=extras)
    run, whole = run_optimizer if dtype == F16 else run_function, problem.placed()
    check_step(problem, whole, run(whole, compiled_backend))

    for turn in range(len(offsets(dtype))):
        ladders = {
            name: Ladder(x, offsets(x.dtype, shift=2 * i)[turn])
            for i, (name, x) in enumerate(row.arrays().items())
        }
        rows = [
            dataclasses.replace(row, **{name: ladder.arrays[i] for name, ladder in ladders.items()})
            for i in range(len(LENGTHS))
        ]
        run(dataclasses.replace(problem, rows=rows), compiled_backend)
        for name, ladder in ladders.items():
            ladder.assert_holds(getattr(whole.rows[0], name), name)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_norm_of_any_length_and_alignment_counts_each_element_once(compiled_backend, dtype):
    # The squares of small integers add up exactly, in any order.
    x = np.random.default_rng(0).integers(1, 100, LONGEST).astype(F64)
    expected = [np.sqrt(np.sum(x[:length] ** 2)) for length in LENGTHS]
    for offset in offsets(dtype):
        ladder = Ladder(x.astype(dtype), offset)
        assert [fs.global_norm(prefix, backend=compiled_backend) for prefix in ladder.arrays] == expected


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("sum_dtype", [F32, F64], ids=str)
def test_accumulation_of_any_length_and_alignment(compiled_backend, dtype, sum_dtype):
    term, start = np.random.default_rng(0).integers(1, 100, (2, LONGEST))
    for turn, offset in enumerate(offsets(dtype)):
        overwrite = turn % 2 == 1
        sums, terms = (
            Ladder(start.astype(sum_dtype), offsets(sum_dtype, 3)[turn]),
            Ladder(term.astype(dtype), offset),
        )
        norm = fs.accumulate(sums.arrays, terms.arrays, overwrite=overwrite, backend=compiled_backend)
        expected = term if overwrite else term + start
        sums.assert_holds(expected.astype(sum_dtype), "sums")
        assert norm == np.sqrt(sum(np.sum(expected[:length] ** 2) for length in LENGTHS))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_clip_of_any_length_and_alignment(compiled_backend, dtype):
    x = values(np.random.default_rng(0), LONGEST, dtype)
    for offset in offsets(dtype):
        ladder = Ladder(x, offset)
        fs.clip_by_value_(ladder.arrays, 0.5, backend=compiled_backend)
        ladder.assert_holds(np.clip(x.astype(F64), -0.5, 0.5).astype(dtype), "grads")


@pytest.mark.parametrize("target", FLOATS, ids=str)
@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_a_cast_of_any_length_and_alignment(compiled_backend, source, target):
    x = values(np.random.default_rng(0), LONGEST, source)
    expected = fs.cast(x, target, backend="reference")
    for source_offset, target_offset in zip(offsets(source, 3), offsets(target), strict=True):
        placed, outs = (
            place(x, Layout(misalignment=source_offset)),
            Ladder(np.ones(LONGEST, target), target_offset),
        )
        # As one table, which takes a tenth of the time of a call for each length.
        prefixes = _arrays.read("x", [placed[:length] for length in LENGTHS])
        Engine(compiled_backend).cast(prefixes, _arrays.read("out", outs.arrays))
        outs.assert_holds(expected, "out")


def test_odd_lengths_packed_into_one_buffer_step_as_they_do_apart(backend):
    problem = Problem([make_row(np.random.default_rng(0), (3 + 1025 + 7,), BF16)])
    whole, packed = problem.placed(), problem.placed()
    run_function(whole, backend)
    pieces = [packed.map(lambda x, cut=cut: x[cut]).rows[0] for cut in np.s_[:3, 3:1028, 1028:]]
    run_function(Problem(pieces), backend)
    for name, x in packed.rows[0].arrays().items():
        assert_same_bits(x, getattr(whole.rows[0], name), name)
        assert_guards_intact(x, name)
