"""A program written against a release keeps working: its Python calls, its flags and its C ABI."""

import ctypes
from pathlib import Path

import c_abi
import pytest
import python_api
import reference_page

import fusestep as fs

HERE = Path(__file__).parent
UPDATE = "if this change is meant to be kept for good, run tests/released/update.py"


def recorded(name):
    return (HERE / name).read_text().splitlines()


@pytest.fixture(scope="module")
def python_lines():
    return python_api.describe()


def test_the_python_interface_is_kept(python_lines):
    assert python_api.breaks(recorded("python_api.txt"), python_lines, python_api.CHANGELOG.read_text()) == []
    assert python_lines == recorded("python_api.txt"), UPDATE


def test_every_public_name_is_in_the_reference():
    assert reference_page.PAGE.read_text() == reference_page.text(), UPDATE
    assert [path for path, thing in python_api.exported() if not thing.__doc__] == []


def test_no_module_looks_public_without_being_recorded():
    package = Path(fs.__file__).parent
    modules = {
        ".".join(["fusestep", *path.relative_to(package).with_suffix("").parts]).removesuffix(".__init__")
        for path in package.rglob("*.py")
    }
    public = {name for name in modules if "._" not in name and not name.startswith("fusestep.kernels")}
    # Keras is only among the packages of tests/hosts, so its module is described by hand.
    assert public == {*python_api.MODULES, "fusestep.keras"}


def test_what_only_an_instance_or_only_the_class_shows_is_recorded(python_lines):
    assert "fusestep.torch.AdamW.last_step" in python_lines
    assert "fusestep.WarmUp.from_config needs no instance" in python_lines


def test_the_c_abi_is_kept():
    lines = c_abi.describe(c_abi.headers())
    assert c_abi.breaks(recorded("c_abi.txt"), lines) == []
    assert lines == recorded("c_abi.txt"), UPDATE


def test_the_installed_library_has_the_header_s_functions():
    header = (Path(fs.get_include()) / "fusestep.h").read_text()
    assert header == (c_abi.INCLUDE / "fusestep.h").read_text()
    names = c_abi.function_names(header)
    library = ctypes.CDLL(str(next(Path(fs.get_library_dir()).glob("libfusestep.*"))))
    assert names and [name for name in names if not hasattr(library, name)] == []


@pytest.mark.parametrize(
    ("signature", "is_kept"),
    [
        ("f(a, b=1, *, c=2, d=3)", True),
        ("f(a=0, b=1, c=2)", True),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(a, b, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, /, b=1, *, c=2)", False),
        ("f(x, b=1, *, c=2)", False),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("g(a, b=1, *, c=2)", False),
    ],
)
def test_a_changed_signature_is_judged_by_the_calls_that_it_takes(signature, is_kept):
    assert (python_api.breaks(["f(a, b=1, *, c=2)"], [signature]) == []) == is_kept


@pytest.mark.parametrize(
    ("released", "current", "changelog", "is_listed"),
    [
        (["fusestep.f(a=1)"], ["fusestep.f(a=2)"], "- `fs.f` now has\n  `a=2`.", True),
        (["fusestep.f(a=1)"], ["fusestep.f(a=2)"], "- `f` is faster.", False),
        (["fusestep.f(a=1)"], ["fusestep.f(a=2)"], "- `f` is faster.\n- `g` has `a=2`.", False),
        (["fusestep.f(a=1)"], ["fusestep.f(a=2)"], "- f has a new a.", False),
        (["fusestep.f(a=1, b=1)"], ["fusestep.f(a=2, b=2)"], "- `f(a=2)`", False),
        (["fusestep.f(**more)"], ["fusestep.f()"], "- `f` takes no `**more`.", True),
        (["fusestep.jax.C.m()"], [], "- `C.m()` is gone.", True),
        (["fusestep.jax.C.m()"], [], "- `C` and `D.m` are faster.", False),
        (["fusestep.C is a class", "fusestep.C.m()"], [], "- `fusestep.C` is gone.", True),
        (["python -m fusestep bench --quick"], [], "- `bench --quick` is gone.", True),
        (["python -m fusestep bench --quick"], [], "- `bench --slow` is gone.", False),
    ],
)
def test_a_break_is_allowed_only_by_an_entry_that_names_it(released, current, changelog, is_listed):
    assert python_api.breaks(released, current)
    assert (python_api.breaks(released, current, changelog) == []) == is_listed


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("} fusestep_device;", "int64_t more; } fusestep_device;", True),
        ("FUSESTEP_UINT8 = 7", "FUSESTEP_UINT8 = 7, FUSESTEP_MORE = 8", True),
        ("(int32_t isa);", "(int32_t renamed);", True),
        ("} fusestep_device;", "int32_t in_the_padding; } fusestep_device;", False),
        ("double beta1;", "float beta1;", False),
        ("double beta1;", "double inserted; double beta1;", False),
        ("FUSESTEP_UINT8 = 7", "FUSESTEP_UINT8 = 8", False),
        ("(int32_t isa);", "(int64_t isa);", False),
        ("(const fusestep_context *context);", "(fusestep_context *context);", False),
        ("const fusestep_tensor *grads;", "fusestep_tensor *grads;", False),
        ("const int64_t *const *indices;", "const int64_t **indices;", False),
        ("#include <stdint.h>", "#include <stdint.h>\n#pragma pack(4)", False),
        ("#include <stdint.h>", "#include <stdint.h>\n#define FUSESTEP_MORE 1", True),
        ("(void *pool, int64_t tasks", "(void *pool, int32_t tasks", False),
    ],
)
def test_a_changed_header_is_judged_by_the_programs_that_it_serves(old, new, is_kept):
    source = c_abi.headers()
    assert old in source
    assert (c_abi.breaks(recorded("c_abi.txt"), c_abi.describe(source.replace(old, new))) == []) == is_kept
