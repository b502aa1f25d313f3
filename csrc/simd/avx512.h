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
FS_INLINE vf64 f64_add_square(vf64 sum, vf64 x) { return _mm512_fmadd_pd(x, x, sum); }

FS_INLINE __mmask16 f32_less(vf32 a, vf32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
FS_INLINE __mmask8 f64_less(vf64 a, vf64 b) { return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ); }
FS_INLINE __mmask16 f32_is_nan(vf32 x) { return _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q); }
FS_INLINE __mmask8 f64_is_nan(vf64 x) { return _mm512_cmp_pd_mask(x, x, _CMP_UNORD_Q); }
FS_INLINE __mmask16 u32_equal(vu32 a, vu32 b) { return _mm512_cmpeq_epi32_mask((__m512i)a, (__m512i)b); }
FS_INLINE __mmask16 i32_less(vu32 a, vu32 b) { return _mm512_cmpgt_epi32_mask((__m512i)b, (__m512i)a); }
FS_INLINE vu32 u32_select(__mmask16 mask, vu32 a, vu32 b) {
    return (vu32)_mm512_mask_mov_epi32((__m512i)b, mask, (__m512i)a);
}
FS_INLINE vu64 u64_select(__mmask8 mask, vu64 a, vu64 b) {
    return (vu64)_mm512_mask_mov_epi64((__m512i)b, mask, (__m512i)a);
}

FS_INLINE vu32 u32_from_i16(vu16 x) { return (vu32)_mm512_cvtepi16_epi32((__m256i)x); }
FS_INLINE vu32 u32_from_u16(vu16 x) { return (vu32)_mm512_cvtepu16_epi32((__m256i)x); }
FS_INLINE vu16 u32_low(vu32 x) { return (vu16)_mm512_cvtepi32_epi16((__m512i)x); }
FS_INLINE vu16 u32_high(vu32 x) { return u32_low(x >> 16); }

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
