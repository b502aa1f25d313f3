/* fusestep_cast. */
#include "calls/checks.h"
#include "runtime/walk.h"

static fs_pass pass_of(const fs_job *job, int64_t row) {
    const fusestep_cast_args *args = job->args;
    const fusestep_tensor *source = fs_tensor(job, args->sources, row),
                          *target = fs_tensor(job, args->targets, row);
    const bool compact = fs_cast_is_compact(job, row);
    return (fs_pass){
        .kind = compact ? FS_CAST_COMPACT : FS_CAST,
        .single = compact || (fs_is_single(source) && fs_is_single(target)),
        .in_c_order = compact,
        .count = 4,
        .operands = {[FS_SOURCE] = {source, FS_READ},
                     [FS_TARGET] = {target, FS_WRITE},
                     [FS_SOURCE_MASTER] = {fs_tensor(job, args->source_masters, row), FS_READ},
                     [FS_TARGET_MASTER] = {fs_tensor(job, args->target_masters, row), FS_WRITE}},
    };
}

static void cast_chunk(const fs_job *job, const fs_chunk *chunk) {
    const fusestep_cast_args *args = job->args;
    const fs_pass pass = pass_of(job, chunk->row);
    fs_compact_args compact = {.scales = {[FS_SOURCE] = fs_scales(job, args->source_scales, chunk->row),
                                          [FS_TARGET] = fs_scales(job, args->target_scales, chunk->row)}};
    fs_walk_in_tiles(job, chunk, &pass, &compact);
}

static fusestep_status run(fs_job *job) {
    FS_TRY(fs_check_cast(job));
    if (fs_checks_only(job)) return FUSESTEP_OK;
    FS_TRY(fs_require_kernels(job, pass_of));
    FS_TRY(fs_reserve_threads(job));
    fs_run_all_chunks(job, cast_chunk);
    return FUSESTEP_OK;
}

fusestep_status fusestep_cast(const fusestep_cast_args *args, const fusestep_context *context) {
    return fs_enter(args, sizeof *args, 0, context, run, NULL);
}
