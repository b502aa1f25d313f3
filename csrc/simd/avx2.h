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
FS_INLINE vf64 f64_add_square(vf64 sum, vf64 x) { return _mm256_fmadd_pd(x, x, sum); }

FS_INLINE vu32 u32_from_i16(vu16 x) { return (vu32)_mm256_cvtepi16_epi32((__m128i)x); }
FS_INLINE vu32 u32_from_u16(vu16 x) { return (vu32)_mm256_cvtepu16_epi32((__m128i)x); }
FS_INLINE vu16 narrow_u32(vu32 x) {
    __m256i wide = (__m256i)x;
    return (vu16)_mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
}
FS_INLINE vu16 u32_low(vu32 x) { return narrow_u32(x & 0xFFFFu); }
FS_INLINE vu16 u32_high(vu32 x) { return narrow_u32(x >> 16); }

FS_INLINE vf32 f32_from_half(vu16 x) { return _mm256_cvtph_ps((__m128i)x); }
FS_INLINE vu16 half_from_f32(vf32 x) { return (vu16)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

FS_INLINE void f64_from_f32(vf64 parts[2], vf32 x) {
    parts[0] = _mm256_cvtps_pd(_mm256_castps256_ps128(x));
    parts[1] = _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1));
}
FS_INLINE vf32 f32_from_f64(const vf64 parts[2]) {
    return _mm256_set_m128(_mm256_cvtpd_ps(parts[1]), _mm256_cvtpd_ps(parts[0]));
}
