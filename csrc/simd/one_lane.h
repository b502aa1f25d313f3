/* The one-lane vocabulary in portable C, less the 16-bit lanes, which scalar.h and cuda.h add. */
#pragma once

#include <math.h>

#define FS_LANES 1
#define FS_F64_PARTS 1

typedef float vf32;
typedef double vf64;
typedef uint16_t vu16;
typedef uint32_t vu32;
typedef uint64_t vu64;

#define FS_REINTERPRET(name, to_type, from_type)                                                             \
    FS_INLINE to_type name(from_type from) {                                                                 \
        to_type to;                                                                                          \
        memcpy(&to, &from, sizeof to);                                                                       \
        return to;                                                                                           \
    }
FS_REINTERPRET(f32_bits, vu32, vf32)
FS_REINTERPRET(f64_bits, vu64, vf64)
FS_REINTERPRET(f32_from_bits, vf32, vu32)
FS_REINTERPRET(f64_from_bits, vf64, vu64)

FS_INLINE vf32 f32_splat(float x) { return x; }
FS_INLINE vf64 f64_splat(double x) { return x; }
FS_INLINE vu32 u32_splat(uint32_t x) { return x; }

FS_INLINE int f32_less(vf32 a, vf32 b) { return a < b; }
FS_INLINE int f64_less(vf64 a, vf64 b) { return a < b; }
FS_INLINE int f32_is_nan(vf32 x) { return x != x; }
FS_INLINE int f64_is_nan(vf64 x) { return x != x; }
FS_INLINE int u32_equal(vu32 a, vu32 b) { return a == b; }
FS_INLINE vu32 u32_select(int mask, vu32 a, vu32 b) { return mask ? a : b; }
FS_INLINE vu64 u64_select(int mask, vu64 a, vu64 b) { return mask ? a : b; }

FS_INLINE vf32 f32_sqrt(vf32 x) { return sqrtf(x); }
FS_INLINE vf64 f64_sqrt(vf64 x) { return sqrt(x); }
FS_INLINE vf32 f32_max(vf32 a, vf32 b) { return a > b ? a : b; }
FS_INLINE vf64 f64_max(vf64 a, vf64 b) { return a > b ? a : b; }
FS_INLINE vf32 f32_flush(vf32 x) { return fabsf(x) < FLT_MIN ? 0 : x; }
FS_INLINE vf64 f64_add_square(vf64 sum, vf64 x) { return sum + x * x; }

FS_INLINE vu32 u32_from_u16(vu16 x) { return x; }
FS_INLINE vu16 u32_low(vu32 x) { return (vu16)x; }
FS_INLINE vu16 u32_high(vu32 x) { return (vu16)(x >> 16); }

/* The two exponent biases differ by 112. */
#define FS_HALF_REBIAS (112u << 23)

FS_INLINE vf32 f32_from_half(vu16 x) {
    uint32_t sign = (x & 0x8000u) << 16, magnitude = x & 0x7FFFu;
    if (magnitude < 0x0400) return f32_from_bits(sign | f32_bits((float)magnitude * 0x1p-24f));
    if (magnitude >= 0x7C00) return f32_from_bits(sign | 0x7F800000u | magnitude << 13);
    return f32_from_bits(sign | ((magnitude << 13) + FS_HALF_REBIAS));
}

FS_INLINE vu16 half_from_f32(vf32 x) {
    uint32_t sign = (f32_bits(x) >> 16) & 0x8000u, bits = f32_bits(x) & 0x7FFFFFFFu;
    float magnitude = f32_from_bits(bits);
    if (x != x) return (vu16)(sign | 0x7E00u);
    if (magnitude >= 65520.0f) return (vu16)(sign | 0x7C00u);
    /* Floats from 1/2 up are 2^-24 apart, as subnormal halves are, so the addition does the rounding. */
    if (magnitude < 0x1p-14f) return (vu16)(sign | (f32_bits(magnitude + 0.5f) - f32_bits(0.5f)));
    return (vu16)(sign | (bits - FS_HALF_REBIAS + 0xFFFu + ((bits >> 13) & 1u)) >> 13);
}

FS_INLINE void f64_from_f32(vf64 parts[1], vf32 x) { parts[0] = x; }
FS_INLINE vf32 f32_from_f64(const vf64 parts[1]) { return (float)parts[0]; }

FS_INLINE void stream_store(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }
FS_INLINE void stream_fence(void) {}

FS_INLINE vf32 f32_at_most(vf32 a, vf32 b) { return a < b ? a : b; }
FS_INLINE vu32 u32_min(vu32 a, vu32 b) { return a < b ? a : b; }
