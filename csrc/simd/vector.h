/* What the compiler's vector types give every vector instruction set. Define FS_LANES first. */
#pragma once

#define FS_F64_PARTS 2

typedef float vf32 __attribute__((vector_size(4 * FS_LANES)));
typedef double vf64 __attribute__((vector_size(4 * FS_LANES)));
typedef uint16_t vu16 __attribute__((vector_size(2 * FS_LANES)));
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
