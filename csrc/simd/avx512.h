/* AVX-512 F, BW, DQ and VL. */
#pragma once

#include <immintrin.h>

#define FS_LANES 16
#include "simd/vector.h"
#include "simd/x86_stream.h"

FS_INLINE vf32 f32_sqrt(vf32 x) { return _mm512_sqrt_ps(x); }
FS_INLINE vf64 f64_sqrt(vf64 x) { return _mm512_sqrt_pd(x); }
FS_INLINE vf32 f32_max(vf32 a, vf32 b) { return _mm512_max_ps(a, b); }
FS_INLINE vf64 f64_max(vf64 a, vf64 b) { return _mm512_max_pd(a, b); }
FS_INLINE vf32 f32_flush(vf32 x) {
    return _mm512_maskz_mov_ps(_mm512_test_epi32_mask((__m512i)x, _mm512_set1_epi32(0x7F800000)), x);
}
FS_INLINE vf64 f64_add_square(vf64 sum, vf64 x) { return _mm512_fmadd_pd(x, x, sum); }

FS_INLINE __mmask16 f32_less(vf32 a, vf32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
FS_INLINE __mmask8 f64_less(vf64 a, vf64 b) { return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ); }
FS_INLINE __mmask16 f32_is_nan(vf32 x) { return _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q); }
FS_INLINE __mmask8 f64_is_nan(vf64 x) { return _mm512_cmp_pd_mask(x, x, _CMP_UNORD_Q); }
FS_INLINE __mmask16 u32_equal(vu32 a, vu32 b) { return _mm512_cmpeq_epi32_mask((__m512i)a, (__m512i)b); }
FS_INLINE vu32 u32_select(__mmask16 mask, vu32 a, vu32 b) {
    return (vu32)_mm512_mask_mov_epi32((__m512i)b, mask, (__m512i)a);
}
FS_INLINE vu64 u64_select(__mmask8 mask, vu64 a, vu64 b) {
    return (vu64)_mm512_mask_mov_epi64((__m512i)b, mask, (__m512i)a);
}

FS_INLINE vu32 u32_from_u16(vu16 x) { return (vu32)_mm512_cvtepu16_epi32((__m256i)x); }
FS_INLINE vu16 u32_high(vu32 x) { return (vu16)_mm512_cvtepi32_epi16((__m512i)(x >> 16)); }

FS_INLINE vf32 f32_from_half(vu16 x) { return _mm512_cvtph_ps((__m256i)x); }
FS_INLINE vu16 half_from_f32(vf32 x) { return (vu16)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

FS_INLINE void f64_from_f32(vf64 parts[2], vf32 x) {
    parts[0] = _mm512_cvtps_pd(_mm512_castps512_ps256(x));
    parts[1] = _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1));
}
FS_INLINE vf32 f32_from_f64(const vf64 parts[2]) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(parts[0])), _mm512_cvtpd_ps(parts[1]),
                              1);
}

#define FS_LANE_NUMBERS ((vu32){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})

/* Each 32-bit lane of `pairs` holds two indices into the 64 halves of a and b. */
FS_INLINE __m512i pick_halves(__m512i a, __m512i b, vu32 pairs) {
    return _mm512_permutex2var_epi16(a, (__m512i)pairs, b);
}
FS_INLINE void w16_join(vf32 parts[2], vw16 high, vw16 low) {
    parts[0] = (vf32)pick_halves((__m512i)low, (__m512i)high, FS_LANE_NUMBERS * 0x10001u + 0x200000u);
    parts[1] = (vf32)pick_halves((__m512i)low, (__m512i)high, FS_LANE_NUMBERS * 0x10001u + 0x300010u);
}
FS_INLINE vw16 w16_high(const vu32 parts[2]) {
    return (vw16)pick_halves((__m512i)parts[0], (__m512i)parts[1], FS_LANE_NUMBERS * 0x40004u + 0x30001u);
}
FS_INLINE vw16 w16_low(const vu32 parts[2]) {
    return (vw16)pick_halves((__m512i)parts[0], (__m512i)parts[1], FS_LANE_NUMBERS * 0x40004u + 0x20000u);
}
FS_INLINE void f32_reorder(vf32 parts[2]) { (void)parts; }

FS_INLINE bool f32_any_nan(const vf32 parts[2]) {
    return _mm512_cmp_ps_mask(parts[0], parts[1], _CMP_UNORD_Q);
}
FS_INLINE vf32 f32_at_most(vf32 a, vf32 b) { return _mm512_min_ps(a, b); }
FS_INLINE vu32 u32_min(vu32 a, vu32 b) { return (vu32)_mm512_min_epu32((__m512i)a, (__m512i)b); }
FS_INLINE vw16 w16_max(vw16 a, vw16 b) { return (vw16)_mm512_max_epu16((__m512i)a, (__m512i)b); }
FS_INLINE vw16 w16_minus(vw16 a, vw16 b) { return (vw16)_mm512_subs_epu16((__m512i)a, (__m512i)b); }
FS_INLINE vw16 w16_abs(vw16 x) { return (vw16)_mm512_abs_epi16((__m512i)x); }
FS_INLINE vw16 w16_times_sign(vw16 x, vw16 s) {
    return (vw16)_mm512_mask_mov_epi16((__m512i)x, _mm512_movepi16_mask((__m512i)s), (__m512i)-x);
}
FS_INLINE vw16 w16_unless_zero(vw16 x, vw16 s) {
    return (vw16)_mm512_maskz_mov_epi16(_mm512_test_epi16_mask((__m512i)s, (__m512i)s), (__m512i)x);
}
FS_INLINE uint16_t w16_largest(vw16 x) {
    __m256i half =
        _mm256_max_epu16(_mm512_castsi512_si256((__m512i)x), _mm512_extracti64x4_epi64((__m512i)x, 1));
    __m128i quarter = _mm_max_epu16(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    return (uint16_t)~_mm_cvtsi128_si32(_mm_minpos_epu16(~quarter));
}

FS_INLINE vw16 w16_load_u8(const void *from) { return (vw16)_mm512_cvtepu8_epi16(_mm256_loadu_si256(from)); }
FS_INLINE vw16 w16_load_i8(const void *from) { return (vw16)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from)); }
FS_INLINE void w16_store_bytes(void *to, const vw16 x[1], bool is_signed) {
    (void)is_signed;
    _mm256_storeu_si256(to, _mm512_cvtepi16_epi8((__m512i)x[0]));
}
