"""Trouble in a save or a load is an ordinary error that names the path, and memory stays within its bound."""

import json
import os
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import safetensors.numpy

import fusestep as fs
from support.children import output_of
from support.snapshots import refused, snapshot

TENSORS, SHAPE = 12, (512, 512)
TENSOR_BYTES = 4 * SHAPE[0] * SHAPE[1]


class Arrays:
    """Its state is two moments for each tensor. They lie in Fortran order, so a save must rearrange them."""

    arrays_per_tensor = 2

    def __init__(self, tensors=2, shape=(3, 4)):
        params = [np.ones(shape, np.float32, order="F") for _ in range(tensors)]
        self.optimizer = fs.AdamW(params)
        self.optimizer.step([np.ones_like(p) for p in params])
        self.save, self.load, self.visible = self.optimizer.save, self.optimizer.load, self.optimizer


class Variables:
    """Its state includes the weights."""

    arrays_per_tensor = 3

    def __init__(self, tensors=2, shape=(3, 4)):
        self.variables = [fs.Variable(np.ones(shape, np.float32, order="F")) for _ in range(tensors)]
        self.optimizer = fs.AdamWeightDecay()
        self.optimizer.apply_gradients([(v.numpy(), v) for v in self.variables])
        self.visible = [self.variables, [self.optimizer.get_slot(v, "m") for v in self.variables]]

    def save(self, path):
        self.optimizer.save(path, self.variables)

    def load(self, path):
        self.optimizer.load(path, self.variables)


both = pytest.mark.parametrize("make", [Arrays, Variables])


def peak_of(call, *arguments):
    tracemalloc.start()
    try:
        call(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@both
def test_a_save_holds_one_tensor_more_and_a_load_the_new_state_too(make, tmp_path):
    """Half a tensor is allowed for the header and the pieces."""
    trainer = make(TENSORS, SHAPE)
    assert peak_of(trainer.save, tmp_path / "state") < 1.5 * TENSOR_BYTES
    new_state = TENSORS * make.arrays_per_tensor
    assert peak_of(trainer.load, tmp_path / "state") < (new_state + 1.5) * TENSOR_BYTES


def test_a_first_load_holds_the_new_slots_once(tmp_path):
    (trainer := Variables(TENSORS, SHAPE)).save(tmp_path / "state")
    trainer.optimizer = fs.AdamWeightDecay()
    assert peak_of(trainer.load, tmp_path / "state") < (3 * TENSORS + 1.5) * TENSOR_BYTES


@pytest.mark.parametrize("make", ["Arrays", "Variables"])
def test_lack_of_memory_at_any_point_is_an_error_that_changes_nothing(make, tmp_path):
    code = f"""
        import json, os, resource, sys
        sys.path[:0] = sys.argv[2:]
        from test_checkpoint_trouble import {make} as make
        from support.snapshots import snapshot

        path, trainer, outcomes = sys.argv[1], make(3, (512, 512)), set()
        trainer.save(path)
        before, unlimited = hash(repr(snapshot(trainer.visible))), resource.getrlimit(resource.RLIMIT_AS)
        for verb, call in (("save", trainer.save), ("load", trainer.load)):
            for spare in range(0, 14 << 20, 1 << 19):
                with open("/proc/self/statm") as statm:
                    used = int(statm.read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (used + spare, unlimited[1]))
                try:
                    call(path)
                    outcomes.add(verb)
                except MemoryError as error:
                    outcomes.add(str(error))
                resource.setrlimit(resource.RLIMIT_AS, unlimited)
        assert hash(repr(snapshot(trainer.visible))) == before
        assert os.listdir(os.path.dirname(path)) == ["state"]
        print(json.dumps(sorted(outcomes)))
    """
    path, here = tmp_path / "state", os.path.dirname(__file__)
    # Otherwise malloc keeps freed memory, and serves the calls from that.
    output = output_of(code, path, here, os.path.dirname(here), MALLOC_MMAP_THRESHOLD_="65536")
    failures = [f"cannot {verb} {path}: there is not enough memory" for verb in ("load", "save")]
    assert json.loads(output) == [*failures, "load", "save"]


@both
@pytest.mark.parametrize("entries_read", [1, 3])
def test_a_file_that_shrinks_during_a_load_is_refused(make, tmp_path, monkeypatch, entries_read):
    (trainer := make()).save(path := tmp_path / "state")
    crc32, calls = zlib.crc32, []

    def crc32_and_then_truncate(*arguments):
        calls.append(None)
        if len(calls) == 2 * entries_read:
            os.truncate(path, 0)
        return crc32(*arguments)

    monkeypatch.setattr(zlib, "crc32", crc32_and_then_truncate)
    with refused(ValueError, str(path), "truncated", unchanged=trainer.visible):
        trainer.load(path)


@both
def test_a_fifo_is_refused_without_waiting_for_its_other_end(make, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    for call in (make().save, make().load):
        with refused(OSError, str(path), "Not a regular file"):
            call(path)


def with_header(path, edit):
    file = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", file)[0]
    header = edit(file[8:end])
    path.write_bytes(struct.pack("<Q", len(header)) + header + file[end:])


@both
def test_a_header_past_the_limit_is_refused_unread(make, tmp_path):
    (trainer := make()).save(path := tmp_path / "state")
    with_header(path, lambda header: header.ljust(2**20))
    trainer.load(path)
    with_header(path, lambda header: header.ljust(2**21))

    def load():
        with refused(ValueError, str(path), "2,097,152 bytes", "limit"):
            trainer.load(path)

    assert peak_of(load) < 2**18


@pytest.mark.parametrize(
    "edit",
    [
        lambda header: b"[" * 10**5,
        lambda header: header.replace(b'"shape":[3,4]', b'"shape":[' + b"1," * 10**5 + b"12]"),
        lambda header: header.replace(b'"shape":[3,4]', b'"shape":[' + b"9" * 10**5 + b"]"),
        lambda header: header.replace(b'"m/0"', b'"' + b"m" * 10**5 + b'"'),
        lambda header: header.replace(b'"F32"', b'"' + b"F" * 10**5 + b'"'),
    ],
    ids=["nesting", "axes", "digits", "key", "dtype"],
)
def test_a_monstrous_header_gets_a_short_message(tmp_path, edit):
    (trainer := Arrays()).save(path := tmp_path / "state")
    with_header(path, edit)
    with pytest.raises(ValueError, match="cannot load") as caught:
        trainer.load(path)
    assert len(str(caught.value)) < 1000 + len(str(path))


def test_the_longest_names_and_most_axes_stay_within_the_header_s_limit(tmp_path):
    params = {name: np.ones([1] * 64, np.float16) for name in ("\0" * 10**5, "\N{PILE OF POO}" * 10**5)}
    saved, loaded = (fs.AdamW(params, amsgrad=True, moment_bits=8) for _ in range(2))
    saved.accumulate(params)
    saved.save(tmp_path / "state")
    loaded.load(tmp_path / "state")
    assert snapshot(loaded) == snapshot(saved)
    assert snapshot(safetensors.numpy.load_file(tmp_path / "state")) == snapshot(saved.state_dict())


def test_a_name_that_utf_8_cannot_hold_is_refused_before_anything_is_written(tmp_path):
    with refused(ValueError, str(tmp_path), "surrogate"):
        fs.AdamW({"\ud800": np.ones(1)}).save(tmp_path / "state")
    assert os.listdir(tmp_path) == []
