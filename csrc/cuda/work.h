/* What the host hands to the kernels: one fs_work by value, and a table of rows in device memory. */
#pragma once

#include "fusestep_cuda.h"
#include "math/adamw_scalars.h"
#include "math/verdict.h"
#include "runtime/job.h"

enum {
    FS_THREADS = 256,         /* in every thread block */
    FS_PACKET = 4,            /* elements that a thread moves at once: 16 bytes of float32 */
    FS_DEVICE_CHUNK = 1 << 14 /* elements for a thread block: few, so that a grid's last wave is short */
};

/* In the order in which a call launches them. */
typedef enum {
    FS_MEASURE_KERNEL,
    FS_ACCUMULATE_KERNEL,
    FS_COLLECT_KERNEL, /* a thread block for each row */
    FS_TOTAL_KERNEL,   /* one thread block */
    FS_DECIDE_KERNEL,  /* one thread block */
    FS_CLIP_KERNEL,
    FS_CAST_KERNEL,
    FS_UPDATE_KERNEL,
    FS_KERNEL_COUNT
} fs_kernel_id;

#define FS_KERNEL(name) (1u << FS_##name##_KERNEL)

/* The dtypes of the parameter, its master and `m` that get an update kernel of their own: every format of
 * weights with every format of moments. Each kernel takes gradients of the parameter's dtype or float32. */
#define FS_WITH_EACH_MOMENT(X, param, master)                                                                \
    X(param, master, FLOAT32) X(param, master, BFLOAT16) X(param, master, INT8)
#define FS_COMMON_DTYPES(X)                                                                                  \
    FS_WITH_EACH_MOMENT(X, FLOAT32, ABSENT)                                                                  \
    FS_WITH_EACH_MOMENT(X, BFLOAT16, INT16)                                                                  \
    FS_WITH_EACH_MOMENT(X, BFLOAT16, INT8)                                                                   \
    FS_WITH_EACH_MOMENT(X, BFLOAT16, ABSENT)                                                                 \
    FS_WITH_EACH_MOMENT(X, FLOAT16, FLOAT32)

/* Which copy of a kernel takes a row: that of its precision, or one of those above. */
#define FS_COUNT_ONE(...) +1
enum { FS_DOUBLE, FS_SINGLE, FS_FIRST_COMMON, FS_VARIANTS = FS_FIRST_COMMON FS_COMMON_DTYPES(FS_COUNT_ONE) };

/* These come in variants, and take a thread block for each chunk of their rows. */
static inline bool fs_takes_chunks(fs_kernel_id id) {
    return id < FS_COLLECT_KERNEL || id > FS_DECIDE_KERNEL;
}

/* In device memory, or else given by value. */
typedef struct {
    const double *address;
    double value;
} fs_scalar;

FS_INLINE double fs_value_of(fs_scalar scalar) { return scalar.address ? *scalar.address : scalar.value; }

typedef struct {
    int64_t length, stride;
} fs_axis;

typedef struct {
    char *data;
    const fs_axis *route; /* innermost first; NULL if dense in the order of the walk */
    uint8_t *scales;      /* of an 8-bit moment */
    int32_t dtype;
    uint8_t axes;
    bool packed; /* dense, and aligned for moving a packet at once */
} fs_device_tensor;

typedef struct {
    fs_device_tensor tensors[FS_MAX_OPERANDS];
    int64_t elements;
    bool packed; /* all of its tensors are */
    bool single; /* its arithmetic is float32 */
    uint8_t variant, measure_variant;
    /* For a step. Where the group's lr or `steps` is NULL, the value came from the host. */
    fusestep_group group;
    double lr;
    void *steps;
    int64_t steps_taken, position, offset;
} fs_device_row;

typedef struct {
    fs_scaling scaling;
    fs_coefficients coefficients;
    bool zeroes_grad;
} fs_device_update;

/* What the decide kernel leaves for the update kernels, for one row. */
typedef struct {
    fs_device_update update;
    int64_t step;
    bool updates;
} fs_device_decision;

typedef struct {
    uint32_t flags; /* the call's */
    int32_t measured_column;
    int64_t count;
    fs_scalar multiplier; /* also an accumulation's scale, and a scaling's factor */
    fs_scalar known_norm;
    bool knows_norm, host_skips, takes_any_rate;
    bool clamps;      /* measure what the multiplier and `limit` leave */
    bool accumulates; /* collecting also counts the terms */
    double limit, max_norm;
    /* The caller's, and optional, though the planner finds room for the last three. */
    const int32_t *skip;
    int64_t *terms, *batches;
    fusestep_result *result;
    double *sum_squares, *largest, *norm;
    /* In the device's workspace. */
    const fs_device_row *rows;
    const int64_t *first_chunk; /* of each row */
    const int64_t *first_block; /* of each row in this launch, which gives other variants' rows none */
    fs_measure *partials;       /* one for each chunk */
    fs_device_decision *decisions;
} fs_work;

#ifdef __cplusplus
extern "C" {
#endif
/* The address to launch. */
const void *fs_chunk_kernel_f32(fs_kernel_id id);
const void *fs_common_update_kernel(int variant);
const void *fs_chunk_kernel_f64(fs_kernel_id id);
const void *fs_row_kernel(fs_kernel_id id);
#ifdef __cplusplus
}
#endif
