#!/usr/bin/env bash
# Usage: check.sh [STAGE]...
# The slow C checks: every instruction set on any host, two compilers and the sanitizers.
# .ci/run lists the Debian packages that they need.
set -euo pipefail
cd "$(dirname "$0")/../.."
unset FUSESTEP_ISA FUSESTEP_NUM_THREADS LOCAL_WORLD_SIZE LOCAL_SIZE

first_lane=(native clang simde cross old_cpus)
second_lane=(asan tsan)
stages=("${first_lane[@]}" "${second_lane[@]}")
all_isas="avx2 avx512 neon scalar"
host=$(uname -m)
case $host in
    x86_64) foreign=aarch64 ;;
    aarch64) foreign=x86_64 ;;
    *) echo "fusestep runs on x86-64 and AArch64, not $host" >&2 && exit 1 ;;
esac
results=$(mktemp -d)
log=$results/log
trap 'rm -r "$results"' EXIT

die() {
    echo "check.sh: $*" >&2
    exit 1
}

quietly() {
    "$@" >"$log" 2>&1 || { cat "$log" && die "failed: $*"; }
}

# build NAME [MESON OPTION]...
build() {
    quietly meson setup --reconfigure "build/check-$1" -Dtests=true -Dcuda=disabled -Dwerror=true "${@:2}"
    quietly meson compile -C "build/check-$1"
}

# passes COMMAND...: shows all but the lines of the tests that passed.
passes() {
    "$@" | grep -v '^ok ' || die "failed: $*"
}

# same_bits ISA COMMAND...: the digest program must pick ISA, and agree with the host's scalar kernels.
same_bits() {
    local isa=$1 threads
    for threads in 1 2 5; do
        quietly "${@:2}" "$threads"
        [ "$(head -n 1 "$log")" = "$isa" ] || die "${*:2} ran $(head -n 1 "$log"), not $isa"
        tail -n +2 "$log" | diff "$results/expected" - || die "$isa differs: ${*:2} $threads"
    done
    echo "$isa" >>"$results/isas"
    echo "$isa gives digest $(tail -n +2 "$log" | cksum | cut -d' ' -f1)"
}

# forced ISA COMMAND...
forced() {
    FUSESTEP_ISA=$1 same_bits "$@"
}

# unsupported ISA COMMAND...
unsupported() {
    local status=0 FUSESTEP_UNSUPPORTED_ISA=13
    FUSESTEP_ISA=$1 "${@:2}" 1 >/dev/null || status=$?
    [ $status = $FUSESTEP_UNSUPPORTED_ISA ] || die "forcing $1 gave status $status: ${*:2}"
}

# From the kernel, so that the library's own detection is checked too.
cpu_has() {
    local flag
    for flag; do grep -qw "$flag" /proc/cpuinfo || return 1; done
}

host_isas() {
    echo scalar
    if [ "$host" = aarch64 ]; then echo neon; fi
    if cpu_has avx2 fma f16c; then echo avx2; fi
    if cpu_has avx512f avx512bw avx512dq avx512vl; then echo avx512; fi
}

# Emulation makes the first too slow. The rest read the threads from /proc or fork among them, where
# they would test the emulator.
not_emulated=(-four_billion -_fork -idle_workers -sizes_the_pool)

check_native() {
    local isa
    for isa in $(host_isas); do forced "$isa" build/check-native/tests/c/digest; done
    same_bits "$isa" build/check-native/tests/c/digest
}

check_clang() {
    local isa
    CC=clang build clang
    clang -x c++ -std=c++11 -Wall -Wextra -pedantic -Werror -fsyntax-only -Icsrc/include tests/c/header_alone.c
    for isa in $(host_isas); do forced "$isa" build/check-clang/tests/c/digest; done
    passes build/check-clang/tests/c/abi_tests -four_billion
}

check_simde() {
    build simde -Demulate_avx512=true
    forced avx512 build/check-simde/tests/c/digest
    passes build/check-simde/tests/c/abi_tests -four_billion
}

check_cross() {
    build cross --cross-file "tests/c/cross/$foreign.ini"
    local qemu=("qemu-$foreign" -L "/usr/$foreign-linux-gnu") vector=neon
    if [ $foreign = x86_64 ]; then vector=avx2; fi
    forced scalar "${qemu[@]}" build/check-cross/tests/c/digest
    forced $vector "${qemu[@]}" build/check-cross/tests/c/digest
    passes "${qemu[@]}" build/check-cross/tests/c/abi_tests "${not_emulated[@]}"
}

# One x86-64 binary on CPUs with less than it was compiled for.
check_old_cpus() {
    local qemu=(qemu-x86_64) digest=build/check-native/tests/c/digest
    if [ $foreign = x86_64 ]; then
        build cross --cross-file tests/c/cross/x86_64.ini
        qemu+=(-L /usr/x86_64-linux-gnu)
        digest=build/check-cross/tests/c/digest
    fi
    local sse2=qemu64,-pni,-cx16,-lahf-lm avx2=max,-avx512f
    same_bits scalar "${qemu[@]}" -cpu $sse2 $digest
    same_bits avx2 "${qemu[@]}" -cpu $avx2 $digest
    unsupported avx2 "${qemu[@]}" -cpu $sse2 $digest
    unsupported avx2 "${qemu[@]}" -cpu $avx2,-f16c $digest
    unsupported avx2 "${qemu[@]}" -cpu $avx2,-fma $digest
    unsupported avx512 "${qemu[@]}" -cpu $avx2 $digest
}

# sanitized NAME SANITIZERS [WORD]...
# Older sanitizer runtimes crash at random where the kernel spreads mappings widely, hence setarch.
sanitized() {
    build "$1" -Db_sanitize="$2" -Db_lundef=false -Doptimization=1 -Ddebug=true -Dc_args=-fno-sanitize-recover=all \
        -Dcpp_args=-fno-sanitize-recover=all -Demulate_cuda="${EMULATE_CUDA:-false}"
    passes setarch -R "build/check-$1/tests/c/abi_tests" -four_billion "${@:3}"
    passes setarch -R "build/check-$1/tests/c/internal_tests"
}

check_asan() {
    EMULATE_CUDA=true sanitized asan address,undefined
    passes setarch -R build/check-asan/tests/cuda/cuda_tests
}

# TSan does not support starting threads in the child of a process that has several. The sweeps over
# lengths use one thread, and would take most of the time.
check_tsan() {
    TSAN_OPTIONS=halt_on_error=1 sanitized tsan thread -_fork -lengths_
}

build native
FUSESTEP_ISA=scalar build/check-native/tests/c/digest 1 | tail -n +2 >"$results/expected"
[ -s "$results/expected" ] || die "the digest is empty"

# run STAGE...
run() {
    local stage log=$results/log-$1
    for stage; do
        [[ " ${stages[*]} " = *" $stage "* ]] || die "the stages are: ${stages[*]}"
        echo "== $stage (at $SECONDS s)"
        "check_$stage"
    done
}

if [ $# != 0 ]; then
    run "$@"
else
    # Most tests use one core, so two lanes run at once. The stages that share a build are in one.
    run "${first_lane[@]}" &
    first=$!
    run "${second_lane[@]}" >"$results/second" 2>&1 &
    second=$!
    failed=0
    wait $first || failed=1
    wait $second || failed=1
    cat "$results/second"
    [ $failed = 0 ] || die "a stage failed"

    ran=$(sort -u "$results/isas" | xargs)
    [ "$ran" = "$all_isas" ] || die "only these instruction sets ran: $ran"
    echo "== the same bits from $ran (at $SECONDS s)"
fi
