#!/usr/bin/env bash
# Usage: run.sh [TIMES [SEED]]
# Fuzzes the C ABI and the checkpoint loaders, side by side, under ASan and UBSan. TIMES multiplies the
# number of inputs. The same arguments try the same inputs.
# Needs clang with its runtime libraries, meson, and a `python` in which fusestep is installed.
set -euo pipefail
cd "$(dirname "$0")/../.."
unset FUSESTEP_ISA FUSESTEP_NUM_THREADS LOCAL_WORLD_SIZE LOCAL_SIZE

times=${1:-1} seed=${2:-1}
build=$PWD/build/fuzz
library=$build/library/csrc
mkdir -p "$build"

die() {
    echo "run.sh: $*" >&2
    exit 1
}

quietly() {
    "$@" >"$build/log" 2>&1 || { cat "$build/log" && die "failed: $*"; }
}

# libFuzzer takes a seed of 0 as a request for a random one.
[[ $# -le 2 && $times =~ ^[1-9][0-9]*$ && $seed =~ ^[1-9][0-9]*$ ]] || die "usage: run.sh [TIMES [SEED]], both above 0"
asan=$(clang -print-file-name="libclang_rt.asan-$(uname -m).so")
[ -f "$asan" ] || asan=$(clang -print-file-name=libclang_rt.asan.so)
[ -f "$asan" ] || die "clang has no sanitizer runtime; on Debian, install libclang-rt-dev"

flags=(-gline-tables-only -fno-sanitize-recover=all)
# Counters alone: the bytes are choices, so tracing comparisons would cost time and teach libFuzzer nothing.
flags+=(-fsanitize-coverage=inline-8bit-counters,pc-table)
# These keep the build of the unrolled kernels short.
flags+=(-fsanitize-address-outline-instrumentation -fno-sanitize-address-use-after-scope)
flags+=("-fsanitize-ignorelist='$PWD/tests/fuzz/ignorelist.txt'")
flags+=(-Wno-unused-command-line-argument) # meson tries these once without the sanitizers
CC=clang quietly meson setup --reconfigure "$build/library" -Dcuda=disabled -Doptimization=1 -Ddebug=false \
    -Db_sanitize=address,undefined -Db_lundef=false -Dc_args="${flags[*]}"
quietly meson compile -C "$build/library"

# Older sanitizer runtimes crash at random where the kernel spreads mappings widely, hence setarch.
fuzz_abi() {
    # The target itself has no counters, so that only the library's branches count as progress.
    clang -std=gnu11 -D_GNU_SOURCE -O1 -gline-tables-only -Wall -Wextra -Wno-missing-field-initializers -Werror \
        -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
        -fno-sanitize-coverage=inline-8bit-counters,pc-table,trace-cmp,indirect-calls,stack-depth \
        -Icsrc/include -Itests/c -DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION tests/fuzz/abi/*.c tests/c/support/harness.c \
        -L"$library" -Wl,-rpath,"$library" -lfusestep -lm -o "$build/abi"
    FUZZ_REPORT=1 setarch -R "$build/abi" -seed="$seed" -runs=$((times * 60000)) -max_len=512 -len_control=0 \
        -use_cmp=0 -use_memmem=0 -print_funcs=0 -artifact_prefix="$build/" 2>&1 | grep -Ev '^(#[0-9]+\s+(NEW|REDUCE|pulse|INITED)|INFO)'
}

fuzz_checkpoints() {
    # Python does not free everything at exit.
    ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=tests setarch -R env LD_PRELOAD="$asan" \
        python -m fuzz.checkpoints --library "$library/libfusestep.so" --seed "$seed" --cases $((times * 3000))
}

echo "== built (at $SECONDS s)"
fuzz_abi >"$build/abi.log" 2>&1 &
failed=()
fuzz_checkpoints || failed+=(checkpoints)
wait $! || failed+=("the C ABI (give $build/abi the crash file to repeat it)")
cat "$build/abi.log"
[ ${#failed[@]} = 0 ] || die "failed: ${failed[*]}"
echo "== nothing found (at $SECONDS s)"
