/* The 16-bit formats and their masters. A 16-bit pattern sits in the low half of a 32-bit lane. */
#pragma once

#include "math/inline.h"

#define FS_BFLOAT16_NAN 0x7FC0u

FS_INLINE vf32 fs_from_bfloat16(vu32 pattern) { return f32_from_bits(pattern << 16); }

FS_INLINE vu32 fs_to_bfloat16(vf32 x) {
    vu32 bits = f32_bits(x);
    vu32 nearest_even = (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;
    return u32_select(x != x, u32_splat(FS_BFLOAT16_NAN), nearest_even);
}

/* Ties go away from zero, which is what lets a signed low half restore every master. */
FS_INLINE vu32 fs_split_weight(vf32 master) {
    return u32_select(master != master, u32_splat(FS_BFLOAT16_NAN), (f32_bits(master) + 0x8000u) >> 16);
}

/* Zero for NaN, whose payload differs between processors. */
FS_INLINE vu32 fs_split_residual(vf32 master) {
    return u32_select(master != master, u32_splat(0), f32_bits(master) & 0xFFFFu);
}

/* A stale residual would borrow its way from a zeroed weight to NaN, or from infinity to a number. */
FS_INLINE vf32 fs_join_split(vu32 weight, vu32 residual) {
    vu32 signed_residual = (residual ^ 0x8000u) - 0x8000u;
    vu32 magnitude = weight & 0x7FFFu;
    return f32_from_bits((weight << 16) +
                         u32_select(magnitude - 1u < 0x7F7Fu, signed_residual, u32_splat(0)));
}

/* A float16 weight that is no longer its master's cast was edited, and replaces the master. */
FS_INLINE vf32 fs_join_float16(vf32 weight, vf32 master) {
    vu32 expected = f32_bits(f32_from_half(half_from_f32(master)));
    return f32_from_bits(u32_select(expected == f32_bits(weight), f32_bits(master), f32_bits(weight)));
}

/* Keeps 13 fraction bits, the last set if anything was dropped. That is exact in float32 wherever it
 * matters, so a float64 can go through float32 to 16 bits and still round only once. */
FS_INLINE vf64 fs_round_to_odd(vf64 x) {
    const uint64_t dropped = (UINT64_C(1) << 39) - 1;
    vu64 bits = f64_bits(x);
    return f64_from_bits((bits | ((bits & dropped) + dropped)) & ~dropped);
}
