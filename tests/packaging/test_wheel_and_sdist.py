"""The sdist, the wheel that pip builds from it, and that wheel once repaired."""

import os
import re
import shutil
import sys
import tarfile
import tomllib
import zipfile

import abi3info
import pytest
from manual import INSTALL_COMMANDS, STEP_OUTPUT, STEP_SOURCE
from user import ROOT, User

LIBRARIES = ("", "_cuda", "_reader", "_torch", "_xla_cpu", "_xla_cuda")


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    builder = User(tmp_path_factory.mktemp("builder"))
    builder.commit_working_tree()
    nvcc_folder = builder.run(ROOT / "tests/cuda/find_nvcc.sh").strip()
    # pip unpacks and builds under TMPDIR, so that every build path starts alike.
    path = os.pathsep.join([builder.environment["PATH"], nvcc_folder])
    builder.shell(INSTALL_COMMANDS["Building packages"], PATH=path, TMPDIR=builder.home)
    return builder


@pytest.fixture(scope="module")
def wheel(builder):
    (wheel,) = builder.clone.glob("wheelhouse/*")
    return wheel


@pytest.fixture(scope="module")
def user(wheel, tmp_path_factory):
    """Has the repaired wheel, and no source."""
    user = User(tmp_path_factory.mktemp("wheel"))
    shutil.copytree(wheel.parent, user.clone / "wheelhouse")
    user.shell(INSTALL_COMMANDS["From a wheel"])
    return user


def tracked_files(builder):
    return set(builder.shell("git ls-files").splitlines())


def test_every_section_of_the_page_is_run():
    assert list(INSTALL_COMMANDS) == ["From source", "Building packages", "From a wheel", "C from the wheel"]


def test_the_page_lists_the_declared_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    rows = re.findall(r"^\| `?(\w+)`? \|.*\| (`.*>=.*`) \|$", (ROOT / "docs/install.md").read_text(), re.M)
    listed = {extra: names.replace("`", "").split(", ") for extra, names in rows}
    assert listed == {"none": project["dependencies"], **project["optional-dependencies"]}


def test_the_sdist_holds_the_tracked_files_and_no_link(builder):
    (sdist,) = builder.clone.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert all(member.isfile() for member in archive)
        names = {name.split("/", 1)[1] for name in archive.getnames()}
    left_out = {".ci/run", ".gitattributes", ".gitignore", "python/fusestep/kernels"}
    assert names == tracked_files(builder) - left_out | {"PKG-INFO"}


def test_what_pip_builds_from_the_sdist_runs_the_main_job_without_extras(builder, tmp_path):
    user = User(tmp_path)
    user.run("pip", "install", *builder.clone.glob("dist/*.whl"))
    user.run_main_job("c")


def test_auditwheel_finds_a_manylinux_wheel_for_every_python(builder, wheel):
    platform = re.fullmatch(r"fusestep-[\d.]+-py3-none-(manylinux_\w+).*\.whl", wheel.name)[1]
    report = " ".join(builder.run("auditwheel", "show", wheel).split())
    assert f'is consistent with the following platform tag: "{platform}"' in report


def test_the_wheel_holds_the_package_and_nothing_else(builder, wheel):
    modules = {
        name.removeprefix("python/fusestep/")
        for name in tracked_files(builder)
        if name.startswith(("python/fusestep/", "kernels/")) and name.endswith(".py")
    }
    expected = {
        *modules - {"kernels/generate_ffi.py"},
        "kernels/_ffi.py",
        "py.typed",
        "include/fusestep.h",
        "include/fusestep_cuda.h",
        *(f"lib/libfusestep{suffix}.so" for suffix in LIBRARIES),
    }
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not re.search(r"/$|\.dist-info/", name)}
    assert names == {f"fusestep/{name}" for name in expected}


def test_the_wheel_names_no_build_path(builder, wheel):
    with zipfile.ZipFile(wheel) as archive:
        folder = bytes(builder.home.parent)
        assert [name for name in archive.namelist() if folder in archive.read(name)] == []


def test_the_libraries_load_from_their_own_folder_and_use_only_the_stable_abi_of_python_3_11(user):
    stable = {symbol.name for symbol, about in abi3info.FUNCTIONS.items() if about.added.minor <= 11}
    libraries = list(user.venv.glob("lib/*/site-packages/fusestep/lib/*"))
    assert len(libraries) == len(LIBRARIES)
    for library in libraries:
        dynamic = user.run("readelf", "--dynamic", "--dyn-syms", "--wide", library)
        assert set(re.findall(r"PATH\).*\[(.*)\]", dynamic)) <= {"$ORIGIN"}, library.name
        used = set(re.findall(r" (_?Py[A-Z_]\w*)", dynamic))
        assert "libpython" not in dynamic and used <= stable, library.name
        assert bool(used) == (library.name == "libfusestep_reader.so")
        user.run("python", "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", library)


def test_the_cuda_library_gets_as_far_as_the_driver(user):
    state = user.run("python", "-c", "import fusestep; print(fusestep.info()['cuda'])")
    assert state == "available\n" or state.startswith("unavailable: there is no GPU"), state


def test_the_wheel_runs_with_no_compiler_and_nowhere_to_write(user, tmp_path):
    # Root obeys file modes only once it gives up the right to override them.
    obey_modes = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    bare = [*(obey_modes if os.geteuid() == 0 else []), "env", "-i", f"HOME={user.home}", f"PATH={tmp_path}"]
    python = [*bare, "JAX_PLATFORMS=cpu", user.venv / "bin/python"]
    user.run("chmod", "-R", "a-w", user.home, user.venv)
    try:
        for folder in (user.home, *user.venv.glob("lib/*/site-packages/fusestep/kernels/numba")):
            with pytest.raises(AssertionError, match="PermissionError"):
                user.run(*python, "-c", f"open('{folder}/probe', 'w')")
        user.run_main_job("c", "numba", "jax", python=python)
    finally:
        user.run("chmod", "-R", "u+w", user.home, user.venv)


def test_the_wheel_runs_under_pytorch(user, wheel, tmp_path):
    """PyTorch is too large to install again, so the wheel goes ahead of this environment's packages."""
    user.run("pip", "install", "--no-deps", "--target", tmp_path, wheel)
    where = user.run(sys.executable, "-c", "import fusestep; print(fusestep.__file__)", PYTHONPATH=tmp_path)
    assert where.startswith(str(tmp_path))
    user.run_main_job("torch", python=[sys.executable], PYTHONPATH=tmp_path)


def test_c_builds_against_the_wheel(user):
    (user.clone / "step.c").write_text(STEP_SOURCE)
    assert user.shell(INSTALL_COMMANDS["C from the wheel"]) == STEP_OUTPUT
