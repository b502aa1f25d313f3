"""Private: an optimizer's state as a flat dict of arrays. docs/checkpoints.md gives the format."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from .._arrays import read_present
from .._arrays.sparse import SparseRows
from .._arrays.trees import describe_key_mismatch
from .._checkpoints.entries import Format, read_array, read_count, read_rising_indices
from .._engine.engine import Engine
from .._slots.bits import Bits, convert_moment, count_blocks, read_bits
from .._slots.saved_values import check_loaded
from .._slots.schema import StateArray, state_arrays, sum_array
from ..kernels.tables import BFLOAT16, INT16, UINT8, Array, full_precision, numpy_dtype
from .state import HostState

FORMAT = Format("fusestep.AdamW", 1, frozenset({"F32", "F64", "I8", "I16", "I64", "U8", "U64"}))
# An entry under this prefix names the rule, unless that is AdamW.
_RULE = "rule/"
_TOTALS = ("steps", "skipped_steps", "skips_in_a_row")
_BITS = ("master_bits", "moment_bits")


def format_of(rule: str | None) -> Format:
    return FORMAT if rule is None else FORMAT._replace(name=f"fusestep.Optimizer of {rule}")


def _counts(state: HostState) -> dict[str, Array]:
    """Views of the state's counts. A save reads them, and a load writes through them."""
    entries = {name: state.result[name].reshape(()) for name in _TOTALS}
    entries["accumulated"] = state.tally.batches.reshape(())
    for row, name in enumerate(state.binding.structure.entry_names()):
        entries[f"step/{name}"] = state.rows.count(row)
    return entries


def _kinds(state: HostState, row: int, bits: Bits, sparse: Container[int]) -> Iterator[StateArray]:
    """What a checkpoint of `bits` holds for one parameter, apart from the sums of the rows `sparse`."""
    param = state.binding.descriptors[row].dtype
    yield from state_arrays(state.slots, param, bits)
    if state.tally.terms[row] and row not in sparse:
        yield sum_array(param)


def _stored_dtype(dtype: int) -> np.dtype[Any]:
    """Neither NumPy's files nor `torch.from_numpy` know bfloat16, so its bits are stored."""
    return numpy_dtype(INT16 if dtype == BFLOAT16 else dtype)


def _live(state: HostState, column: str, row: int) -> Any:
    """The state's own array, or None where it has no such array."""
    owned = state.sums if column == "sum" else state.owned.get(column)
    return owned and owned.arrays[row]


def export(state: HostState, engine: Engine, rule: str | None) -> dict[str, Array]:
    """The entries, of which most are live views in any layout."""
    entries = {
        "format_version": np.array(FORMAT.version, np.int64),
        "seed": np.array(state.seed, np.uint64),
        **{key: np.array(bits, np.int64) for key, bits in zip(_BITS, state.bits, strict=True) if bits < 32},
        **({} if rule is None else {_RULE + rule: np.array(1, np.int64)}),
        **_counts(state),
    }
    sparse = state.sparse_sums.totals(engine)
    for row, name in enumerate(state.binding.structure.entry_names()):
        if row in sparse:
            entries[f"sum_values/{name}"] = sparse[row].values
            entries[f"sum_indices/{name}"] = sparse[row].indices
        for kind in _kinds(state, row, state.bits, sparse):
            entries[f"{kind.name}/{name}"] = _live(state, kind.column, row).view(_stored_dtype(kind.dtype))
    return entries


def _read(entries: Mapping[str, Any], key: str, dtype: int, shape: tuple[int, ...]) -> Array:
    return read_array(entries, key, _stored_dtype(dtype), shape).view(numpy_dtype(dtype))


def _copy_residual(saved: Array, target: Array | None) -> None:
    """An 8-bit residual is a 16-bit one's high byte. That needs no weights, which may be restored later."""
    if target is None:
        return
    if saved.dtype == target.dtype:
        target[...] = saved
    elif saved.dtype == np.int16:
        np.right_shift(saved, 8, out=target, casting="unsafe")
    else:
        np.left_shift(saved, 8, out=target, dtype=np.int16)


def _restore_moment(
    engine: Engine, saved: Array, scales: Array | None, target: Array, target_scales: Any
) -> None:
    if saved.dtype != target.dtype:
        convert_moment(engine, saved, scales, target, target_scales)
        return
    target[...] = saved
    if target_scales is not None:
        target_scales[...] = scales


