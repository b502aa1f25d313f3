/* What a step refuses. */
#include "calls/adamw.h"

#include "runtime/validate.h"

static bool within(double x, double low, double below) { return x >= low && x < below; }

static fusestep_status check_options(const fs_job *job, const fusestep_adamw_args *args) {
    FS_TRY(fs_require(job, (args->flags & FS_NORM_CLIPS) != FS_NORM_CLIPS, "flags", -1));
    FS_TRY(fs_require(job, fs_limit(args) >= 0, "max_value", -1));
    FS_TRY(fs_require(job, !(args->flags & FS_NORM_CLIPS) || args->max_norm >= 0, "max_norm", -1));
    FS_TRY(fs_require(job, !args->grad_indices || !(args->flags & FUSESTEP_ZERO_GRADS), "grad_indices", -1));
    return fs_require(job, !args->sum_squares == !args->largest, "largest", -1);
}

static fusestep_status check_groups(const fs_job *job, const fusestep_adamw_args *args) {
    FS_TRY(fs_require(job, args->group_count >= 0 && (args->groups || args->group_count == 0), "groups", -1));
    FS_TRY(
        fs_check_stride(job, args->group_stride, sizeof(fusestep_group), args->group_count, "group_stride"));
    for (int64_t i = 0; i < args->group_count; i++) {
        const fusestep_group *group = fs_group(args, i);
        FS_TRY(fs_check_row(job, group, sizeof *group, args->group_stride, "groups", i));
        if (group->flags & ~(uint32_t)(FUSESTEP_AMSGRAD | FUSESTEP_MAXIMIZE | FUSESTEP_KERAS_EPS))
            return fs_fail(job, FUSESTEP_UNKNOWN_FIELD, "groups", i);
        FS_TRY(fs_require(job, group->lr, "lr", i));
        FS_TRY(fs_require(job, within(group->beta1, 0, 1), "beta1", i));
        FS_TRY(fs_require(job, within(group->beta2, 0, 1), "beta2", i));
        FS_TRY(fs_require(job, within(group->eps, 0, INFINITY), "eps", i));
        FS_TRY(fs_require(job, within(group->weight_decay, 0, INFINITY), "weight_decay", i));
    }
    return FUSESTEP_OK;
}

static fusestep_status check_rows(const fs_job *job, const fusestep_adamw_args *args) {
    FS_TRY(fs_require(job, args->rows || args->count == 0, "rows", -1));
    FS_TRY(fs_check_stride(job, args->row_stride, sizeof(fusestep_row), args->count, "row_stride"));
    for (int64_t i = 0; i < args->count; i++) {
        const fusestep_row *row = fs_row(args, i);
        FS_TRY(fs_check_row(job, row, sizeof *row, args->row_stride, "rows", i));
        FS_TRY(fs_require(job, row->group >= 0 && row->group < args->group_count, "group", i));
        FS_TRY(fs_require(job, row->steps, "steps", i));
        FS_TRY(fs_require(job, row->position >= 0, "position", i));
        FS_TRY(fs_require(job, row->offset >= 0, "offset", i));
    }
    return FUSESTEP_OK;
}

/* Past the first column, the parameter has been checked. */
static uint32_t dtypes_of(const fusestep_adamw_args *args, int column, int64_t row) {
    int32_t param = fs_tensor_at(args->params, args->stride, row)->dtype;
    uint32_t moment = param == FUSESTEP_FLOAT64 ? FS_DTYPE(FLOAT64) : FS_DTYPE(FLOAT32);
    const bool compact = args->flags & FUSESTEP_COMPACT && param != FUSESTEP_FLOAT64;
    if (compact && column == FS_M) return moment | FS_DTYPE(BFLOAT16) | FS_DTYPE(INT8);
    /* The other moments follow `m`, which has been checked too. */
    if (compact && column > FS_M)
        moment = 1u << fs_second_moment_dtype(fs_tensor_at(args->m, args->stride, row)->dtype);
    switch (column) {
    case FS_PARAM: return FS_FLOATS;
    case FS_GRAD: return FS_FLOATS | FS_OPTIONAL;
    case FS_V_MAX:
        return fs_group(args, fs_row(args, row)->group)->flags & FUSESTEP_AMSGRAD ? moment : FS_OPTIONAL;
    case FS_MASTER: return fs_master_dtypes(param, compact);
    case FS_CAST_OUT: return FS_NARROW_FLOATS | FS_OPTIONAL;
    default: return moment;
    }
}

static fusestep_status admit_sparse_grad(fs_job *job, int64_t row) {
    const fusestep_adamw_args *args = job->args;
    FS_TRY(fs_admit_from_axis(job, FS_GRAD, row, FS_FLOATS, FS_READ, 1));
    return fs_check_indices(job, args->grad_indices[row], fs_tensor(job, args->grads, row)->shape[0],
                            fs_tensor(job, args->params, row)->shape[0], true, "grad_indices", row);
}

