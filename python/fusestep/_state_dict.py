"""Private: an optimizer's state as a flat dict of arrays. docs/checkpoints.md gives the format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ._engine import Engine
from ._state import State
from ._structure import describe_key_mismatch
from .kernels.tables import Array

FORMAT_VERSION = 1
_TOTALS = ("steps", "skipped_steps", "skips_in_a_row")


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, newer than this fusestep's {FORMAT_VERSION}; upgrade fusestep"
        )
    if version < 1:
        raise ValueError(f"it has format version {version}, which never existed")


def _live_entries(state: State) -> dict[str, Array]:
    """Views of everything that is saved, through which it is loaded as well."""
    entries = {name: state.result[name].reshape(()) for name in _TOTALS}
    entries["accumulated"] = state.tally.batches.reshape(())
    for row, name in enumerate(state.binding.structure.entry_names()):
        entries[f"step/{name}"] = state.rows.count(row)
        entries[f"m/{name}"], entries[f"v/{name}"] = state.m.arrays[row], state.v.arrays[row]
        if state.v_max:
            entries[f"v_max/{name}"] = state.v_max.arrays[row]
        if state.masters and (master := state.masters.arrays[row]) is not None:
            entries[f"{'residual' if master.dtype == np.int16 else 'master'}/{name}"] = master
        if state.sums and state.tally.terms[row]:
            entries[f"sum/{name}"] = state.sums.arrays[row]
    return entries


def export(state: State) -> dict[str, Array]:
    """The entries, of which most are live views in any layout."""
    return {
        "format_version": np.array(FORMAT_VERSION, np.int64),
        "seed": np.array(state.seed, np.uint64),
        **_live_entries(state),
    }


def _array(entries: Mapping[str, Any], key: str) -> Array:
    entry = entries[key]
    try:
        return np.asarray(entry)
    except (TypeError, ValueError) as error:
        raise ValueError(f"its {key!r} is not an array ({error})") from None


def _count(entries: Mapping[str, Any], key: str, limit: int = 2**63 - 1) -> int:
    value = _array(entries, key)
    if value.shape != () or value.dtype.kind not in "iu" or not 0 <= int(value) < limit:
        raise ValueError(f"its {key!r} is not a count")
    return int(value)


def _copy_entry(entries: Mapping[str, Any], key: str, target: Array) -> None:
    if target.dtype == np.int64:
        target[...] = _count(entries, key)
        return
    value = _array(entries, key)
    if value.shape != target.shape or value.dtype != target.dtype:
        raise ValueError(
            f"its {key!r} is {value.dtype} of shape {value.shape}, but this optimizer needs {target.dtype} "
            f"of shape {target.shape}"
        )
    target[...] = value


def restore(like: State, entries: Mapping[str, Any], engine: Engine) -> State:
    """A new state for the same parameters. A ValueError says what is wrong with the entries."""
    if "format_version" not in entries:
        raise ValueError("it has no 'format_version', so it is not the state of a fusestep.AdamW")
    check_version(_count(entries, "format_version"))

    state = like.blank()
    state.tally.terms[:] = [f"sum/{name}" in entries for name in state.binding.structure.entry_names()]
    if state.tally.terms.any():
        state.sums = state.new_sums()
    targets = _live_entries(state)
    if mismatch := describe_key_mismatch([*targets, "format_version", "seed"], entries):
        raise ValueError(
            f"it {mismatch}; the parameters' names, number and dtypes, and amsgrad, must be as when it was "
            "saved"
        )
    for key, target in targets.items():
        _copy_entry(entries, key, target)
    state.seed = _count(entries, "seed", 2**64)

    if state.sums:
        if not state.tally.batches[0]:
            raise ValueError("it has sums, but no accumulated micro-batch")
        engine.norm(state.sums.column, state.tally)
    elif state.tally.batches[0]:
        state.sums = state.new_sums()
    return state
