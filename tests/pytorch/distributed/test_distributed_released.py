"""Distributed checkpoints that a release wrote load with the default planner, and resume as they did."""

import tarfile

import numpy as np
import pytest

from pytorch.distributed import stored_checkpoints as stored
from pytorch.distributed.ranks import run_on_ranks
from pytorch.distributed.twins import assert_same_records, load
from support.docs import ROOT

RELEASES = sorted((ROOT / "tests/released/checkpoints").iterdir())


def resume(folder, layout):
    # The rate, the betas, the clip and the seed must come from the checkpoint.
    model, optimizer = stored.start()
    load(model, optimizer, folder / layout, **stored.LAYOUTS[layout])
    with np.load(folder / "resumed.npz") as expected:
        assert_same_records(stored.train(model, optimizer, stored.STEPS_AFTER), dict(expected))


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("layout", stored.LAYOUTS)
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_stored_checkpoint_resumes_bit_for_bit(release, layout, size, tmp_path):
    with tarfile.open(release / "torch-distributed.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run_on_ranks(size, resume, folder=tmp_path, layout=layout)
