/* The 16-bit formats and their masters. */
#pragma once

#include "math/inline.h"

FS_INLINE vf32 fs_from_bfloat16(vu16 x) { return f32_from_bits(u32_from_u16(x) << 16); }

/* Rounding could carry a NaN's payload into infinity or zero, and payloads differ between processors. */
FS_INLINE vu32 fs_bits_with_one_nan(vf32 x) {
    return u32_select(f32_is_nan(x), u32_splat(0x7FC00000u), f32_bits(x));
}

FS_INLINE vu16 fs_to_bfloat16(vf32 x) {
    vu32 bits = fs_bits_with_one_nan(x);
    return u32_high(bits + 0x7FFFu + ((bits >> 16) & 1u));
}

/* A bfloat16 weight's master is split in two: the weight, and the master's low half as a signed residual.
 * Ties go away from zero, which is what lets that restore every master. A 24-bit master keeps the residual's
 * high byte. */
FS_INLINE vw16 fs_nearest_weight(vw16 high, vw16 low) { return (vw16)(high + (low >> 15)); }

/* A stale residual would borrow its way from a zeroed weight to NaN, or from infinity to a number. */
FS_INLINE vw16 fs_master_low(vw16 weight, vw16 residual) {
    /* Doubling drops the sign. The offset then puts the finite, non-zero magnitudes at the bottom of the
     * signed range, and wraps zero round to its top, beside infinity and NaN. */
    return w16_if_less((vw16)(weight + weight + 0x7FFF), w16_splat(0x7EFF), residual);
}

/* The master's high half, once a negative low half has borrowed from it. */
FS_INLINE vw16 fs_master_high(vw16 weight, vw16 low) { return (vw16)(weight + w16_sign_fill(low)); }

/* A float16 weight that is no longer its master's cast was edited, and replaces the master. */
FS_INLINE vf32 fs_join_float16(vf32 weight, vf32 master) {
    vu32 expected = f32_bits(f32_from_half(half_from_f32(master)));
    return f32_from_bits(
        u32_select(u32_equal(expected, f32_bits(weight)), f32_bits(master), f32_bits(weight)));
}

/* Keeps 13 fraction bits, the last set if anything was dropped. That is exact in float32 wherever it
 * matters, so a float64 can go through float32 to 16 bits and still round only once. */
FS_INLINE vf64 fs_round_to_odd(vf64 x) {
    const uint64_t dropped = (UINT64_C(1) << 39) - 1;
    vu64 bits = f64_bits(x);
    return f64_from_bits((bits | ((bits & dropped) + dropped)) & ~dropped);
}
