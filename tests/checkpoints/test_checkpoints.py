"""Checkpoints resume bit for bit, and a bad one changes nothing."""

import errno
import math
import os
import stat

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch

import fusestep as fs
from fusestep.testing import place
from fusestep.testing._floats import BF16, F16, F32, F64, values
from fusestep.testing._layouts import NAMED
from support.children import output_of
from support.snapshots import refused, snapshot

KINDS = {
    "a/b": ((9, 13), F32),
    "half": ((5, 7), F16),
    "é": ((6, 11), BF16),
    "": ((), F64),
    "none": ((0, 2), F32),
}


def tensors(seed, layout="dense"):
    rng = np.random.default_rng(seed)
    return {key: place(values(rng, shape, dtype), NAMED[layout]) for key, (shape, dtype) in KINDS.items()}


def optimizer(params, **options):
    return fs.AdamW(params, lambda t: 0.01 / (1 + t), **{"amsgrad": True, "clip_global_norm": 1, **options})


def trained(layout="dense", pending=True, seed=0, **options):
    opt = optimizer(params := tensors(seed, layout), seed=2**64 - 1 - seed, **options)
    opt.step(tensors(seed + 1))
    opt.step(tensors(seed + 2) | {"half": None})
    opt.step(tensors(seed + 3) | {"": np.array(math.nan)})
    for batch in range(2 * pending):
        opt.accumulate(tensors(seed + 4 + batch) | {"é": None})
    return opt, params


@pytest.fixture
def path(tmp_path):
    """A checkpoint of `trained()`."""
    trained()[0].save(tmp_path / "state.safetensors")
    return tmp_path / "state.safetensors"


def rewrite(path, entries=None, **metadata):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() | metadata
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | (entries or {}), path, metadata)


@pytest.mark.parametrize("layout", ["dense", "transposed", "reversed"])
@pytest.mark.parametrize("pending", [False, True])
@pytest.mark.parametrize("through_file", [False, True])
def test_training_resumes_bit_for_bit(backend, tmp_path, layout, pending, through_file):
    original, params = trained(layout, pending, backend=backend)
    resumed, copies = trained(layout, not pending, seed=50, backend=backend)
    for key, p in params.items():
        copies[key][...] = p
    if through_file:
        original.save(tmp_path / "state")
        resumed.load(str(tmp_path / "state"))
    else:
        resumed.load_state_dict(original.state_dict())
    assert snapshot(resumed) == snapshot(original)

    def go_on(opt):
        norms = [opt.step().grad_norm] if pending else []
        opt.accumulate(tensors(7))
        return [*norms, opt.step().grad_norm, opt.step(tensors(8)).grad_norm]

    assert go_on(resumed) == go_on(original)
    assert snapshot([resumed, copies]) == snapshot([original, params])


@pytest.mark.parametrize("grad_layout", ["dense", "transposed", "padded rows"])
@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_a_large_pending_sum_resumes_with_the_same_norm(dtype, layout, grad_layout):
    rng = np.random.default_rng(0)
    for _ in range(3):
        x = values(rng, (301, 503), dtype)
        original, resumed = (fs.AdamW(place(x, NAMED[layout]), clip_global_norm=1) for _ in range(2))
        original.accumulate(place(x, NAMED[grad_layout]))
        resumed.load_state_dict(original.state_dict())
        assert resumed.step().grad_norm == original.step().grad_norm


def test_a_pending_sum_of_only_none_resumes():
    original, resumed = fs.AdamW([np.ones(2)]), fs.AdamW([p := np.ones(2)])
    original.accumulate([None])
    resumed.load_state_dict(original.state_dict())
    assert resumed.accumulated == 1
    resumed.step()
    assert p.tolist() == [1, 1]


def test_a_file_is_plain_safetensors_in_c_order_whatever_the_parameters_layout(tmp_path):
    (transposed, _), (dense, _) = trained("transposed"), trained("dense")
    transposed.save(tmp_path / "state")
    assert all(x.flags.c_contiguous for x in transposed.state_dict().values())
    assert snapshot(safetensors.numpy.load_file(tmp_path / "state")) == snapshot(transposed.state_dict())
    dense.load(tmp_path / "state")
    assert snapshot(dense) == snapshot(transposed)


def test_loading_keeps_full_precision_for_16_bit_pytorch_parameters(tmp_path):
    original, resumed = (fs.AdamW(torch.ones(9, dtype=torch.bfloat16)) for _ in range(2))
    original.step(torch.linspace(0.1, 1, 9))
    original.save(tmp_path / "state")
    resumed.load(tmp_path / "state")
    assert snapshot([resumed.master_weights(), resumed.moments()]) == snapshot(
        [original.master_weights(), original.moments()]
    )


def test_loading_sets_neither_parameters_nor_hyper_parameters(path):
    opt = fs.AdamW(params := tensors(9), lr=0.5, amsgrad=True)
    opt.load(path)
    assert (opt.lr, opt.steps, opt.skipped_steps, opt.accumulated) == (0.5, 2, 1, 2)
    assert opt.step().grad_norm is None
    params_before = snapshot(params)
    opt.load(path)
    assert snapshot(params) == params_before


def test_a_loaded_optimizer_shares_no_memory_with_its_source(path):
    opt, _ = trained()
    state = opt.state_dict()
    opt.load_state_dict(state)
    before = snapshot(state), path.read_bytes()
    opt.step()
    opt.load(path)
    opt.step()
    assert (snapshot(state), path.read_bytes()) == before


def assert_load_refused(path, *fragments, error=ValueError):
    opt, params = trained(seed=50)
    with refused(error, str(path), *fragments, unchanged=[opt, params]):
        opt.load(path)


