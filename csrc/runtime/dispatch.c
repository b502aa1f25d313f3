#include "runtime/dispatch.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/kernels.h"
#include "runtime/kernel_table.h"
#include "runtime/validate.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

enum { ISA_COUNT = FUSESTEP_ISA_NEON + 1 };

/* The build defines FS_HAS_<ISA> for each set of kernels that it compiles. */
#define KERNELS(isa) {&fs_kernels_##isa##_f32, &fs_kernels_##isa##_f64}
extern const fs_kernels fs_kernels_scalar_f32, fs_kernels_scalar_f64, fs_kernels_avx2_f32,
    fs_kernels_avx2_f64, fs_kernels_avx512_f32, fs_kernels_avx512_f64, fs_kernels_neon_f32,
    fs_kernels_neon_f64;

static const fs_kernels *const kernels[ISA_COUNT][2] = {
    [FUSESTEP_ISA_SCALAR] = KERNELS(scalar),
#ifdef FS_HAS_AVX2
    [FUSESTEP_ISA_AVX2] = KERNELS(avx2),
#endif
#ifdef FS_HAS_AVX512
    [FUSESTEP_ISA_AVX512] = KERNELS(avx512),
#endif
#ifdef FS_HAS_NEON
    [FUSESTEP_ISA_NEON] = KERNELS(neon),
#endif
};

const char *fusestep_isa_name(int32_t isa) {
    static const char *const names[ISA_COUNT] = {NULL, "scalar", "avx2", "avx512", "neon"};
    return isa >= 0 && isa < ISA_COUNT ? names[isa] : NULL;
}

static bool cpu_runs(int32_t isa) {
#if defined(__x86_64__)
    unsigned eax, ebx, ecx, edx;
    __builtin_cpu_init();
    if (isa == FUSESTEP_ISA_AVX2)
        return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
               __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
#ifndef FS_EMULATES_AVX512
    if (isa == FUSESTEP_ISA_AVX512)
        return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
#endif
    return isa != FUSESTEP_ISA_DEFAULT;
}

uint32_t fs_supported_isas(void) {
    static _Atomic uint32_t known;
    uint32_t isas = known;
    if (isas) return isas;
    for (int32_t isa = FUSESTEP_ISA_SCALAR; isa < ISA_COUNT; isa++)
        if (kernels[isa][0] && cpu_runs(isa)) isas |= 1u << isa;
    known = isas;
    return isas;
}

fusestep_status fs_default_isa(int32_t *isa, fusestep_fault *fault) {
    static _Atomic int32_t known;
    if ((*isa = known)) return FUSESTEP_OK;
    const char *wanted = getenv("FUSESTEP_ISA");
    bool forced = wanted && *wanted;
    for (int32_t candidate = ISA_COUNT - 1; candidate >= FUSESTEP_ISA_SCALAR; candidate--) {
        bool supported = fs_supported_isas() & 1u << candidate;
        if (forced ? strcmp(wanted, fusestep_isa_name(candidate)) != 0 : !supported) continue;
        if (!supported) return fs_report(fault, FUSESTEP_UNSUPPORTED_ISA, "FUSESTEP_ISA", -1);
        known = *isa = candidate;
        return FUSESTEP_OK;
    }
    return fs_report(fault, FUSESTEP_BAD_ENVIRONMENT, "FUSESTEP_ISA", -1);
}

fusestep_status fs_choose_target(fs_job *job) {
    FS_TRY(fs_require(job, !job->context->device, "device", -1));
    int32_t isa = job->context->isa;
    if (isa == FS_HOSTED_ISA) job->host_kernels = ((const fs_hosted_context *)job->context)->kernels;
    if (isa == FUSESTEP_ISA_DEFAULT || isa == FS_HOSTED_ISA)
        FS_TRY(fs_default_isa(&isa, job->context->fault));
    if (!fusestep_isa_name(isa) || !(fs_supported_isas() & 1u << isa))
        return fs_fail(job, FUSESTEP_UNSUPPORTED_ISA, "isa", -1);
    job->kernels_f32 = kernels[isa][0];
    job->kernels_f64 = kernels[isa][1];
    return FUSESTEP_OK;
}
