/* What the files of the AdamW step share. */
#pragma once

#include "math/verdict.h"
#include "runtime/walk.h"

#define FS_STEP_FLAGS                                                                                        \
    (FUSESTEP_CLIP_VALUE | FS_NORM_CLIPS | FUSESTEP_SKIP_NONFINITE | FUSESTEP_ZERO_GRADS |                   \
     FUSESTEP_FLOAT_STEPS | FUSESTEP_COMPACT)

static inline const fusestep_row *fs_row(const fusestep_adamw_args *args, int64_t row) {
    return (const fusestep_row *)((const char *)args->rows + (size_t)row * args->row_stride);
}

static inline const fusestep_group *fs_group(const fusestep_adamw_args *args, int64_t group) {
    return (const fusestep_group *)((const char *)args->groups + (size_t)group * args->group_stride);
}

/* The gradient that a row steps with, or NULL. */
static inline const fusestep_tensor *fs_active_grad(const fusestep_adamw_args *args, int64_t row) {
    return args->terms && args->terms[row] == 0 ? NULL : fs_tensor_at(args->grads, args->stride, row);
}

/* NULL for a dense gradient. */
static inline const int64_t *fs_grad_indices(const fusestep_adamw_args *args, int64_t row) {
    return args->grad_indices ? args->grad_indices[row] : NULL;
}

/* Negative if it is not a count. */
static inline int64_t fs_steps_taken(const fusestep_adamw_args *args, int64_t row) {
    if (!(args->flags & FUSESTEP_FLOAT_STEPS)) return *(const int64_t *)fs_row(args, row)->steps;
    float steps = *(const float *)fs_row(args, row)->steps;
    return steps >= 0 && steps < 0x1p63f && steps == (float)(int64_t)steps ? (int64_t)steps : -1;
}

static inline void fs_set_steps_taken(const fusestep_adamw_args *args, int64_t row, int64_t steps) {
    if (args->flags & FUSESTEP_FLOAT_STEPS)
        *(float *)fs_row(args, row)->steps = (float)steps;
    else
        *(int64_t *)fs_row(args, row)->steps = steps;
}

static inline bool fs_row_is_single(const fusestep_adamw_args *args, int64_t row) {
    return fs_is_single(fs_tensor_at(args->params, args->stride, row));
}

/* Whether any of the row's state is rounded at random. */
static inline bool fs_row_is_compact(const fusestep_adamw_args *args, int64_t row) {
    if (!(args->flags & FUSESTEP_COMPACT)) return false;
    const fusestep_tensor *master = fs_tensor_at(args->masters, args->stride, row);
    return fs_dtype_bytes(fs_tensor_at(args->m, args->stride, row)->dtype) < 4 ||
           (fs_tensor_at(args->params, args->stride, row)->dtype == FUSESTEP_BFLOAT16 &&
            (!master || master->dtype == FUSESTEP_INT8));
}

static inline double fs_multiplier(const fusestep_adamw_args *args) {
    return args->grad_multiplier ? *args->grad_multiplier : 1;
}

static inline double fs_limit(const fusestep_adamw_args *args) {
    return args->flags & FUSESTEP_CLIP_VALUE ? args->max_value : INFINITY;
}

static inline bool fs_needs_measure(const fusestep_adamw_args *args) {
    return args->flags & (FS_NORM_CLIPS | FUSESTEP_SKIP_NONFINITE) && !args->known_norm;
}

/* The plan phase's checks: options, groups, rows and tensors. */
fusestep_status fs_check_step(fs_job *job);

/* The checks on what is reached by pointer, which a host may set as late as the decide phase. */
fusestep_status fs_check_step_scalars(const fs_job *job);

/* Whether `phases` may follow those that are `done`. */
bool fs_phases_in_order(const fusestep_adamw_args *args, uint32_t done, uint32_t phases);

/* Fills job->decisions, and advances the counts and the result. */
void fs_decide(const fs_job *job);

/* Chunks are cut from the parameter. This gives one the elements of a sparse gradient to measure. */
fs_chunk fs_share_of_sparse_grad(const fs_job *job, const fs_chunk *chunk, const fusestep_tensor *grad);

/* Updates a chunk, with the kernel that its row's formats need. */
void fs_update(const fs_job *job, const fs_chunk *chunk, const fs_operand *operands, fs_update_args *update,
               fs_order order);

/* Likewise where the FS_GRAD operand is sparse. */
void fs_update_sparse(const fs_job *job, const fs_chunk *chunk, const fs_operand *operands);
