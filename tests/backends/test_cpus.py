"""The default thread count and the workers' CPUs, under launchers and OpenMP runtimes that pin threads."""

import json
import os

import pytest

import fusestep as fs
from support.children import output_of

CPUS = sorted(os.sched_getaffinity(0))
USABLE = min(len(CPUS), fs.info()["thread_limits"]["cgroup_quota"] or len(CPUS))
pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")

REPORT = """
import json, os, pathlib, threading

def report():
    default = fs.get_num_threads()
    fs.set_num_threads(2)
    fs.global_norm(np.ones(1 << 20, np.float32))
    tasks = pathlib.Path("/proc/self/task").iterdir()
    (worker,) = [int(task.name) for task in tasks if (task / "comm").read_text() == "fusestep\\n"]
    print(json.dumps([default, sorted(os.sched_getaffinity(0)), sorted(os.sched_getaffinity(worker))]))
"""
# GCC's OpenMP pins the main thread as it loads. Wheels load it like this, with its names kept private.
LOAD_OPENMP = "import ctypes; ctypes.CDLL('libgomp.so.1')\n"


def report_after(code, **variables):
    """The default count, the caller's CPUs and a worker's."""
    return json.loads(output_of(REPORT + code, **variables))


@pytest.mark.parametrize(
    ("code", "variables"),
    [
        ("import torch\n", {"OMP_PROC_BIND": "true"}),
        (LOAD_OPENMP, {"OMP_PLACES": "threads"}),
        (LOAD_OPENMP, {"GOMP_CPU_AFFINITY": " ".join(map(str, CPUS))}),
    ],
    ids=["pytorch", "places", "list"],
)
def test_workers_get_the_cpus_that_openmp_took_from_the_main_thread(code, variables):
    default, callers, workers = report_after(code + "report()", **variables)
    assert (default, len(callers)) == (USABLE, 1)
    assert sorted(callers + workers) == CPUS


def test_openmp_s_pinning_does_not_let_workers_out_of_the_mask_that_the_process_was_given():
    code = f"os.sched_setaffinity(0, {CPUS[-1:]})\n{LOAD_OPENMP}report()"
    assert report_after(code, OMP_PROC_BIND="true") == [1, CPUS[-1:], CPUS[-1:]]


def test_a_first_call_from_a_pinned_thread_does_not_confine_the_process():
    code = f"threading.Thread(target=lambda: (os.sched_setaffinity(0, {CPUS[:1]}), report())).start()"
    assert report_after(code) == [USABLE, CPUS[:1], CPUS[1:]]


@pytest.mark.parametrize("variable", ["LOCAL_WORLD_SIZE", "LOCAL_SIZE"])
def test_two_ranks_get_half_of_the_cpus_each_whether_or_not_the_launcher_binds_them(variable):
    code = f"""
        import os
        print(fs.get_num_threads())
        os.sched_setaffinity(0, {CPUS[: len(CPUS) // 2]})
        fs.set_num_threads(None)
        print(fs.get_num_threads())
    """
    assert output_of(code, **{variable: "2"}).split() == [str(max(USABLE // 2, 1))] * 2
