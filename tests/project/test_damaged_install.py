"""An install that has lost its shared libraries raises, and says how to mend it."""

import re
from importlib import metadata
from unittest import mock

import pytest

import fusestep as fs
from support.children import output_of, python
from support.installs import copy_of_the_package


@pytest.fixture(scope="module")
def without_libraries(tmp_path_factory):
    return copy_of_the_package(tmp_path_factory.mktemp("damaged"), without="libfusestep*")


def test_whatever_needs_the_c_library_says_that_the_install_is_damaged(without_libraries):
    code = """
        x = np.ones(3, np.float32)
        calls = [lambda b=b: fs.global_norm(x, backend=b) for b in (None, "c", "numba", "reference")]
        calls += [lambda: fs.AdamW(x).step(+x), fs.get_num_threads, lambda: fs.set_num_threads(1)]
        for call in [*calls, lambda: fs.numba]:
            try:
                print(call())
            except RuntimeError as error:
                print(error)
    """
    lines = output_of(code, **without_libraries).splitlines()
    assert [bool(re.search("install is damaged.*Reinstall.*libfusestep", line)) for line in lines] == [
        True
    ] * 8


def test_info_still_answers_and_says_why_no_back_end_is_available(without_libraries):
    shown = python("-m", "fusestep", "info", **without_libraries)
    assert (shown.returncode, shown.stderr) == (1, "")
    for name in ("c", "numba", "reference"):
        assert re.search(f"back end {name} +unavailable.*damaged", shown.stdout), shown.stdout


def test_a_copy_without_package_metadata_still_has_an_info():
    with mock.patch.object(metadata, "version", side_effect=metadata.PackageNotFoundError):
        report = fs.info()
    assert (report["version"], report["backends"]["c"]) == (None, "available")
