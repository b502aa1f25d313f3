"""Loads damaged checkpoints. Each must be refused in our own words with nothing changed, or else load
faithfully into an optimizer that can save, load again and step. run.sh starts this under ASan.
"""

import argparse
import collections
import functools
import random
import re
import tempfile
import tracemalloc
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.numpy

from fusestep.kernels import library
from fuzz import damage, subjects
from support.snapshots import snapshot

CLAIMED_BYTES, ALLOWED_BYTES = 2**26, 2**20
# What the loaders can say. A run must hear each, and nothing else.
REFUSALS = [
    "it is truncated, or not a safetensors file",
    "it is a safetensors file, but not the checkpoint",
    "it is corrupt",
    "it has format version .*, newer",
    "it has format version 0",
    "it has no 'format_version'",
    "it lacks",
    "it has the unknown",
    "it has sums, but no",
    "its .* has the dtype",
    "its .* but must be",
    "its .* is not a count",
    "its .* is not an array",
    "its .* is a masked array",
    "its .* holds a negative number",
    "its .* holds the code -128",
    "its .* has a block with the scale",
    "its .* holds a code that lies past infinity",
    "m\\w+_bits (must be|.* is not supported)",
]
LOADED = "(loaded)"


def refusal_of(subject, source):
    """None if it loads."""
    before = subject.snapshot()
    try:
        subject.load(source)
    except ValueError as error:
        assert subject.snapshot() == before, f"the optimizer changed before {error!r}"
        prefix = f"cannot load {'the state' if isinstance(source, dict) else source}: "
        for refusal in REFUSALS:
            if re.match(re.escape(prefix) + refusal, str(error)):
                return refusal
        raise AssertionError("the error is not in the loader's own words") from error
    return None


def check_faithful(held, loaded):
    """Counts may come in any integer dtype, and other bits are converted."""
    same_bits = all(
        np.array_equal(held.get(key, 32), loaded.get(key, 32)) for key in ("master_bits", "moment_bits")
    )
    for key, entry in loaded.items():
        entry = np.asarray(entry)
        if key.endswith("_bits") or not (same_bits or re.match(r"step/|sum/|[^/]*$", key)):
            continue
        if entry.dtype == held[key].dtype:
            assert snapshot(entry) == snapshot(held[key]), f"{key!r} changed in loading"
        else:
            assert entry.item() == held[key].item(), f"{key!r} changed in loading"


def check_usable(rng, subject, twin, path):
    subject.save(path)
    twin.load(path)
    entries = subject.entries()
    assert snapshot(twin.entries()) == snapshot(entries), "saving and loading again changed the state"
    subject.step(outlier=rng.choice([None, 3e38, -np.inf, np.nan]))
    # Whatever a step writes must load, but for a count that the step takes to the end of int64.
    if not any(entry.dtype == np.int64 and (entry == 2**63 - 2).any() for entry in entries.values()):
        subject.save(path)
        twin.load(path)


def try_inflated(rng, subject, header, data, path):
    """The file is sparse, and as long as its header says."""
    growth = damage.inflate(header, rng.choice(list(header)[1:]), CLAIMED_BYTES)
    with path.open("wb") as file:
        file.truncate(file.write(damage.join(header, data)) + growth)
    tracemalloc.start()
    try:
        refusal = refusal_of(subject, path)
        assert refusal and tracemalloc.get_traced_memory()[1] < ALLOWED_BYTES, (
            "the claimed size was allocated"
        )
    finally:
        tracemalloc.stop()
    return refusal


@functools.cache
def intact_entries(make):
    return make().entries()


def try_case(rng, families, path):
    """Returns the outcome."""
    family = rng.choice(families)
    entries, make = intact_entries(rng.choice(family)), rng.choice(family)
    subject = make()
    takes_dicts = isinstance(subject, subjects.Adam)
    (way,) = rng.choices(
        ["entries", "objects", "header", "bytes", "inflated", "intact"], [22, 4 * takes_dicts, 6, 3, 1, 1]
    )
    if way == "entries":
        entries = damage.damage_entries(rng, entries)
    if way == "objects":
        entries = damage.damage_objects(rng, entries)

    if way == "objects" or (way in ("entries", "intact") and takes_dicts and rng.random() < 0.5):
        refusal = refusal_of(subject, entries)
    else:
        header, data = damage.lay_out(entries, subject.format_name)
        if way == "inflated":
            return try_inflated(rng, subject, header, data, path)
        if way == "header":
            damage.damage_header(rng, header)
        file = damage.join(header, data)
        path.write_bytes(damage.damage_bytes(rng, file) if way == "bytes" else file)
        refusal = refusal_of(subject, path)
        # After damage to bytes the checksum is stale, so what loads must be the original.
        if way == "header" and not refusal:
            entries = safetensors.numpy.load_file(path)
    if refusal:
        assert way != "intact", f"an intact checkpoint was refused: {refusal}"
        return refusal
    check_faithful(subject.entries(), entries)
    subject.check_moments(entries)
    check_usable(rng, subject, make(), path)
    return LOADED


def use_library(path):
    with mock.patch.object(library, "shared_library_path", lambda name: path):
        library.load()
    assert str(Path(path).resolve()) in Path("/proc/self/maps").read_text(), "another library was loaded"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", help="the libfusestep.so to use in place of the package's")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--cases", type=int, default=3000)
    parser.add_argument("--only", type=int, help="repeats the one case of this number")
    options = parser.parse_args()

    if options.library:
        use_library(options.library)
    warnings.simplefilter("error")
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        families = list(subjects.families(Path(folder, "scratch")))
        for case in range(options.cases) if options.only is None else [options.only]:
            try:
                outcomes[
                    try_case(random.Random(f"{options.seed} {case}"), families, Path(folder, "state"))
                ] += 1
            except BaseException as error:
                command = f"python -m fuzz.checkpoints --seed {options.seed} --only {case}"
                error.add_note(f"To repeat it: PYTHONPATH=tests {command}")
                raise
    for outcome in [LOADED, *REFUSALS]:
        print(f"{outcomes[outcome]:9} checkpoints: {outcome}")
    if options.only is None and len(outcomes) <= len(REFUSALS):
        raise SystemExit("The run was too short or too narrow: a line above starts with 0.")


if __name__ == "__main__":
    main()
