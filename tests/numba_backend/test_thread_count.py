"""The Numba back end works out its thread count by the rules of the C library."""

import pytest

import fusestep as fs
from fusestep.kernels import thread_count
from support import backends


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000", "cpu.max": "8 1"}, 2),
        ("0::/outside/the/container", {"cpu.max": "300000 100000"}, 3),
        ("2:cpuset:/a\n1:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "4", "cpu/a/cpu.cfs_period_us": "1"}, 4),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 0),
        ("2:cpuset:/", {"cpuset/cpu.max": "1 1"}, 0),
    ],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert thread_count.cgroup_quota(tmp_path / "membership", tmp_path) == expected


@pytest.mark.parametrize("name", ["FUSESTEP_NUM_THREADS", "LOCAL_WORLD_SIZE"])
@pytest.mark.parametrize("value", ["", "1", " 3", "+2", "1024", "1025", "0", "-1", "2 ", "1_0", "two"])
def test_the_thread_count_is_that_of_c(monkeypatch, name, value):
    def outcome(call):
        try:
            return call()
        except ValueError as error:
            return str(error)

    monkeypatch.setenv(name, value)
    with backends.threads(None):
        assert outcome(fs._engine.diagnostics._numba_threads) == outcome(fs.get_num_threads)
