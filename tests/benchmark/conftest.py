import pytest
import torch
from tiny_race import ALWAYS_INSTALLED

import fusestep as fs
from fusestep._bench.contenders import load_contenders


@pytest.fixture(scope="module")
def contenders():
    threads = fs.get_num_threads(), torch.get_num_threads()
    loaded, missing = load_contenders(ALWAYS_INSTALLED, threads[0])
    assert not missing
    yield loaded
    torch.set_num_threads(threads[1])
