/* What the compiler's vector types give every vector instruction set. Define FS_LANES first. */
#pragma once

#define FS_F64_PARTS 2
#define FS_WIDE_PARTS 2

typedef float vf32 __attribute__((vector_size(4 * FS_LANES)));
typedef double vf64 __attribute__((vector_size(4 * FS_LANES)));
typedef uint16_t vu16 __attribute__((vector_size(2 * FS_LANES)));
typedef uint16_t vw16 __attribute__((vector_size(4 * FS_LANES)));
typedef int16_t vw16_signed __attribute__((vector_size(4 * FS_LANES)));
typedef uint32_t vu32 __attribute__((vector_size(4 * FS_LANES)));
typedef uint64_t vu64 __attribute__((vector_size(4 * FS_LANES)));

FS_INLINE vu32 f32_bits(vf32 x) { return (vu32)x; }
FS_INLINE vu64 f64_bits(vf64 x) { return (vu64)x; }
FS_INLINE vf32 f32_from_bits(vu32 x) { return (vf32)x; }
FS_INLINE vf64 f64_from_bits(vu64 x) { return (vf64)x; }

/* Subtracting zero, unlike adding it, keeps -0. */
FS_INLINE vf32 f32_splat(float x) { return x - (vf32){0}; }
FS_INLINE vf64 f64_splat(double x) { return x - (vf64){0}; }
FS_INLINE vu32 u32_splat(uint32_t x) { return x - (vu32){0}; }
FS_INLINE vw16 w16_splat(uint16_t x) { return x - (vw16){0}; }

FS_INLINE vw16 w16_sign_fill(vw16 x) { return (vw16)((vw16_signed)x >> 15); }
FS_INLINE vw16 w16_if_less(vw16 a, vw16 b, vw16 x) { return x & (vw16)((vw16_signed)a < (vw16_signed)b); }
