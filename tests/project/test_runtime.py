"""Imports, environment variables, diagnostics and the installed files."""

import json
import os
import re
from pathlib import Path

import pytest

import fusestep as fs
from support import backends
from support.children import output_of, python
from support.installs import copy_of_the_package

ISAS = ("scalar", "avx2", "avx512", "neon")
STEP = """
    p = np.ones(3, np.float32)
    try:
        fs.AdamW(p, weight_decay=0).step(p.copy())
    except (ValueError, RuntimeError) as error:
        print(type(error).__name__, error)
    print(p[0])
"""


def info_under(**variables):
    return json.loads(output_of("import json; print(json.dumps(fs.info()))", **variables))


def test_importing_and_stepping_load_no_framework():
    code = STEP + "    import sys; print(sorted({'torch', 'jax', 'numba'} & sys.modules.keys()))"
    assert output_of(code).splitlines() == ["0.999", "[]"]


@pytest.mark.parametrize(
    ("subpackage", "extra", "name"),
    [
        ("jax", "jax", "jax"),
        ("distribute", "jax", "jax"),
        ("flax", "flax", "Flax"),
        ("keras", "keras", "Keras"),
        ("torch", "torch", "PyTorch"),
    ],
)
def test_without_its_framework_an_import_says_what_to_install(subpackage, extra, name):
    code = f"""
        import sys
        sys.modules["{extra}"] = None
        try:
            import fusestep.{subpackage}
        except ModuleNotFoundError as error:
            print(error.name, error)
    """
    assert output_of(code) == f"{extra} fusestep.{subpackage} needs {name}: pip install 'fusestep[{extra}]'"


def test_a_step_needs_no_compiler_and_no_home(tmp_path):
    assert output_of(STEP, PATH="", HOME=str(tmp_path / "absent")) == "0.999"
    assert not os.listdir(tmp_path)


def test_pytorch_may_be_imported_after_the_first_step():
    code = STEP + "    import torch; fs.clip_by_value_(x := torch.ones(1), 0.5); print(x.item(), x._version)"
    assert output_of(code).splitlines() == ["0.999", "0.5 1"]


@pytest.mark.parametrize(
    "make", ["fs.cast(np.ones(2), 'bfloat16')", "np.ones(2, __import__('ml_dtypes').bfloat16)"]
)
def test_bfloat16_may_be_met_after_the_first_step(make):
    code = f"""{STEP}
    (opt := fs.AdamW(p := {make}, weight_decay=0)).step(p.copy())
    print(p.dtype, opt.master_weights()[0])
    """
    assert output_of(code).splitlines() == ["0.999", "bfloat16 0.999"]


def test_the_pytorch_adapter_loads_on_first_use():
    assert output_of("print(*fs.torch.__all__)") == "SGD Adam AdamW Optimizer clip_grad_norm_"


def test_only_the_listed_names_are_public():
    lazy = {"distribute", "flax", "jax", "keras", "numba", "testing", "torch", "transformers"}
    public = {name for name in vars(fs) if not name.startswith("_")}
    assert public - lazy == {*fs.__all__, "kernels", "rules"}


@pytest.mark.parametrize("isa", ISAS)
def test_a_forced_instruction_set_runs_or_raises(isa):
    output = output_of(STEP + "    print(fs.info()['isa'])", FUSESTEP_ISA=isa)
    if isa in fs.info()["supported_isas"]:
        assert output.splitlines() == ["0.999", isa]
    else:
        assert re.fullmatch(f"RuntimeError .*FUSESTEP_ISA.*{isa}.*\n1.0\nNone", output)


def test_the_widest_instruction_set_is_the_default():
    report = info_under()
    assert report["isa"] == max(report["supported_isas"], key=ISAS.index)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("FUSESTEP_ISA", "sse9"),
        ("FUSESTEP_NUM_THREADS", "0"),
        ("FUSESTEP_NUM_THREADS", "2.5"),
        ("LOCAL_WORLD_SIZE", "many"),
    ],
)
def test_a_malformed_variable_is_named_and_nothing_is_written(name, value):
    assert re.fullmatch(f"ValueError .*{name}.*{value}.*\n1.0", output_of(STEP, **{name: value}))
    shown = python("-m", "fusestep", "info", **{name: value})
    assert shown.returncode == 1 and re.search(f"unavailable.*{name}", shown.stdout)


def test_the_default_thread_count_follows_affinity():
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(fs.get_num_threads())"
    assert output_of(code) == "1"


@pytest.mark.parametrize("ranks", [1, 2, 1000])
def test_local_ranks_share_the_usable_cores(ranks):
    report = info_under(LOCAL_WORLD_SIZE=str(ranks), OMP_NUM_THREADS="1")
    usable = min(len(os.sched_getaffinity(0)), report["thread_limits"]["cgroup_quota"] or os.cpu_count())
    assert report["threads"] == max(usable // ranks, 1)


def test_an_explicit_thread_count_wins():
    code = """
        for count in (5, None):
            print(fs.get_num_threads())
            fs.set_num_threads(count)
        print(fs.get_num_threads())
    """
    assert output_of(code, FUSESTEP_NUM_THREADS="3", LOCAL_WORLD_SIZE="8").split() == ["3", "5", "3"]
    with backends.threads(6):
        assert fs.info()["threads"] == 6


@pytest.mark.parametrize("name", backends.COMPILED_NAMES)
def test_threads_are_started_only_for_large_work(name):
    code = """
        import os, sys
        # Numba's first loop imports SciPy, where it is installed, whose BLAS starts threads of its own.
        fs.global_norm(np.ones(1, np.float32), backend=sys.argv[1])
        before = len(os.listdir("/proc/self/task"))
        for size in (100, 2**22):
            fs.global_norm(np.ones(size, np.float32), backend=sys.argv[1])
            print(len(os.listdir("/proc/self/task")) - before)
    """
    assert output_of(code, name, FUSESTEP_NUM_THREADS="3").split() == ["0", "2"]


def test_info_shows_the_instruction_set_threads_back_ends_and_a_launchers_setting():
    shown = python(
        "-m", "fusestep", "info", FUSESTEP_ISA="scalar", FUSESTEP_NUM_THREADS="3", OMP_NUM_THREADS="1"
    )
    assert shown.returncode == 0
    for line in (
        "instruction set +scalar",
        "threads +3",
        "back end c +available",
        "back end numba +available",
        "OMP_NUM_THREADS +1",
    ):
        assert re.search(f"^{line}", shown.stdout, re.MULTILINE), shown.stdout


def test_a_missing_reader_is_a_damaged_install(tmp_path):
    variables = copy_of_the_package(tmp_path, without="libfusestep_reader.*")
    code = """
        try:
            fs.global_norm(np.ones(3))
        except RuntimeError as error:
            print(error)
    """
    assert "install is damaged" in output_of(code, **variables)
    assert info_under(**variables)["batch_reader"].startswith("unavailable: fusestep's install is damaged")


def test_the_header_and_library_are_where_the_package_says():
    source = Path(__file__).parents[2] / "csrc" / "include" / "fusestep.h"
    assert Path(fs.get_include(), "fusestep.h").read_text() == source.read_text()
    code = """
        import ctypes, glob
        (path,) = glob.glob(fs.get_library_dir() + "/libfusestep.so")
        version = ctypes.CDLL(path).fusestep_version
        version.restype = ctypes.c_char_p
        print(version().decode())
    """
    assert output_of(code) == fs.info()["version"]
