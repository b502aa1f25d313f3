/* Loads that widen any dtype to the precision of the arithmetic, and stores that narrow it again.
 * Where a kernel fixes an array's dtype with `as`, the branches on it compile away. */
#pragma once

#include "simd/simd.h"

#include "math/formats.h"
#include "math/kernel.h"

#define FS_REAL_DTYPE (FS_BITS == 32 ? FUSESTEP_FLOAT32 : FUSESTEP_FLOAT64)
#define FS_EACH_PART(k) for (int k = 0; k < FS_PARTS; k++)

/* FS_LANES elements. */
typedef struct {
    vreal part[FS_PARTS];
} pack;

FS_INLINE fs_array as(int32_t dtype, fs_array array) {
    array.dtype = dtype;
    return array;
}

/* For an array that is also read, and so never streams. */
FS_INLINE fs_array in_place(int32_t dtype, fs_array array) { return (fs_array){array.data, dtype, false}; }

FS_INLINE char *address(fs_array array, int64_t i) { return array.data + i * fs_dtype_bytes(array.dtype); }

/* Asks for the block that lies `ahead` bytes after element i. The processor's own prefetcher stops at each
 * page, and runs too little ahead to fill the memory bus from a few cores. */
FS_INLINE void prefetch(fs_array array, int64_t i, int64_t ahead) {
    for (int line = 0; line < FS_BLOCK * fs_dtype_bytes(array.dtype); line += 64)
        __builtin_prefetch((const void *)((uintptr_t)address(array, i) + ahead + line));
}

FS_INLINE void put(fs_array array, int64_t i, const void *from, size_t bytes) {
    if (array.streams)
        stream_store(address(array, i), from, bytes);
    else
        memcpy(address(array, i), from, bytes);
}

FS_INLINE vu16 load_u16(fs_array array, int64_t i) {
    vu16 x;
    memcpy(&x, array.data + 2 * i, sizeof x);
    return x;
}

FS_INLINE void store_u16(fs_array array, int64_t i, vu16 x) {
    put(as(FUSESTEP_INT16, array), i, &x, sizeof x);
}

FS_INLINE pack from_f32(vf32 x) {
    pack p;
#if FS_BITS == 32
    p.part[0] = x;
#else
    f64_from_f32(p.part, x);
#endif
    return p;
}

FS_INLINE pack from_f64(const vf64 *parts) {
#if FS_BITS == 32
    return from_f32(f32_from_f64(parts));
#else
    pack p;
    FS_EACH_PART (k) p.part[k] = parts[k];
    return p;
#endif
}

/* `on_to_16_bits` keeps what the second rounding needs to be right. */
FS_INLINE vf32 to_f32(pack p, bool on_to_16_bits) {
#if FS_BITS == 32
    (void)on_to_16_bits;
    return p.part[0];
#else
    if (on_to_16_bits)
        FS_EACH_PART (k) p.part[k] = fs_round_to_odd(p.part[k]);
    return f32_from_f64(p.part);
#endif
}

FS_INLINE vf32 load_f32(fs_array array, int64_t i) {
    if (array.dtype == FUSESTEP_BFLOAT16) return fs_from_bfloat16(load_u16(array, i));
    if (array.dtype == FUSESTEP_FLOAT16) return f32_from_half(load_u16(array, i));
    vf32 x;
    memcpy(&x, array.data + 4 * i, sizeof x);
    return x;
}

FS_INLINE void store_f32(fs_array array, int64_t i, vf32 x) {
    if (array.dtype == FUSESTEP_BFLOAT16)
        store_u16(array, i, fs_to_bfloat16(x));
    else if (array.dtype == FUSESTEP_FLOAT16)
        store_u16(array, i, half_from_f32(x));
    else
        put(as(FUSESTEP_FLOAT32, array), i, &x, sizeof x);
}

FS_INLINE pack load(fs_array array, int64_t i) {
    if (array.dtype != FUSESTEP_FLOAT64) return from_f32(load_f32(array, i));
    vf64 parts[FS_F64_PARTS];
    for (int k = 0; k < FS_F64_PARTS; k++)
        memcpy(&parts[k], address(array, i) + k * sizeof(vf64), sizeof(vf64));
    return from_f64(parts);
}

/* Only float64 kernels write float64. */
FS_INLINE void store(fs_array array, int64_t i, pack p) {
    if (FS_BITS == 64 && array.dtype == FUSESTEP_FLOAT64)
        FS_EACH_PART (k) put(array, i + k * (FS_LANES / FS_PARTS), &p.part[k], sizeof(vreal));
    else
        store_f32(array, i, to_f32(p, array.dtype != FUSESTEP_FLOAT32));
}
