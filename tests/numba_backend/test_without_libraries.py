"""Where the shared libraries do not load, Numba stands in, and says so."""

import json
import re
from importlib import metadata
from unittest import mock

import numpy as np
import pytest

import fusestep as fs
from fusestep.testing._floats import F32
from support.children import output_of, python
from support.installs import copy_of_the_package


@pytest.fixture(scope="module")
def without_libraries(tmp_path_factory):
    """The copy takes along what is compiled, so this fills the cache first."""
    for max_norm in (None, 1):
        fs.AdamW(p := np.ones(2**18, F32), clip_global_norm=max_norm, backend="numba").step(+p)
    return copy_of_the_package(tmp_path_factory.mktemp("broken"), without="libfusestep*")


TRAIN = """
    import json, warnings, zlib
    import torch
    fs.set_num_threads(2)
    report = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        grad = np.linspace(-1, 1, 2**18, dtype=np.float32)
        fs.AdamW(p := np.ones_like(grad), clip_global_norm=1).step(grad)
        report["numpy"] = zlib.crc32(p), fs.global_norm(p), fs.global_norm(p[:9], backend="reference")
        w = torch.nn.Parameter(torch.ones(2**18))
        optimizer = fs.torch.AdamW([w])
        for _ in range(2):
            w.grad = torch.tensor(grad)
            norm = fs.torch.clip_grad_norm_([w], 1.0)
            optimizer.step()
        report["torch"] = zlib.crc32(w.detach().numpy()), norm.item(), w._version > 0
        try:
            fs.accumulate([p[:5], p[4:]], [None, None])
        except ValueError as error:
            report["refusal"] = str(error)
    report["threads"] = fs.get_num_threads(), fs.info()["threads"]
    warned = [(w.category.__name__, w.filename, str(w.message)) for w in caught]
    print(json.dumps([report, warned]))
"""


def test_without_any_shared_library_numba_gives_the_same_results_and_one_warning(without_libraries):
    expected, no_warnings = json.loads(output_of(TRAIN))
    report, [(category, file, message)] = json.loads(output_of(TRAIN, **without_libraries))
    assert report == expected and "overlaps" in report["refusal"] and not no_warnings
    assert (category, file) == ("RuntimeWarning", "<string>")
    assert re.search("C library.*reinstall.*libfusestep.*Numba", message)


def test_without_the_c_library_asking_for_it_raises_and_info_says_why(without_libraries):
    child = python("-c", "import fusestep; fusestep.global_norm([], backend='c')", **without_libraries)
    assert re.match("RuntimeError: backend 'c' .*reinstall.*libfusestep", child.stderr.splitlines()[-1])
    shown = python("-m", "fusestep", "info", FUSESTEP_NUM_THREADS="3", **without_libraries)
    assert (shown.returncode, shown.stderr) == (1, "")
    for line in ("back end c +unavailable.*C library", "back end numba +available", "threads +3"):
        assert re.search(line, shown.stdout), shown.stdout


def test_without_either_back_end_one_error_gives_both_reasons(without_libraries):
    code = """
        for backend in (None, "numba"):
            try:
                fs.global_norm([], backend=backend)
            except RuntimeError as error:
                print(error)
    """
    default, named = output_of(code, NUMBA_DISABLE_JIT="1", **without_libraries).splitlines()
    assert re.search("C library.*NUMBA_DISABLE_JIT", default) and "NUMBA_DISABLE_JIT" in named


def test_a_copy_without_package_metadata_still_has_an_info():
    with mock.patch.object(metadata, "version", side_effect=metadata.PackageNotFoundError):
        report = fs.info()
    assert (report["version"], report["backends"]["c"]) == (None, "available")
