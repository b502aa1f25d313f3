#include "calls/checks.h"

#include "runtime/validate.h"

fusestep_status fs_check_norm(fs_job *job) {
    job->columns[0] = (fs_column){"tensors", job->table.first_column};
    FS_TRY(fs_make_plan(job, "tensors"));
    for (int64_t row = 0; row < job->table.count; row++) FS_TRY(fs_admit(job, 0, row, FS_FLOATS, FS_READ));
    return FUSESTEP_OK;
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
    for (int64_t row = 0; row < args->count; row++)
        FS_TRY(fs_admit(job, FS_TERM, row, FS_FLOATS | FS_OPTIONAL, FS_READ));
    return fs_check_overlap(job);
}

fusestep_status fs_check_accumulate_scale(const fs_job *job, double scale) {
    for (int64_t row = 0; row < job->table.count; row++) {
        bool single = fs_is_single(fs_tensor(job, job->table.first_column, row));
        FS_TRY(fs_require(job, isfinite(fs_round_to(single, scale)), "scale", -1));
    }
    return FUSESTEP_OK;
}

static fusestep_status check_tensors(fs_job *job) {
    job->columns[0] = (fs_column){"tensors", job->table.first_column};
    FS_TRY(fs_make_plan(job, "tensors"));
    for (int64_t row = 0; row < job->table.count; row++)
        FS_TRY(fs_admit(job, 0, row, FS_FLOATS, FS_READ_WRITE));
    return fs_check_overlap(job);
}

fusestep_status fs_check_clip(fs_job *job) {
    const fusestep_clip_args *args = job->args;
    FS_TRY(fs_require(job, __builtin_popcount(args->flags) == 1, "flags", -1));
    FS_TRY(fs_require(job, args->threshold >= 0, "threshold", -1));
    return check_tensors(job);
}

fusestep_status fs_check_scale(fs_job *job) {
    const fusestep_scale_args *args = job->args;
    FS_TRY(fs_require(job, args->factor, "factor", -1));
    return check_tensors(job);
}

static fusestep_status admit_weights(fs_job *job, int column, int master_column, fs_access access) {
    for (int64_t row = 0; row < job->table.count; row++) {
        FS_TRY(fs_admit(job, column, row, FS_FLOATS, access));
        uint32_t masters = fs_master_dtypes(fs_tensor(job, job->columns[column].rows, row)->dtype);
        FS_TRY(fs_admit(job, master_column, row, masters | FS_OPTIONAL, access));
    }
    return FUSESTEP_OK;
}

fusestep_status fs_check_cast(fs_job *job) {
    const fusestep_cast_args *args = job->args;
    job->columns[FS_SOURCE] = (fs_column){"sources", args->sources};
    job->columns[FS_TARGET] = (fs_column){"targets", args->targets};
    job->columns[FS_SOURCE_MASTER] = (fs_column){"source_masters", args->source_masters};
    job->columns[FS_TARGET_MASTER] = (fs_column){"target_masters", args->target_masters};
    FS_TRY(fs_make_plan(job, "sources"));
    FS_TRY(admit_weights(job, FS_SOURCE, FS_SOURCE_MASTER, FS_READ));
    FS_TRY(admit_weights(job, FS_TARGET, FS_TARGET_MASTER, FS_WRITE));
    return fs_check_overlap(job);
}
