/* What a step refuses. */
#include "calls/step.h"

#include "calls/checks.h"
#include "runtime/validate.h"

static fusestep_status check_options(const fs_job *job, const fs_step_args *args) {
    FS_TRY(fs_require(job, (args->flags & FS_NORM_CLIPS) != FS_NORM_CLIPS, "flags", -1));
    FS_TRY(fs_require(job, fs_is_threshold(args->flags & FUSESTEP_CLIP_VALUE, args->max_value), "max_value",
                      -1));
    FS_TRY(fs_require(job, fs_is_threshold(args->flags & FS_NORM_CLIPS, args->max_norm), "max_norm", -1));
    FS_TRY(fs_require(job, !args->grad_indices || !(args->flags & FUSESTEP_ZERO_GRADS), "grad_indices", -1));
    return fs_require(job, !args->sum_squares == !args->largest, "largest", -1);
}

static fusestep_status check_groups(const fs_job *job, const fs_step_args *args) {
    FS_TRY(fs_require(job, args->group_count >= 0 && (args->groups || args->group_count == 0), "groups", -1));
    FS_TRY(
        fs_check_stride(job, args->group_stride, sizeof(fusestep_group), args->group_count, "group_stride"));
    for (int64_t i = 0; i < args->group_count; i++) {
        const fusestep_group *group = fs_group(args, i);
        FS_TRY(fs_check_row(job, group, sizeof *group, args->group_stride, "groups", i));
        if (group->flags & ~(FUSESTEP_MAXIMIZE | FUSESTEP_LAZY_ROWS | job->rule->group_flags))
            return fs_fail(job, FUSESTEP_UNKNOWN_FIELD, "groups", i);
        FS_TRY(fs_require(job, group->lr, "lr", i));
        FS_TRY(job->rule->check_group(job, group, i));
    }
    return FUSESTEP_OK;
}

