/* What the files of the step share. The step is the same for every update rule: see rule.h. */
#pragma once

#include "calls/rule.h"
#include "math/verdict.h"
#include "runtime/walk.h"

/* Every rule's step is described by the ABI's struct, but for its slots, which come in an fs_rule_state. */
typedef fusestep_adamw_args fs_step_args;

/* A step's columns are its operands, and then the scales of each slot. */
enum { FS_SCALES = FS_MAX_OPERANDS };

#define FS_STEP_FLAGS                                                                                        \
    (FUSESTEP_CLIP_VALUE | FS_NORM_CLIPS | FUSESTEP_SKIP_NONFINITE | FUSESTEP_ZERO_GRADS |                   \
     FUSESTEP_FLOAT_STEPS | FUSESTEP_COMPACT)

static inline const fusestep_row *fs_row(const fs_step_args *args, int64_t row) {
    return (const fusestep_row *)((const char *)args->rows + (size_t)row * args->row_stride);
}

static inline const fusestep_group *fs_group(const fs_step_args *args, int64_t group) {
    return (const fusestep_group *)((const char *)args->groups + (size_t)group * args->group_stride);
}

/* The gradient that a row steps with, or NULL. */
static inline const fusestep_tensor *fs_active_grad(const fs_step_args *args, int64_t row) {
    return args->terms && args->terms[row] == 0 ? NULL : fs_tensor_at(args->grads, args->stride, row);
}

/* The indices of a row's sparse gradient, or NULL for a dense gradient. */
static inline const int64_t *fs_grad_indices(const fs_step_args *args, int64_t row) {
    return args->grad_indices ? args->grad_indices[row] : NULL;
}

/* Whether the row steps only the slices that its gradient lists. */
static inline bool fs_row_is_lazy(const fs_step_args *args, int64_t row) {
    return fs_grad_indices(args, row) && fs_group(args, fs_row(args, row)->group)->flags & FUSESTEP_LAZY_ROWS;
}

/* Negative if the stored value is not a count. */
static inline int64_t fs_steps_taken(const fs_step_args *args, int64_t row) {
    if (!(args->flags & FUSESTEP_FLOAT_STEPS)) return *(const int64_t *)fs_row(args, row)->steps;
    float steps = *(const float *)fs_row(args, row)->steps;
    return steps >= 0 && steps < 0x1p63f && steps == (float)(int64_t)steps ? (int64_t)steps : -1;
}

static inline void fs_set_steps_taken(const fs_step_args *args, int64_t row, int64_t steps) {
    if (args->flags & FUSESTEP_FLOAT_STEPS)
        *(float *)fs_row(args, row)->steps = fs_float_count(steps, args->flags & FUSESTEP_COMPACT);
    else
        *(int64_t *)fs_row(args, row)->steps = steps;
}

static inline bool fs_row_is_single(const fs_step_args *args, int64_t row) {
    return fs_is_single(fs_tensor_at(args->params, args->stride, row));
}

/* A row's tensor in one of the step's columns, or NULL. */
static inline const fusestep_tensor *fs_operand_of(const fs_job *job, int column, int64_t row) {
    return fs_tensor(job, job->columns[column].rows, row);
}

/* Whether any of the row's state is rounded at random. */
static inline bool fs_row_is_compact(const fs_job *job, int64_t row) {
    if (!(job->table.flags & FUSESTEP_COMPACT)) return false;
    for (int column = FS_SLOT; column < FS_SLOT + job->rule->slot_count; column++) {
        const fusestep_tensor *slot = fs_operand_of(job, column, row);
        if (slot && fs_dtype_bytes(slot->dtype) < 4) return true;
    }
    const fusestep_tensor *master = fs_operand_of(job, FS_MASTER, row);
    return fs_operand_of(job, FS_PARAM, row)->dtype == FUSESTEP_BFLOAT16 &&
           (!master || master->dtype == FUSESTEP_INT8);
}

static inline double fs_multiplier(const fs_step_args *args) {
    return args->grad_multiplier ? *args->grad_multiplier : 1;
}

static inline double fs_limit(const fs_step_args *args) {
    return args->flags & FUSESTEP_CLIP_VALUE ? args->max_value : INFINITY;
}

static inline bool fs_needs_measure(const fs_step_args *args) {
    return args->flags & (FS_NORM_CLIPS | FUSESTEP_SKIP_NONFINITE) && !args->known_norm;
}

/* Gives the job its rule and its columns. Every call of a step starts with this. */
void fs_bind_step(fs_job *job, fs_rule_state state);

/* The plan phase's checks: options, groups, rows and tensors. */
fusestep_status fs_check_step(fs_job *job);

/* The checks on what is reached by pointer, which a host may set as late as the decide phase. */
fusestep_status fs_check_step_scalars(const fs_job *job);

/* Whether `phases` may follow those that are `done`. */
bool fs_phases_in_order(const fs_step_args *args, uint32_t done, uint32_t phases);

/* Fills job->decisions, and advances the counts and the result. */
void fs_decide(const fs_job *job);

/* Runs `phases` of a bound step on the CPU, as fusestep_adamw describes. */
fusestep_status fs_run_step(fs_job *job, uint32_t phases);

/* Makes sure that the kernels of these phases exist, before the decide phase writes the counts. */
fusestep_status fs_require_step_kernels(const fs_job *job, uint32_t phases);

/* The fs_chunk_fn of the measure phase, and that of the apply phase. */
void fs_measure_grad(const fs_job *job, const fs_chunk *chunk);
void fs_apply_step(const fs_job *job, const fs_chunk *chunk);
