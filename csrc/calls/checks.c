#include "calls/checks.h"

#include "runtime/validate.h"

static fusestep_status check_one_column(fs_job *job, fs_access access) {
    job->columns[0] = (fs_column){"tensors", job->table.first_column};
    FS_TRY(fs_make_plan(job, "tensors"));
    for (int64_t row = 0; row < job->table.count; row++) FS_TRY(fs_admit(job, 0, row, FS_FLOATS, access));
    return access & FS_WRITE ? fs_check_overlap(job) : FUSESTEP_OK;
}

fusestep_status fs_check_norm(fs_job *job) { return check_one_column(job, FS_READ); }

fusestep_status fs_admit_sparse_grad(fs_job *job, int column, int64_t row, const int64_t *indices) {
    FS_TRY(fs_admit_from_axis(job, column, row, FS_FLOATS, FS_READ, 1));
    return fs_check_indices(job, indices, fs_tensor(job, job->columns[column].rows, row)->shape[0],
                            fs_tensor(job, job->table.first_column, row)->shape[0], true, "grad_indices",
                            row);
}

fusestep_status fs_enter_accumulate(const fusestep_accumulate_args *args, const fusestep_context *context,
                                    fs_body *body) {
    fusestep_accumulate_args whole = {0};
    if (args && args->size == offsetof(fusestep_accumulate_args, grad_indices)) {
        memcpy(&whole, args, args->size);
        whole.size = sizeof whole;
        args = &whole;
    }
    return fs_enter(args, sizeof *args, FUSESTEP_OVERWRITE, context, body, NULL);
}

fusestep_status fs_check_accumulate(fs_job *job) {
    const fusestep_accumulate_args *args = job->args;
    if (args->terms) {
        FS_TRY(fs_require(job, args->sum_squares && args->largest && !(args->flags & FUSESTEP_OVERWRITE),
                          "terms", -1));
    }
    job->columns[FS_SUM] = (fs_column){"sums", args->sums};
    job->columns[FS_TERM] = (fs_column){"grads", args->grads};
    FS_TRY(fs_make_plan(job, "sums"));
    for (int64_t row = 0; row < args->count; row++)
        FS_TRY(fs_admit(job, FS_SUM, row, FS_WIDE_FLOATS, FS_READ_WRITE));
    for (int64_t row = 0; row < args->count; row++) {
        if (args->grad_indices && args->grad_indices[row])
            FS_TRY(fs_admit_sparse_grad(job, FS_TERM, row, args->grad_indices[row]));
        else
            FS_TRY(fs_admit(job, FS_TERM, row, FS_FLOATS | FS_OPTIONAL, FS_READ));
    }
    return fs_check_overlap(job);
}

fusestep_status fs_check_accumulate_scale(const fs_job *job, double scale) {
    for (int64_t row = 0; row < job->table.count; row++) {
        bool single = fs_is_single(fs_tensor(job, job->table.first_column, row));
        FS_TRY(fs_require(job, fs_is_multiplier(single, scale), "scale", -1));
    }
    return FUSESTEP_OK;
}

fusestep_status fs_check_clip(fs_job *job) {
    const fusestep_clip_args *args = job->args;
    FS_TRY(fs_require(job, __builtin_popcount(args->flags) == 1, "flags", -1));
    FS_TRY(fs_require(job, fs_is_threshold(true, args->threshold), "threshold", -1));
    return check_one_column(job, FS_READ_WRITE);
}

fusestep_status fs_check_scale(fs_job *job) {
    const fusestep_scale_args *args = job->args;
    FS_TRY(fs_require(job, args->factor, "factor", -1));
    return check_one_column(job, FS_READ_WRITE);
}

enum { SOURCE_SCALES = FS_TARGET_MASTER + 1, TARGET_SCALES };

/* Whether a side of the cast is an 8-bit moment, or has an 8-bit master. */
static bool is_compact(const fs_job *job, int master_column, int scales_column, int64_t row) {
    const fusestep_tensor *master = fs_tensor(job, job->columns[master_column].rows, row);
    return fs_tensor(job, job->columns[scales_column].rows, row) ||
           (master && master->dtype == FUSESTEP_INT8);
}

bool fs_cast_is_compact(const fs_job *job, int64_t row) {
    return is_compact(job, FS_SOURCE_MASTER, SOURCE_SCALES, row) ||
           is_compact(job, FS_TARGET_MASTER, TARGET_SCALES, row);
}

static fusestep_status admit_side(fs_job *job, int column, int master_column, int scales_column,
                                  fs_access access) {
    for (int64_t row = 0; row < job->table.count; row++) {
        uint32_t dtypes = fs_tensor(job, job->columns[scales_column].rows, row) ? FS_CODES : FS_FLOATS;
        if (column == FS_TARGET && is_compact(job, FS_SOURCE_MASTER, SOURCE_SCALES, row))
            dtypes &= ~FS_DTYPE(FLOAT64);
        FS_TRY(fs_admit(job, column, row, dtypes, access));
        uint32_t masters = fs_master_dtypes(fs_tensor(job, job->columns[column].rows, row)->dtype, true);
        FS_TRY(fs_admit(job, master_column, row, masters | FS_OPTIONAL, access));
        FS_TRY(fs_admit_scales(job, scales_column, column, row, access));
    }
    return FUSESTEP_OK;
}

fusestep_status fs_check_cast(fs_job *job) {
    const fusestep_cast_args *args = job->args;
    job->columns[FS_SOURCE] = (fs_column){"sources", args->sources};
    job->columns[FS_TARGET] = (fs_column){"targets", args->targets};
    job->columns[FS_SOURCE_MASTER] = (fs_column){"source_masters", args->source_masters};
    job->columns[FS_TARGET_MASTER] = (fs_column){"target_masters", args->target_masters};
    job->columns[SOURCE_SCALES] = (fs_column){"source_scales", args->source_scales};
    job->columns[TARGET_SCALES] = (fs_column){"target_scales", args->target_scales};
    FS_TRY(fs_make_plan(job, "sources"));
    FS_TRY(admit_side(job, FS_SOURCE, FS_SOURCE_MASTER, SOURCE_SCALES, FS_READ));
    FS_TRY(admit_side(job, FS_TARGET, FS_TARGET_MASTER, TARGET_SCALES, FS_WRITE));
    return fs_check_overlap(job);
}