static fusestep_status admit_scales(fs_job *job) {
    const fusestep_adamw_args *args = job->args;
    job->columns[FS_MAX_OPERANDS] = (fs_column){"m_scales", args->m_scales};
    job->columns[FS_MAX_OPERANDS + 1] = (fs_column){"v_scales", args->v_scales};
    job->columns[FS_MAX_OPERANDS + 2] = (fs_column){"v_max_scales", args->v_max_scales};
    if (!(args->flags & FUSESTEP_COMPACT || args->m_scales || args->v_scales || args->v_max_scales))
        return FUSESTEP_OK;
    for (int64_t row = 0; row < args->count; row++) {
        for (int moment = 0; moment < 3; moment++)
            FS_TRY(fs_admit_scales(job, FS_MAX_OPERANDS + moment, FS_M + moment, row, FS_READ_WRITE));
        bool cuts_a_block = fs_tensor(job, args->m_scales, row) && fs_row(args, row)->offset % FUSESTEP_BLOCK;
        FS_TRY(fs_require(job, !cuts_a_block, "offset", row));
    }
    return FUSESTEP_OK;
}

fusestep_status fs_check_step(fs_job *job) {
    const fusestep_adamw_args *args = job->args;
    FS_TRY(fs_make_plan(job, "params"));
    FS_TRY(check_options(job, args));
    FS_TRY(check_groups(job, args));
    FS_TRY(check_rows(job, args));

    job->columns[FS_PARAM] = (fs_column){"params", args->params};
    job->columns[FS_GRAD] = (fs_column){"grads", args->grads};
    job->columns[FS_M] = (fs_column){"m", args->m};
    job->columns[FS_V] = (fs_column){"v", args->v};
    job->columns[FS_V_MAX] = (fs_column){"v_max", args->v_max};
    job->columns[FS_MASTER] = (fs_column){"masters", args->masters};
    job->columns[FS_CAST_OUT] = (fs_column){"cast_out", args->cast_out};
    for (int column = 0; column < FS_MAX_OPERANDS; column++) {
        fs_access access =
            column == FS_GRAD && !(args->flags & FUSESTEP_ZERO_GRADS) ? FS_READ : FS_READ_WRITE;
        for (int64_t row = 0; row < args->count; row++) {
            uint32_t dtypes = dtypes_of(args, column, row);
            if (column == FS_GRAD && fs_grad_indices(args, row))
                FS_TRY(admit_sparse_grad(job, row));
            else if (job->columns[column].rows || !(dtypes & FS_OPTIONAL))
                FS_TRY(fs_admit(job, column, row, dtypes, access));
        }
    }
    FS_TRY(admit_scales(job));
    return fs_check_overlap(job);
}

static fusestep_status check_result(const fs_job *job, const fusestep_result *result) {
    if (result->size != 0 && result->size < sizeof *result)
        return fs_fail(job, FUSESTEP_BAD_STRUCT, "result", -1);
    FS_TRY(fs_require_room(job, &result->steps, "result", -1));
    FS_TRY(fs_require_room(job, &result->skipped_steps, "result", -1));
    return fs_require_room(job, &result->skips_in_a_row, "result", -1);
}

fusestep_status fs_check_step_scalars(const fs_job *job) {
    const fusestep_adamw_args *args = job->args;
    if (args->result) FS_TRY(check_result(job, args->result));
    if (args->known_norm) {
        bool is_global = !(args->flags & (FUSESTEP_CLIP_VALUE | FUSESTEP_CLIP_TENSOR_NORM));
        FS_TRY(fs_require(job, is_global && !(*args->known_norm < 0), "known_norm", -1));
    }
    for (int64_t i = 0; i < args->count; i++) {
        const fusestep_row *row = fs_row(args, i);
        bool single = fs_row_is_single(args, i);
        FS_TRY(fs_require(job, isfinite(fs_round_to(single, fs_multiplier(args))), "grad_multiplier", -1));
        FS_TRY(fs_require(job, within(fs_round_to(single, *fs_group(args, row->group)->lr), 0, INFINITY),
                          "lr", row->group));
        int64_t steps = fs_steps_taken(args, i);
        FS_TRY(fs_require(job, steps >= 0 && steps < INT64_MAX, "steps", i));
    }
    return FUSESTEP_OK;
}

/* Deciding or applying twice would count or update twice. */
bool fs_phases_in_order(const fusestep_adamw_args *args, uint32_t done, uint32_t phases) {
    uint32_t by_the_end = done | phases;
    bool has_measures =
        !fs_needs_measure(args) || args->sum_squares || by_the_end & (FUSESTEP_MEASURE | FUSESTEP_COLLECT);
    if (done & FUSESTEP_APPLY || (done & FUSESTEP_DECIDE && phases != FUSESTEP_APPLY)) return false;
    if (phases & FUSESTEP_DECIDE && !has_measures) return false;
    return !(phases & FUSESTEP_APPLY) || by_the_end & FUSESTEP_DECIDE;
}
