/* A job is one call over a table: its checks, its workspace and its chunks. */
#pragma once

#include "runtime/fault.h"
#include "runtime/layout.h"
#include "runtime/plan.h"

enum { FS_MAX_COLUMNS = FS_MAX_OPERANDS + FS_MAX_SLOTS /* the slots' scales */ };

/* How every fusestep_*_args begins. */
typedef struct {
    uint32_t size, flags;
    int64_t count;
    size_t stride;
    const fusestep_tensor *first_column;
} fs_table;

typedef struct {
    double sum_squares, largest;
} fs_measure;

/* The bytes [low, high) that a tensor may touch. */
typedef struct {
    uintptr_t low, high;
    const fusestep_tensor *tensor;
    bool written;
    uint8_t column;
    uint8_t folded_axes; /* see overlap.c */
} fs_extent;

/* What the decide phase leaves for the apply phase, for one row. */
typedef struct {
    fs_update_args update;
    int64_t step;
    bool updates;
} fs_decision;

typedef struct {
    const char *name;
    const fusestep_tensor *rows;
} fs_column;

typedef struct {
    const void *args, *detail; /* the detail is any further argument, such as the phases of a step */
    fs_table table;
    const fusestep_context *context;
    const struct fs_rule *rule; /* of a step */
    const struct fs_kernels *kernels_f32, *kernels_f64;
    const struct fs_kernel_table *host_kernels; /* optional: see kernel_table.h */
    int threads;
    fs_column columns[FS_MAX_COLUMNS];
    int64_t extent_count;
    /* All in the workspace. */
    fs_plan *plan;
    int64_t *first_chunk; /* of each row, then the end */
    fs_decision *decisions;
    double *sum_squares, *largest;
    fs_extent *extents;    /* twice the room that the tensors need, for sorting */
    fs_measure *partials;  /* one for each chunk */
    uint8_t *chunk_phases; /* the phases that a host has run on each chunk */
} fs_job;

static inline const fusestep_tensor *fs_tensor_at(const fusestep_tensor *column, size_t stride, int64_t row) {
    if (!column) return NULL;
    const fusestep_tensor *tensor = (const fusestep_tensor *)((const char *)column + (size_t)row * stride);
    /* A tensor with data but no dtype is a mistake, and is left for the checks to find. */
    return tensor->dtype == FUSESTEP_ABSENT && !tensor->data ? NULL : tensor;
}

/* NULL if absent. */
static inline const fusestep_tensor *fs_tensor(const fs_job *job, const fusestep_tensor *column,
                                               int64_t row) {
    return fs_tensor_at(column, job->table.stride, row);
}

/* NULL if absent. */
static inline uint8_t *fs_scales(const fs_job *job, const fusestep_tensor *column, int64_t row) {
    const fusestep_tensor *scales = fs_tensor(job, column, row);
    return scales ? (uint8_t *)scales->data : NULL;
}

static inline bool fs_is_single(const fusestep_tensor *tensor) { return tensor->dtype != FUSESTEP_FLOAT64; }

static inline bool fs_checks_only(const fs_job *job) { return job->context->flags & FUSESTEP_CHECK_ONLY; }

/* Checks where the context asks to run, and prepares for that. Each library defines it. */
fusestep_status fs_choose_target(fs_job *job);

/* Checks what all calls share, then runs `body` in the default floating-point mode. */
typedef fusestep_status fs_body(fs_job *job);
fusestep_status fs_enter(const void *args, size_t args_size, uint32_t known_flags,
                         const fusestep_context *context, fs_body *body, const void *detail);

/* Checks the first column, whose shapes cut the table into chunks, and lays out the workspace. */
fusestep_status fs_make_plan(fs_job *job, const char *first_column_name);

/* Lays out the workspace again, once a step has lowered the numbers of chunks in job->first_chunk. */
fusestep_status fs_recount_chunks(fs_job *job);

/* Takes up the plan that an earlier call left. */
fusestep_status fs_resume_plan(fs_job *job);
