/* The compact formats, which docs/compact.md gives bit by bit. A value is first dithered, as 32 bits. The
 * rest works on 16-bit halves, of which a vector holds twice as many. */
#pragma once

#include "math/formats.h"

enum {
    FS_SIGNED_REACH = 16,  /* the exponents that a block of int8 codes reaches */
    FS_UNSIGNED_REACH = 32 /* and of uint8 codes */
};

#define FS_INFINITY_BITS 0x7F800000u

/* Dropping the result's `dropped` low bits rounds x, up with a chance equal to the part that is dropped. */
FS_INLINE vu32 fs_dither_number(vf32 x, vu32 noise, int dropped) {
    return f32_bits(x) + (noise >> (32 - dropped));
}

/* For an x that may be NaN. */
FS_INLINE vu32 fs_dither(vf32 x, vu32 noise, int dropped) {
    return fs_dither_number(f32_from_bits(fs_bits_with_one_nan(x)), noise, dropped);
}

/* ---- 8-bit moments: dither each, take the block's scale from the largest high half, encode each ---- */

/* Three bits of the fraction will stay. NaN becomes +infinity, whatever sign the processor gave it. */
FS_INLINE vu32 fs_dither_signed(vf32 m, vu32 noise) {
    return f32_bits(f32_at_most(m, f32_from_bits(u32_splat(FS_INFINITY_BITS)))) + (noise >> 12);
}

FS_INLINE vu32 fs_dither_unsigned(vf32 v, vu32 noise) {
    return u32_min(f32_bits(v), u32_splat(FS_INFINITY_BITS)) + (noise >> 12);
}

FS_INLINE vw16 fs_high_magnitude(vw16 high) { return (vw16)(high & 0x7FFF); }

/* An exponent, so that a change of scale rounds nothing again. */
FS_INLINE uint8_t fs_block_scale(uint32_t largest_magnitude, uint32_t reach) {
    uint32_t exponent = largest_magnitude >> 7;
    return (uint8_t)(exponent > reach ? exponent - reach : 0);
}

/* The high half that codes count up from. It is never subnormal, so encoding also does fs_flush's work. */
FS_INLINE vw16 fs_block_base(uint32_t scale) { return w16_splat((uint16_t)((scale + 1) << 7)); }

/* Too small for its block, an `m` becomes zero. Codes are sign-extended. */
FS_INLINE vw16 fs_encode_signed(vw16 high, vw16 base) {
    return w16_times_sign((vw16)(w16_minus(fs_high_magnitude(high), base) >> 4), high);
}

/* A `v` rises to the lowest code instead, so that an outlier can only shorten its neighbours' steps. */
FS_INLINE vw16 fs_encode_unsigned(vw16 high, vw16 base) {
    vw16 code = w16_max((vw16)(w16_minus(high, base) >> 4), w16_splat(1));
    return w16_unless_zero(code, w16_minus(high, w16_splat(0x008F)));
}

/* These two give the high half of a float32 whose low half is zero. */
FS_INLINE vw16 fs_decode_unsigned(vw16 code, vw16 base) {
    return w16_unless_zero((vw16)((code << 4) + base), code);
}

FS_INLINE vw16 fs_decode_signed(vw16 code, vw16 base) {
    return (vw16)(fs_decode_unsigned(w16_abs(code), base) | (code & 0x8000));
}
