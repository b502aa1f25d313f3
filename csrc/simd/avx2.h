/* AVX2 with FMA and F16C. */
#pragma once

#include <immintrin.h>

#define FS_LANES 8
#include "simd/vector.h"

#include "simd/lane_masks.h"
#include "simd/x86_stream.h"

FS_INLINE vf32 f32_sqrt(vf32 x) { return _mm256_sqrt_ps(x); }
FS_INLINE vf64 f64_sqrt(vf64 x) { return _mm256_sqrt_pd(x); }
FS_INLINE vf32 f32_max(vf32 a, vf32 b) { return _mm256_max_ps(a, b); }
FS_INLINE vf64 f64_max(vf64 a, vf64 b) { return _mm256_max_pd(a, b); }
FS_INLINE vf32 f32_flush(vf32 x) {
    return (vf32)_mm256_sign_epi32((__m256i)x, (__m256i)((vu32)x & 0x7F800000u));
}
FS_INLINE vf64 f64_add_square(vf64 sum, vf64 x) { return _mm256_fmadd_pd(x, x, sum); }

FS_INLINE vu32 u32_from_u16(vu16 x) { return (vu32)_mm256_cvtepu16_epi32((__m128i)x); }
FS_INLINE vu16 u32_high(vu32 x) {
    __m256i wide = (__m256i)(x >> 16);
    return (vu16)_mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
}

FS_INLINE vf32 f32_from_half(vu16 x) { return _mm256_cvtph_ps((__m128i)x); }
FS_INLINE vu16 half_from_f32(vf32 x) { return (vu16)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

FS_INLINE void f64_from_f32(vf64 parts[2], vf32 x) {
    parts[0] = _mm256_cvtps_pd(_mm256_castps256_ps128(x));
    parts[1] = _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1));
}
FS_INLINE vf32 f32_from_f64(const vf64 parts[2]) {
    return _mm256_set_m128(_mm256_cvtpd_ps(parts[1]), _mm256_cvtpd_ps(parts[0]));
}

/* Unpacking and packing stay within 128 bits, so the first part has lanes 0 to 3 and 8 to 11. */
FS_INLINE void w16_join(vf32 parts[2], vw16 high, vw16 low) {
    parts[0] = (vf32)_mm256_unpacklo_epi16((__m256i)low, (__m256i)high);
    parts[1] = (vf32)_mm256_unpackhi_epi16((__m256i)low, (__m256i)high);
}
FS_INLINE __m256i lows_then_highs(vu32 x) {
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    return _mm256_shuffle_epi8((__m256i)x, _mm256_set_m128i(order, order));
}
FS_INLINE vw16 w16_high(const vu32 parts[2]) {
    return (vw16)_mm256_unpackhi_epi64(lows_then_highs(parts[0]), lows_then_highs(parts[1]));
}
FS_INLINE vw16 w16_low(const vu32 parts[2]) {
    return (vw16)_mm256_unpacklo_epi64(lows_then_highs(parts[0]), lows_then_highs(parts[1]));
}
FS_INLINE void f32_reorder(vf32 parts[2]) {
    vf32 first = _mm256_permute2f128_ps(parts[0], parts[1], 0x20);
    parts[1] = _mm256_permute2f128_ps(parts[0], parts[1], 0x31);
    parts[0] = first;
}

FS_INLINE bool f32_any_nan(const vf32 parts[2]) {
    return _mm256_movemask_ps(_mm256_cmp_ps(parts[0], parts[1], _CMP_UNORD_Q));
}
FS_INLINE vf32 f32_at_most(vf32 a, vf32 b) { return _mm256_min_ps(a, b); }
FS_INLINE vu32 u32_min(vu32 a, vu32 b) { return (vu32)_mm256_min_epu32((__m256i)a, (__m256i)b); }
FS_INLINE vw16 w16_max(vw16 a, vw16 b) { return (vw16)_mm256_max_epu16((__m256i)a, (__m256i)b); }
FS_INLINE vw16 w16_minus(vw16 a, vw16 b) { return (vw16)_mm256_subs_epu16((__m256i)a, (__m256i)b); }
FS_INLINE vw16 w16_abs(vw16 x) { return (vw16)_mm256_abs_epi16((__m256i)x); }
FS_INLINE vw16 w16_times_sign(vw16 x, vw16 s) { return (vw16)_mm256_sign_epi16((__m256i)x, (__m256i)s); }
FS_INLINE vw16 w16_unless_zero(vw16 x, vw16 s) { return w16_times_sign(x, s); }
FS_INLINE uint16_t w16_largest(vw16 x) {
    __m128i half = _mm_max_epu16(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    return (uint16_t)~_mm_cvtsi128_si32(_mm_minpos_epu16(~half));
}

FS_INLINE vw16 w16_load_u8(const void *from) { return (vw16)_mm256_cvtepu8_epi16(_mm_loadu_si128(from)); }
FS_INLINE vw16 w16_load_i8(const void *from) { return (vw16)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
FS_INLINE void w16_store_bytes(void *to, const vw16 x[2], bool is_signed) {
    __m256i a = (__m256i)x[0], b = (__m256i)x[1];
    __m256i bytes = is_signed ? _mm256_packs_epi16(a, b) : _mm256_packus_epi16(a, b);
    _mm256_storeu_si256(to, _mm256_permute4x64_epi64(bytes, 0xD8));
}
