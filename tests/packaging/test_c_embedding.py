"""`meson install`, and C programs over what it installs."""

import re

import pytest
from manual import C_COMMANDS, STEP_OUTPUT, STEP_SOURCE
from user import User

WARNINGS = "-Wall -Wextra -pedantic -Werror"
STATIC = "-static $(pkg-config --static --cflags --libs fusestep)"


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    return User(tmp_path_factory.mktemp("c"))


@pytest.fixture(scope="module")
def transcript(user):
    """What all the commands of the page print, in one shell."""
    user.commit_working_tree()
    (user.clone / "step.c").write_text(STEP_SOURCE)
    return user.shell("".join(C_COMMANDS.values()))


@pytest.fixture(scope="module")
def prefix(user, transcript):
    user.environment["PKG_CONFIG_PATH"] = str(user.home / ".local/lib/pkgconfig")
    return user.home / ".local"


def needed_by(user, binary):
    return set(re.findall(r"\(NEEDED\).*\[(.*)\]", user.run("readelf", "--dynamic", binary)))


def training(output):
    """The errors and the hash of the weights."""
    return re.findall(r"^step .*|^weights .*", output, re.MULTILINE)


def test_it_installs_headers_two_libraries_and_a_pkg_config_file(user, prefix):
    assert {str(path.relative_to(prefix)) for path in prefix.rglob("*") if not path.is_dir()} == {
        "include/fusestep.h",
        "include/fusestep_cuda.h",
        "lib/libfusestep.a",
        "lib/libfusestep.so",
        "lib/libfusestep.so.1",
        "lib/pkgconfig/fusestep.pc",
    }


def test_neither_the_build_nor_the_library_needs_python(user, prefix):
    commands = user.shell("ninja -C build/c -t commands").replace(str(user.home.parent), "")
    assert "kernels.c" in commands and "python" not in commands.lower()
    needed = {name.split(".")[0] for name in needed_by(user, prefix / "lib/libfusestep.so")}
    assert "libc" in needed and needed <= {"libc", "libdl", "libm", "libpthread", "ld-linux-aarch64"}


def test_the_step_runs_from_either_library(user, transcript):
    assert transcript.count(STEP_OUTPUT) == 2
    assert "libfusestep.so.1" in needed_by(user, user.clone / "step")
    assert needed_by(user, user.clone / "step-static") == set()


def test_both_libraries_export_only_the_header_s_functions(user, prefix):
    libraries = [prefix / "lib/libfusestep.so", prefix / "lib/libfusestep.a"]
    output = user.run(user.clone / "tests/c/exports.sh", "nm", prefix / "include/fusestep.h", *libraries)
    assert output.count("ok ") == 2


@pytest.mark.parametrize("header", ["fusestep.h", "fusestep_cuda.h"])
@pytest.mark.parametrize(
    "compiler",
    ["gcc -xc -std=c11", "clang -xc -std=c11", "g++ -xc++ -std=c++17", "clang++ -xc++ -std=c++17"],
)
def test_a_header_alone_is_enough_to_call_the_library(user, prefix, compiler, header):
    source = f"#include <{header}>\n" + ("int main(void) { return fusestep_version()[0] == 0; }\n")
    (user.clone / "alone.c").write_text(source)
    user.shell(f"{compiler} {WARNINGS} alone.c $(pkg-config --cflags --libs fusestep) -o alone")
    user.run(user.clone / "alone", LD_LIBRARY_PATH=prefix / "lib")


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_both_examples_are_c_plus_plus_too(user, prefix, transcript, compiler):
    # Fields that an initializer leaves out are meant to be zero.
    command = f"{compiler} -xc++ -std=c++20 -O2 {WARNINGS} -Wno-missing-field-initializers -pthread"
    for source, program in ("step.c", "step++"), ("examples/train_in_c.c", "train++"):
        user.shell(f"{command} {source} $(pkg-config --cflags --libs fusestep) -o {program}")
    assert STEP_OUTPUT in user.run(user.clone / "step++", LD_LIBRARY_PATH=prefix / "lib")
    errors = training(user.run(user.clone / "train++", LD_LIBRARY_PATH=prefix / "lib"))[:-1]
    assert float(errors[-1].split()[-1]) < float(errors[0].split()[-1]) / 10


def test_the_example_learns_and_its_threads_give_the_pool_s_bits(transcript):
    lines = training(transcript)
    own, pooled = lines[: len(lines) // 2], lines[len(lines) // 2 :]
    assert own == pooled and own[-1].startswith("weights")
    first, *_, last = (float(line.split()[-1]) for line in own[:-1])
    assert last < first / 10
    # Each of 300 steps measures and applies.
    assert re.findall(r"(\d+) passes ran on the program's (\d+)", transcript) == [("600", "3"), ("0", "0")]


def test_a_static_host_that_reuses_every_internal_name_gets_the_same_bits(user, prefix, transcript):
    symbols = user.run("nm", "--defined-only", prefix / "lib/libfusestep.a")
    names = set(re.findall(r" (fs_\w+)$", symbols, re.MULTILINE))
    assert "fs_run_tasks" in names
    (user.clone / "names.c").write_text("".join(f"char {name} = 1;\n" for name in names))
    user.shell(f"cc -O2 {WARNINGS} examples/train_in_c.c names.c {STATIC} -o train-static")
    for threads in (0, 1, 5):
        output = user.run(user.clone / "train-static", threads, FUSESTEP_NUM_THREADS=2)
        assert training(output) * 2 == training(transcript)