static fusestep_status check_rows(const fs_job *job, const fs_step_args *args) {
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

/* Columns are checked in order, so the slots before this one are known to be good. */
static uint32_t slot_dtypes(const fs_job *job, int slot, int64_t row, bool compact) {
    const fs_step_args *args = job->args;
    const fs_slot *slots = job->rule->slots;
    const uint32_t flag = slots[slot].group_flag;
    if (slot >= job->rule->slot_count || (flag && !(fs_group(args, fs_row(args, row)->group)->flags & flag)))
        return FS_OPTIONAL;
    const uint32_t whole = fs_row_is_single(args, row) ? FS_DTYPE(FLOAT32) : FS_DTYPE(FLOAT64);
    if (!compact || slots[slot].kind == FS_EXACT) return whole;
    const uint32_t codes = slots[slot].kind == FS_SIGNED ? FS_DTYPE(INT8) : FS_DTYPE(UINT8);
    for (int earlier = 0; earlier < slot; earlier++) {
        const fusestep_tensor *leader = fs_operand_of(job, FS_SLOT + earlier, row);
        if (leader && slots[earlier].kind != FS_EXACT)
            return fs_is_8_bits(leader->dtype) ? codes : 1u << leader->dtype;
    }
    return whole | FS_DTYPE(BFLOAT16) | codes;
}

static uint32_t dtypes_of(const fs_job *job, int column, int64_t row) {
    const fs_step_args *args = job->args;
    const bool compact = args->flags & FUSESTEP_COMPACT && fs_row_is_single(args, row);
    switch (column) {
    case FS_PARAM: return FS_FLOATS;
    case FS_GRAD: return FS_FLOATS | FS_OPTIONAL;
    case FS_MASTER: return fs_master_dtypes(fs_operand_of(job, FS_PARAM, row)->dtype, compact);
    case FS_CAST_OUT: return FS_NARROW_FLOATS | FS_OPTIONAL;
    default: return slot_dtypes(job, column - FS_SLOT, row, compact);
    }
}

static bool slices_are_whole_blocks(const fusestep_tensor *tensor) {
    const int64_t elements = fs_elements(tensor);
    return elements == 0 || elements / tensor->shape[0] % FS_BLOCK == 0;
}

static fusestep_status admit_scales(fs_job *job) {
    const fs_step_args *args = job->args;
    bool possible = args->flags & FUSESTEP_COMPACT;
    for (int slot = 0; slot < job->rule->slot_count; slot++)
        possible |= job->columns[FS_SCALES + slot].rows != NULL;
    for (int64_t row = 0; possible && row < args->count; row++) {
        bool has_scales = false;
        for (int slot = 0; slot < job->rule->slot_count; slot++) {
            FS_TRY(fs_admit_scales(job, FS_SCALES + slot, FS_SLOT + slot, row, FS_READ_WRITE));
            has_scales |= fs_operand_of(job, FS_SCALES + slot, row) != NULL;
        }
        FS_TRY(fs_require(job, !has_scales || fs_row(args, row)->offset % FS_BLOCK == 0, "offset", row));
        /* A block that a listed slice shared with another would change the scale of both. */
        if (has_scales && fs_row_is_lazy(args, row))
            FS_TRY(fs_require(job, slices_are_whole_blocks(fs_operand_of(job, FS_PARAM, row)), "lazy_rows",
                              row));
    }
    return FUSESTEP_OK;
}

static fusestep_status check_precisions(const fs_job *job) {
    const fs_step_args *args = job->args;
    for (int64_t row = 0; row < args->count; row++) {
        bool has_codes = false;
        for (int slot = 0; args->flags & FUSESTEP_COMPACT && slot < job->rule->slot_count; slot++)
            has_codes |= fs_operand_of(job, FS_SCALES + slot, row) != NULL;
        const int32_t group = fs_row(args, row)->group;
        FS_TRY(job->rule->check_precision(job, fs_group(args, group), group, fs_row_is_single(args, row),
                                          has_codes));
    }
    return FUSESTEP_OK;
}

void fs_bind_step(fs_job *job, fs_rule_state state) {
    const fs_step_args *args = job->args;
    job->rule = state.rule;
    job->columns[FS_PARAM] = (fs_column){"params", args->params};
    job->columns[FS_GRAD] = (fs_column){"grads", args->grads};
    job->columns[FS_MASTER] = (fs_column){"masters", args->masters};
    job->columns[FS_CAST_OUT] = (fs_column){"cast_out", args->cast_out};
    for (int slot = 0; slot < state.rule->slot_count; slot++) {
        job->columns[FS_SLOT + slot] = (fs_column){state.rule->slots[slot].name, state.slots[slot]};
        job->columns[FS_SCALES + slot] = (fs_column){state.rule->slots[slot].scales_name, state.scales[slot]};
    }
}

fusestep_status fs_check_step(fs_job *job) {
    const fs_step_args *args = job->args;
    FS_TRY(fs_make_plan(job, "params"));
    FS_TRY(check_options(job, args));
    FS_TRY(check_groups(job, args));
    FS_TRY(check_rows(job, args));

    for (int column = 0; column < FS_MAX_OPERANDS; column++) {
        /* A column that no row needs may be NULL, and then costs nothing. */
        const bool is_slot = column >= FS_SLOT && column < FS_SLOT + job->rule->slot_count;
        if (!job->columns[column].rows && !is_slot && column != FS_MASTER && column != FS_GRAD) continue;
        fs_access access =
            column == FS_GRAD && !(args->flags & FUSESTEP_ZERO_GRADS) ? FS_READ : FS_READ_WRITE;
        for (int64_t row = 0; row < args->count; row++) {
            uint32_t dtypes = dtypes_of(job, column, row);
            if (column == FS_GRAD && fs_grad_indices(args, row))
                FS_TRY(fs_admit_sparse_grad(job, FS_GRAD, row, args->grad_indices[row]));
            else if (job->columns[column].rows || !(dtypes & FS_OPTIONAL))
                FS_TRY(fs_admit(job, column, row, dtypes, access));
        }
    }
    FS_TRY(admit_scales(job));
    FS_TRY(check_precisions(job));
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
    const fs_step_args *args = job->args;
    if (args->result) FS_TRY(check_result(job, args->result));
    if (args->known_norm) {
        bool is_global = !(args->flags & (FUSESTEP_CLIP_VALUE | FUSESTEP_CLIP_TENSOR_NORM));
        FS_TRY(fs_require(job, is_global && !(*args->known_norm < 0), "known_norm", -1));
    }
    for (int64_t i = 0; i < args->count; i++) {
        const fusestep_row *row = fs_row(args, i);
        bool single = fs_row_is_single(args, i);
        FS_TRY(fs_require(job, fs_is_multiplier(single, fs_multiplier(args)), "grad_multiplier", -1));
        FS_TRY(fs_require(job, fs_is_rate(single, *fs_group(args, row->group)->lr), "lr", row->group));
        int64_t steps = fs_steps_taken(args, i);
        FS_TRY(fs_require(job, steps >= 0 && steps < INT64_MAX, "steps", i));
    }
    return FUSESTEP_OK;
}

/* Deciding or applying twice would count or update twice. */
bool fs_phases_in_order(const fs_step_args *args, uint32_t done, uint32_t phases) {
    uint32_t by_the_end = done | phases;
    bool has_measures =
        !fs_needs_measure(args) || args->sum_squares || by_the_end & (FUSESTEP_MEASURE | FUSESTEP_COLLECT);
    if (done & FUSESTEP_APPLY || (done & FUSESTEP_DECIDE && phases != FUSESTEP_APPLY)) return false;
    if (phases & FUSESTEP_DECIDE && !has_measures) return false;
    return !(phases & FUSESTEP_APPLY) || by_the_end & FUSESTEP_DECIDE;
}
