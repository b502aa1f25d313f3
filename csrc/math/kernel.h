/* What the runtime hands to a kernel, whether the kernel is C or a loop that Numba emits. A kernel sees only
 * dense runs of whole blocks; strides and tails are the business of runtime/walk.c. */
#pragma once

#include "math/dtypes.h"
#include "math/scalars.h"

enum {
    /* The elements that share an 8-bit scale, and the lanes of a norm on every instruction set. */
    FS_BLOCK = FUSESTEP_BLOCK,
    FS_MAX_SLOTS = 4, /* state arrays of an update rule, such as AdamW's moments */
    FS_MAX_COEFFICIENTS = 32
};

/* The operands of an update, of an accumulation or a combination, and of a cast. Other kernels have one. */
enum { FS_PARAM, FS_GRAD, FS_SLOT, FS_MASTER = FS_SLOT + FS_MAX_SLOTS, FS_CAST_OUT, FS_MAX_OPERANDS };
enum { FS_SUM, FS_TERM };
enum { FS_SOURCE, FS_TARGET, FS_SOURCE_MASTER, FS_TARGET_MASTER };

typedef struct {
    char *data; /* NULL if absent */
    int32_t dtype;
    bool streams; /* write-only, aligned to 16 bytes and too large to be worth caching */
} fs_array;

typedef struct {
    int64_t length;
    int64_t first; /* the span's place in the walk of its tensor */
    int64_t ahead; /* bytes from what the kernel reads in each array to what it should prefetch */
    fs_array arrays[FS_MAX_OPERANDS];
} fs_span;

typedef void fs_kernel(const fs_span *span, void *args);

/* Each kind of kernel, with the type of its `args`. */
typedef enum {
    FS_UPDATE,         /* fs_update_args */
    FS_UPDATE_COMPACT, /* fs_compact_args */
    FS_MEASURE,        /* fs_measure_args */
    FS_ACCUMULATE,     /* fs_accumulate_args */
    FS_CLIP,           /* fs_scaling */
    FS_CAST,           /* none */
    FS_CAST_COMPACT,   /* fs_compact_args */
    FS_COMBINE,        /* fs_combine_args */
    FS_ZERO,           /* none */
    FS_KERNEL_KINDS
} fs_kernel_kind;

/* Element i of a chunk goes to lane i % FS_BLOCK. */
typedef struct {
    double squares[FS_BLOCK];
    double largest; /* meaningless if a sum is NaN */
} fs_lanes;

typedef struct {
    fs_scaling scaling;
    bool zeroes_grad;
    double coefficients[FS_MAX_COEFFICIENTS]; /* the rule writes them, and only its kernels read them */
} fs_update_args;

/* The compact formats are walked in C order. A cast has only `scales`. */
typedef struct {
    const fs_update_args *update;
    uint32_t first_counter;           /* see fs_noise */
    uint8_t *scales[FS_MAX_OPERANDS]; /* of the whole tensors, for the operands that have them */
    int64_t elements;                 /* of the whole tensor; any lanes after them pad its last block */
} fs_compact_args;

/* With `scaling`, the squares are of the multiplied and clamped values. `largest` is of the stored values. */
typedef struct {
    const fs_scaling *scaling;
    fs_lanes lanes;
} fs_measure_args;

typedef struct {
    double scale;
    bool overwrites;
    fs_lanes lanes;
} fs_accumulate_args;

/* A combination's span need not be whole blocks: the kernel runs on to the end of its last vector. With
 * `scaling`, the term is a gradient, which is clipped and added. */
typedef struct {
    int64_t op; /* a fusestep_scatter_op */
    const fs_scaling *scaling;
} fs_combine_args;
