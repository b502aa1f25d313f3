/* Stands in for the compiler's header, so that simd/avx512.h runs unchanged on any CPU. SIMDe supplies the
 * intrinsics. Those that it lacks in version 0.7 are made here from narrower ones. */
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

typedef simde__mmask8 __mmask8;
typedef simde__mmask16 __mmask16;

typedef union {
    simde__m512i integers;
    simde__m512 floats;
    simde__m512d doubles;
    simde__m256i integer_halves[2];
    simde__m256 float_halves[2];
    simde__m256d double_halves[2];
    uint32_t words[16];
} shim_512;

typedef union {
    simde__m256i integers;
    simde__m256 floats;
    simde__m128i integer_halves[2];
    simde__m128 float_halves[2];
    uint16_t words[16];
} shim_256;

/* `convert` sets a part of `to` from part `i` of `from`. */
#define SHIM(name, to_bits, to_field, from_bits, from_field, parts, convert)                                 \
    static inline __typeof__((shim_##to_bits){0}.to_field) name(                                             \
        __typeof__((shim_##from_bits){0}.from_field) x) {                                                    \
        shim_##from_bits from = {.from_field = x};                                                           \
        shim_##to_bits to;                                                                                   \
        for (int i = 0; i < parts; i++) convert;                                                             \
        return to.to_field;                                                                                  \
    }

#ifndef _mm512_cvtepu16_epi32
SHIM(_mm512_cvtepu16_epi32, 512, integers, 256, integers, 2,
     to.integer_halves[i] = simde_mm256_cvtepu16_epi32(from.integer_halves[i]))
#endif

#ifndef _mm512_cvtepu8_epi16
SHIM(_mm512_cvtepu8_epi16, 512, integers, 256, integers, 2,
     to.integer_halves[i] = simde_mm256_cvtepu8_epi16(from.integer_halves[i]))
#endif

#ifndef _mm512_cvtepi32_epi16
SHIM(_mm512_cvtepi32_epi16, 256, integers, 512, integers, 16, to.words[i] = (uint16_t)from.words[i])
#endif

#ifndef _mm512_cvtps_pd
SHIM(_mm512_cvtps_pd, 512, doubles, 256, floats, 2,
     to.double_halves[i] = simde_mm256_cvtps_pd(from.float_halves[i]))
#endif

#ifndef _mm512_cvtpd_ps
SHIM(_mm512_cvtpd_ps, 256, floats, 512, doubles, 2,
     to.float_halves[i] = simde_mm256_cvtpd_ps(from.double_halves[i]))
#endif

#ifndef _mm512_cvtph_ps
SHIM(_mm512_cvtph_ps, 512, floats, 256, integers, 2,
     to.float_halves[i] = simde_mm256_cvtph_ps(from.integer_halves[i]))
#endif

#ifndef _mm512_cvtps_ph
SHIM(shim_nearest_halves, 256, integers, 512, floats, 2,
     to.integer_halves[i] = simde_mm256_cvtps_ph(from.float_halves[i], 0))
#define _mm512_cvtps_ph(x, rounding)                                                                         \
    __extension__({                                                                                          \
        _Static_assert(((rounding) & 7) == _MM_FROUND_TO_NEAREST_INT, "SIMDe rounds to nearest only");       \
        shim_nearest_halves(x);                                                                              \
    })
#endif

#ifndef _mm512_extractf32x8_ps
#define _mm512_extractf32x8_ps(x, half) ((shim_512){.floats = (x)}.float_halves[half])
#endif
