/* The one-lane target, in portable C. */
#pragma once

#include "simd/one_lane.h"

#define FS_WIDE_PARTS 1

typedef uint16_t vw16;

FS_INLINE void w16_join(vf32 parts[1], vw16 high, vw16 low) {
    parts[0] = f32_from_bits((vu32)high << 16 | low);
}
FS_INLINE vw16 w16_high(const vu32 parts[1]) { return u32_high(parts[0]); }
FS_INLINE vw16 w16_low(const vu32 parts[1]) { return u32_low(parts[0]); }
FS_INLINE void f32_reorder(vf32 parts[1]) { (void)parts; }

FS_INLINE bool f32_any_nan(const vf32 parts[1]) { return f32_is_nan(parts[0]); }
FS_INLINE vw16 w16_splat(uint16_t x) { return x; }
FS_INLINE vw16 w16_max(vw16 a, vw16 b) { return a > b ? a : b; }
FS_INLINE vw16 w16_minus(vw16 a, vw16 b) { return (vw16)(w16_max(a, b) - b); }
FS_INLINE vw16 w16_sign_fill(vw16 x) { return (vw16)(0 - (x >> 15)); }
FS_INLINE vw16 w16_if_less(vw16 a, vw16 b, vw16 x) { return (int16_t)a < (int16_t)b ? x : (vw16)0; }
FS_INLINE vw16 w16_times_sign(vw16 x, vw16 s) { return (vw16)((x ^ w16_sign_fill(s)) - w16_sign_fill(s)); }
FS_INLINE vw16 w16_unless_zero(vw16 x, vw16 s) { return s ? x : (vw16)0; }
FS_INLINE vw16 w16_abs(vw16 x) { return w16_times_sign(x, x); }
FS_INLINE uint16_t w16_largest(vw16 x) { return x; }

FS_INLINE vw16 w16_load_u8(const void *from) { return *(const uint8_t *)from; }
FS_INLINE vw16 w16_load_i8(const void *from) { return (vw16)((const int8_t *)from)[0]; }
FS_INLINE void w16_store_bytes(void *to, const vw16 x[32], bool is_signed) {
    (void)is_signed;
    for (int i = 0; i < 32; i++) ((uint8_t *)to)[i] = (uint8_t)x[i];
}