def _restore_sparse_sum(state: HostState, row: int, name: str, entries: Mapping[str, Any]) -> None:
    param, key = state.binding.descriptors[row], f"sum_indices/{name}"
    if not param.shape or state.binding.device is not None:
        raise ValueError(f"its sum for {name!r} is sparse, which needs a parameter with rows, on the CPU")
    indices = read_rising_indices(entries, key, param.shape[0])
    shape = (len(indices), *param.shape[1:])
    values = _read(entries, f"sum_values/{name}", full_precision(param.dtype), shape)
    state.sparse_sums.start(row, SparseRows(values.copy(), indices.copy(), param.shape))


def _restore_row(
    state: HostState,
    row: int,
    name: str,
    bits: Bits,
    sparse: Container[int],
    entries: Mapping[str, Any],
    engine: Engine,
) -> None:
    """Holds one saved array at a time, and converts it straight to the state's own format."""
    if row in sparse:
        _restore_sparse_sum(state, row, name, entries)
    for kind in _kinds(state, row, bits, sparse):
        if kind.is_scales:
            continue
        key, target = f"{kind.name}/{name}", _live(state, kind.column, row)
        saved = _read(entries, key, kind.dtype, state.binding.descriptors[row].shape)
        if kind.slot is not None:
            column, scales = f"{kind.name}_scales", None
            if saved.itemsize == 1:
                scales = np.ascontiguousarray(
                    _read(entries, f"{column}/{name}", UINT8, (count_blocks(saved.size),))
                )
            check_loaded(f"its {key!r}", kind.slot, saved, scales)
            _restore_moment(engine, saved, scales, target, _live(state, column, row))
        elif kind.name == "residual":
            _copy_residual(saved, target)
        else:
            target[...] = saved
        del saved


def restore(like: HostState, rule: str | None, entries: Mapping[str, Any], engine: Engine) -> HostState:
    """A new state for the same parameters. A ValueError says what is wrong with the entries."""
    if "format_version" not in entries:
        raise ValueError(f"it has no 'format_version', so it is not the state of a {format_of(rule).name}")
    FORMAT.check_version(read_count(entries, "format_version"))
    named = [key for key in entries if isinstance(key, str) and key.startswith(_RULE)]
    if named != ([] if rule is None else [_RULE + rule]) or any(
        read_count(entries, key) != 1 for key in named
    ):
        found = named[0].removeprefix(_RULE) if named else None
        raise ValueError(f"it is the state of a {format_of(found).name}, not of a {format_of(rule).name}")

    bits = read_bits(*(read_count(entries, key) if key in entries else None for key in _BITS))
    state = like.blank(read_count(entries, "seed", 2**64) if "seed" in entries else 0)
    names = state.binding.structure.entry_names()
    sparse = {row for row, name in enumerate(names) if f"sum_indices/{name}" in entries}
    dense = [row for row, name in enumerate(names) if f"sum/{name}" in entries]
    state.tally.terms[[*sparse, *dense]] = 1
    if sparse:
        state.dense_sums(dense)
    elif dense:
        state.sums = state.new_sums()
    counts = _counts(state)
    expected = ["format_version", "seed", *named, *filter(entries.__contains__, _BITS), *counts]
    expected += (
        f"{kind.name}/{name}" for row, name in enumerate(names) for kind in _kinds(state, row, bits, sparse)
    )
    expected += (f"sum_{part}/{names[row]}" for row in sparse for part in ("values", "indices"))
    if mismatch := describe_key_mismatch(expected, entries):
        raise ValueError(
            f"it {mismatch}; the parameters' names, number and dtypes, and the settings that add "
            "state, such as amsgrad, must be as when it was saved"
        )
    for key, count in counts.items():
        count[...] = read_count(entries, key)
    for row, name in enumerate(names):
        bits.check(state.binding.descriptors[row].dtype, f"the parameter {name!r}")
        _restore_row(state, row, name, bits, sparse, entries, engine)

    if state.sums:
        if not state.tally.batches[0]:
            raise ValueError("it has sums, but no accumulated micro-batch")
        engine.norm(read_present("sums", state.sums.arrays), state.tally)
    elif state.tally.batches[0]:
        state.sums = state.new_sums()
    return state