@pytest.mark.parametrize("kept", [0, 5, 8, 100, -1000, -1])
def test_a_truncated_file_is_refused(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    assert_load_refused(path, "truncated")


def test_a_flipped_bit_anywhere_is_refused_or_harmless(path):
    intact, (opt, _) = path.read_bytes(), trained()
    expected = snapshot(opt)
    for position in range(0, len(intact), 7):
        damaged = bytearray(intact)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        try:
            opt.load(path)
        except ValueError as error:
            assert str(path) in str(error)
        assert snapshot(opt) == expected, f"byte {position}"


def test_a_changed_value_is_reported_as_corruption(path):
    rewrite(path, {"m/a/b": np.zeros((9, 13), F32)})
    assert_load_refused(path, "corrupt")


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("step,loss\n1,2.5\n"),
        lambda path: torch.save({"state": {}}, path),
        lambda path: safetensors.numpy.save_file({"weight": np.ones(3)}, path),
        lambda path: safetensors.numpy.save_file({"weight": np.ones(3, BF16)}, path, {"format": "pt"}),
    ],
    ids=["text", "pickle", "weights", "bfloat16 weights"],
)
def test_a_foreign_file_is_refused(path, write):
    write(path)
    assert_load_refused(path, "not ")


def test_a_newer_format_is_refused(path):
    rewrite(path, format_version="99")
    assert_load_refused(path, "99", "newer")


def test_a_missing_file_or_a_directory_raises_the_usual_error(tmp_path):
    assert_load_refused(tmp_path / "absent", error=FileNotFoundError)
    assert_load_refused(tmp_path, error=IsADirectoryError)


@pytest.mark.parametrize(
    ("changes", "options", "fragment"),
    [
        ({"é": np.ones((11, 6), BF16)}, {}, "(11, 6)"),
        ({"é": np.ones((6, 11), F32)}, {}, "é"),
        ({"half": np.ones((5, 7), BF16)}, {}, "half"),
        ({"a/b": np.ones((9, 13), F64)}, {}, "float64"),
        ({"extra": np.ones(1)}, {}, "extra"),
        ({}, {"amsgrad": False}, "amsgrad"),
    ],
)
def test_a_checkpoint_of_other_parameters_is_refused(path, changes, options, fragment):
    opt = optimizer(params := tensors(0) | changes, **options)
    opt.step({key: np.ones_like(p) for key, p in params.items()})
    for call in (lambda: opt.load(path), lambda: opt.load_state_dict(trained()[0].state_dict())):
        with refused(ValueError, fragment, unchanged=[opt, params]):
            call()


@pytest.mark.parametrize(
    ("changes", "fragment"),
    [
        ({"format_version": np.int64(99)}, "newer"),
        ({"format_version": None}, "format_version"),
        ({"v/é": None}, "v/é"),
        ({"v/é": np.ones((6, 11), BF16)}, "v/é"),
        ({"v/é": [[1.0], [1.0, 2.0]]}, "v/é"),
        ({"step/é": np.int64(-1)}, "step/é"),
        ({"steps": np.float64(1.5)}, "steps"),
        ({"accumulated": np.int64(0)}, "sums"),
        ({"unknown": np.ones(1)}, "unknown"),
    ],
)
def test_a_malformed_state_dict_is_refused(changes, fragment):
    opt, _ = trained(seed=50)
    state = {key: x for key, x in (trained()[0].state_dict() | changes).items() if x is not None}
    with refused(ValueError, fragment, unchanged=opt):
        opt.load_state_dict(state)


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(tmp_path):
    opt, path, umask = trained()[0], tmp_path / "state", os.umask(0o027)
    try:
        opt.save(path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o604)
        opt.save(path)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o604
    assert os.listdir(tmp_path) == ["state"]


def test_saving_through_a_link_replaces_its_target_and_spares_an_open_reader(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    os.symlink(path.name, "latest")
    opt, old = trained(seed=50)[0], path.read_bytes()
    with path.open("rb") as reader:
        opt.save("latest")
        assert reader.read() == old
    assert os.path.islink("latest")
    assert snapshot(safetensors.numpy.load_file(path)) == snapshot(opt.state_dict())


@pytest.mark.parametrize("target", ["absent/state", "state.safetensors/inside", "."])
def test_saving_to_an_impossible_path_raises_and_leaves_no_litter(path, target):
    with refused(OSError, str(path.parent / target)):
        trained()[0].save(path.parent / target)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("failure", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("stage", ["fsync", "replace"])
def test_a_save_that_fails_late_leaves_the_old_file(path, monkeypatch, stage, failure):
    def fail(*_):
        raise failure

    old = path.read_bytes()
    monkeypatch.setattr(os, stage, fail)
    with pytest.raises(type(failure)):
        trained(seed=50)[0].save(path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (old, [path.name])


def test_a_full_disk_raises_oserror_and_leaves_the_old_file(path):
    old = path.read_bytes()
    code = """
        import resource, sys
        opt = fs.AdamW(np.ones(100_000, np.float32))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            opt.save(sys.argv[1])
        except OSError as error:
            print(error.errno, error.filename)
    """
    assert output_of(code, path) == f"{errno.EFBIG} {path}"
    assert (path.read_bytes(), os.listdir(path.parent)) == (old, [path.name])


def test_a_path_that_ends_in_a_separator_is_not_taken_for_a_file(tmp_path):
    with pytest.raises(IsADirectoryError):
        fs.AdamW(np.ones(3)).save(f"{tmp_path}/folder/")
    assert list(tmp_path.iterdir()) == []
