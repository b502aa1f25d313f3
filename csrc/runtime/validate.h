/* The checks that run before anything is written. Each notes what failed in the context's fault. */
#pragma once

#include "runtime/job.h"

#define FS_DTYPE(name) (1u << FUSESTEP_##name)
#define FS_WIDE_FLOATS (FS_DTYPE(FLOAT32) | FS_DTYPE(FLOAT64))
#define FS_NARROW_FLOATS (FS_DTYPE(FLOAT16) | FS_DTYPE(BFLOAT16))
#define FS_FLOATS (FS_WIDE_FLOATS | FS_NARROW_FLOATS)
#define FS_CODES (FS_DTYPE(INT8) | FS_DTYPE(UINT8))
#define FS_OPTIONAL FS_DTYPE(ABSENT)

static inline fusestep_status fs_fail(const fs_job *job, fusestep_status status, const char *field,
                                      int64_t index) {
    return fs_report(job->context->fault, status, field, index);
}

static inline fusestep_status fs_require(const fs_job *job, bool holds, const char *field, int64_t index) {
    return holds ? FUSESTEP_OK : fs_fail(job, FUSESTEP_BAD_VALUE, field, index);
}

static inline bool fs_within(double x, double low, double below) { return x >= low && x < below; }

/* Refuses a count that would overflow when the call advances it. */
static inline fusestep_status fs_require_room(const fs_job *job, const int64_t *count, const char *field,
                                              int64_t index) {
    return fs_require(job, !count || *count < INT64_MAX, field, index);
}

/* The dtype of a weight's master, as a set. */
static inline uint32_t fs_master_dtypes(int32_t dtype, bool compact) {
    return dtype == FUSESTEP_BFLOAT16  ? FS_DTYPE(INT16) | (compact ? FS_DTYPE(INT8) | FS_OPTIONAL : 0)
           : dtype == FUSESTEP_FLOAT16 ? FS_DTYPE(FLOAT32)
                                       : FS_OPTIONAL;
}

/* Each of these structs starts with its size. A row is one of an array, which fs_check_stride has passed. */
fusestep_status fs_check_struct(const fs_job *job, const void *sized, size_t known_size, const char *field,
                                int64_t index);
fusestep_status fs_check_row(const fs_job *job, const void *sized, size_t known_size, size_t stride,
                             const char *field, int64_t row);
fusestep_status fs_check_stride(const fs_job *job, size_t stride, size_t row_size, int64_t count,
                                const char *field);
fusestep_status fs_check_shape(const fs_job *job, const fusestep_tensor *tensor, const char *field,
                               int64_t row, int64_t *elements);

/* Checks one tensor of job->columns against its row's first, and enters it for fs_check_overlap.
 * Their lengths must agree from `first_axis` on. */
fusestep_status fs_admit_from_axis(fs_job *job, int column, int64_t row, uint32_t dtypes, fs_access access,
                                   int first_axis);

static inline fusestep_status fs_admit(fs_job *job, int column, int64_t row, uint32_t dtypes,
                                       fs_access access) {
    return fs_admit_from_axis(job, column, row, dtypes, access, 0);
}

/* Admits the scales of a tensor in `owner_column`, which has scales if and only if it has 8 bits. */
fusestep_status fs_admit_scales(fs_job *job, int column, int owner_column, int64_t row, fs_access access);

fusestep_status fs_check_indices(const fs_job *job, const int64_t *indices, int64_t count, int64_t limit,
                                 bool sorted, const char *field, int64_t row);

/* No output among the admitted tensors may share memory with another of them, or with itself. */
fusestep_status fs_check_overlap(fs_job *job);
