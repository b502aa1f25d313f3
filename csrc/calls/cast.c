/* fusestep_cast. */
#include "runtime/validate.h"
#include "runtime/walk.h"

static void cast_chunk(const fs_job *job, const fs_chunk *chunk) {
    const fusestep_cast_args *args = job->args;
    const fs_operand operands[] = {
        [FS_SOURCE] = {fs_tensor(job, args->sources, chunk->row), FS_READ},
        [FS_TARGET] = {fs_tensor(job, args->targets, chunk->row), FS_WRITE},
        [FS_SOURCE_MASTER] = {fs_tensor(job, args->source_masters, chunk->row), FS_READ},
        [FS_TARGET_MASTER] = {fs_tensor(job, args->target_masters, chunk->row), FS_WRITE},
    };
    bool single = fs_is_single(operands[FS_SOURCE].tensor) && fs_is_single(operands[FS_TARGET].tensor);
    fs_walk(job, chunk, operands, 4, fs_kernels_for(job, single)->cast, NULL);
}

static fusestep_status admit_weights(fs_job *job, int column, int master_column, fs_access access) {
    for (int64_t row = 0; row < job->table.count; row++) {
        FS_TRY(fs_admit(job, column, row, FS_FLOATS, access));
        uint32_t masters = fs_master_dtypes(fs_tensor(job, job->columns[column].rows, row)->dtype);
        FS_TRY(fs_admit(job, master_column, row, masters | FS_OPTIONAL, access));
    }
    return FUSESTEP_OK;
}

static fusestep_status run(fs_job *job, const void *unused) {
    (void)unused;
    const fusestep_cast_args *args = job->args;
    job->columns[FS_SOURCE] = (fs_column){"sources", args->sources};
    job->columns[FS_TARGET] = (fs_column){"targets", args->targets};
    job->columns[FS_SOURCE_MASTER] = (fs_column){"source_masters", args->source_masters};
    job->columns[FS_TARGET_MASTER] = (fs_column){"target_masters", args->target_masters};
    FS_TRY(fs_make_plan(job, "sources"));
    FS_TRY(admit_weights(job, FS_SOURCE, FS_SOURCE_MASTER, FS_READ));
    FS_TRY(admit_weights(job, FS_TARGET, FS_TARGET_MASTER, FS_WRITE));
    FS_TRY(fs_check_overlap(job));
    if (fs_checks_only(job)) return FUSESTEP_OK;
    FS_TRY(fs_reserve_threads(job));
    fs_run_all_chunks(job, cast_chunk);
    return FUSESTEP_OK;
}

fusestep_status fusestep_cast(const fusestep_cast_args *args, const fusestep_context *context) {
    return fs_enter(args, sizeof *args, 0, context, run, NULL);
}
