/* The kernels' interface to the runtime. A kernel sees only dense runs of whole groups; strides and
 * tails are the business of runtime/walk.c. */
#pragma once

#include "math/scalars.h"

enum {
    FS_GROUP = 32, /* elements; also the number of lanes in a norm, on every instruction set */
    FS_MAX_OPERANDS = 7
};

typedef struct {
    char *data; /* NULL if absent */
    int32_t dtype;
    bool streams; /* write-only, aligned and too large to be worth caching */
} fs_array;

typedef struct {
    int64_t length;
    int64_t first;         /* its place in the walk */
    bool reads_past_cache; /* prefetches should not displace what the outer caches hold */
    int64_t jump;          /* for a cast: bytes from its source to a later one, or 0 if it just goes on */
    fs_array arrays[FS_MAX_OPERANDS];
} fs_span;

typedef void fs_kernel(const fs_span *span, void *args);

/* Element i of a chunk goes to lane i % FS_GROUP. */
typedef struct {
    double squares[FS_GROUP];
    double largest; /* meaningless if a sum is NaN */
} fs_lanes;

enum { FS_PARAM, FS_GRAD, FS_M, FS_V, FS_V_MAX, FS_MASTER, FS_CAST_OUT };
typedef struct {
    fs_scaling scaling;
    fs_coefficients coefficients;
    bool zeroes_grad;
} fs_update_args;

/* For the kernels of the compact formats, whose walk is in C order. A cast has only `scales`. */
typedef struct {
    const fs_update_args *update;
    uint32_t first_counter;           /* see fs_noise */
    uint8_t *scales[FS_MAX_OPERANDS]; /* of the whole tensors, for the operands that have them */
} fs_compact_args;

/* With `scaling`, measures the multiplied and clamped values; `largest` is always of the stored ones. */
typedef struct {
    const fs_scaling *scaling;
    fs_lanes lanes;
} fs_measure_args;

enum { FS_SUM, FS_TERM };
typedef struct {
    double scale;
    bool overwrites;
    fs_lanes lanes;
} fs_accumulate_args;

enum { FS_SOURCE, FS_TARGET, FS_SOURCE_MASTER, FS_TARGET_MASTER };

/* Its length need not be whole groups: it runs on to the end of the last vector. With `scaling`, the term is
 * a gradient, which is clipped and added. */
typedef struct {
    int64_t op; /* a fusestep_scatter_op */
    const fs_scaling *scaling;
} fs_combine_args;

/* One instruction set at one precision. `clip` takes an fs_scaling, `cast` and `zero` nothing. */
typedef struct {
    fs_kernel *update, *measure, *accumulate, *clip, *cast, *zero, *combine;
    fs_kernel *update_compact, *cast_compact; /* in float32 only */
} fs_kernels;

FS_INLINE bool fs_is_8_bits(int32_t dtype) { return dtype == FUSESTEP_INT8 || dtype == FUSESTEP_UINT8; }

FS_INLINE int32_t fs_second_moment_dtype(int32_t m_dtype) {
    return m_dtype == FUSESTEP_INT8 ? FUSESTEP_UINT8 : m_dtype;
}

FS_INLINE int fs_dtype_bytes(int32_t dtype) {
    return dtype == FUSESTEP_FLOAT64 ? 8 : dtype == FUSESTEP_FLOAT32 ? 4 : fs_is_8_bits(dtype) ? 1 : 2;
}

/* The build names each copy of the kernels with FS_VARIANT, as in fs_update_avx2_f32. */
#ifdef FS_VARIANT
#define FS_JOIN(name, variant) fs_##name##_##variant
#define FS_EXPAND(name, variant) FS_JOIN(name, variant)
#define FS_NAME(name) FS_EXPAND(name, FS_VARIANT)
fs_kernel FS_NAME(update), FS_NAME(measure), FS_NAME(accumulate), FS_NAME(clip), FS_NAME(cast), FS_NAME(zero),
    FS_NAME(combine), FS_NAME(update_compact), FS_NAME(cast_compact);
#endif
