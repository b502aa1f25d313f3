/* The thread's floating-point mode. A host may have set flush-to-zero, a rounding direction or traps. */
#pragma once

#include <stdint.h>

#if defined(__x86_64__)

typedef uint32_t fs_float_mode;
#define FS_DEFAULT_FLOAT_MODE 0x1F80u

static inline fs_float_mode fs_swap_float_mode(fs_float_mode mode) {
    fs_float_mode before;
    __asm__ volatile("stmxcsr %0\n\tldmxcsr %1" : "=m"(before) : "m"(mode) : "memory");
    return before;
}

#elif defined(__aarch64__)

typedef uint64_t fs_float_mode;
#define FS_DEFAULT_FLOAT_MODE 0u

static inline fs_float_mode fs_swap_float_mode(fs_float_mode mode) {
    fs_float_mode before;
    __asm__ volatile("mrs %0, fpcr" : "=r"(before) : : "memory");
    if (before != mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
    return before;
}

#else
#error "fusestep runs on x86-64 and AArch64"
#endif
