/* AArch64 Advanced SIMD. */
#pragma once

#include <arm_neon.h>

#define FS_LANES 4
#include "simd/vector.h"

#include "simd/lane_masks.h"

FS_INLINE vf32 f32_sqrt(vf32 x) { return (vf32)vsqrtq_f32((float32x4_t)x); }
FS_INLINE vf64 f64_sqrt(vf64 x) { return (vf64)vsqrtq_f64((float64x2_t)x); }
FS_INLINE vf32 f32_max(vf32 a, vf32 b) { return (vf32)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
FS_INLINE vf64 f64_max(vf64 a, vf64 b) { return (vf64)vmaxq_f64((float64x2_t)a, (float64x2_t)b); }
FS_INLINE vf32 f32_flush(vf32 x) { return (vf32)((vu32)x & (vu32)(((vu32)x & 0x7F800000u) != 0)); }
FS_INLINE vf64 f64_add_square(vf64 sum, vf64 x) {
    return (vf64)vfmaq_f64((float64x2_t)sum, (float64x2_t)x, (float64x2_t)x);
}

FS_INLINE vu32 u32_from_u16(vu16 x) { return (vu32)vmovl_u16((uint16x4_t)x); }
FS_INLINE vu16 u32_high(vu32 x) { return (vu16)vshrn_n_u32((uint32x4_t)x, 16); }

FS_INLINE vf32 f32_from_half(vu16 x) { return (vf32)vcvt_f32_f16((float16x4_t)x); }
FS_INLINE vu16 half_from_f32(vf32 x) { return (vu16)vcvt_f16_f32((float32x4_t)x); }

FS_INLINE void f64_from_f32(vf64 parts[2], vf32 x) {
    parts[0] = (vf64)vcvt_f64_f32(vget_low_f32((float32x4_t)x));
    parts[1] = (vf64)vcvt_high_f64_f32((float32x4_t)x);
}
FS_INLINE vf32 f32_from_f64(const vf64 parts[2]) {
    return (vf32)vcvt_high_f32_f64(vcvt_f32_f64((float64x2_t)parts[0]), (float64x2_t)parts[1]);
}

/* Arm cores notice a run of whole-line writes and stop reading those lines by themselves. */
FS_INLINE void stream_store(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }
FS_INLINE void stream_fence(void) {}

FS_INLINE void w16_join(vf32 parts[2], vw16 high, vw16 low) {
    parts[0] = (vf32)vzip1q_u16((uint16x8_t)low, (uint16x8_t)high);
    parts[1] = (vf32)vzip2q_u16((uint16x8_t)low, (uint16x8_t)high);
}
FS_INLINE vw16 w16_high(const vu32 parts[2]) {
    return (vw16)vuzp2q_u16((uint16x8_t)parts[0], (uint16x8_t)parts[1]);
}
FS_INLINE vw16 w16_low(const vu32 parts[2]) {
    return (vw16)vuzp1q_u16((uint16x8_t)parts[0], (uint16x8_t)parts[1]);
}
FS_INLINE void f32_reorder(vf32 parts[2]) { (void)parts; }

FS_INLINE bool f32_any_nan(const vf32 parts[2]) {
    return vmaxvq_u32((uint32x4_t)(f32_is_nan(parts[0]) | f32_is_nan(parts[1])));
}
FS_INLINE vf32 f32_at_most(vf32 a, vf32 b) { return (vf32)u32_select(f32_less(a, b), (vu32)a, (vu32)b); }
FS_INLINE vu32 u32_min(vu32 a, vu32 b) { return (vu32)vminq_u32((uint32x4_t)a, (uint32x4_t)b); }
FS_INLINE vw16 w16_max(vw16 a, vw16 b) { return (vw16)vmaxq_u16((uint16x8_t)a, (uint16x8_t)b); }
FS_INLINE vw16 w16_minus(vw16 a, vw16 b) { return (vw16)vqsubq_u16((uint16x8_t)a, (uint16x8_t)b); }
FS_INLINE vw16 w16_abs(vw16 x) { return (vw16)vabsq_s16((int16x8_t)x); }
FS_INLINE vw16 w16_times_sign(vw16 x, vw16 s) { return (x ^ w16_sign_fill(s)) - w16_sign_fill(s); }
FS_INLINE vw16 w16_unless_zero(vw16 x, vw16 s) { return x & (vw16)(s != 0); }
FS_INLINE uint16_t w16_largest(vw16 x) { return vmaxvq_u16((uint16x8_t)x); }

FS_INLINE vw16 w16_load_u8(const void *from) { return (vw16)vmovl_u8(vld1_u8(from)); }
FS_INLINE vw16 w16_load_i8(const void *from) { return (vw16)vmovl_s8(vld1_s8(from)); }
FS_INLINE void w16_store_bytes(void *to, const vw16 x[4], bool is_signed) {
    (void)is_signed;
    vst1q_u8(to, vuzp1q_u8((uint8x16_t)x[0], (uint8x16_t)x[1]));
    vst1q_u8((uint8_t *)to + 16, vuzp1q_u8((uint8x16_t)x[2], (uint8x16_t)x[3]));
}
