/* fusestep_cast. */
#include "calls/checks.h"
#include "runtime/walk.h"

static void cast_chunk(const fs_job *job, const fs_chunk *chunk) {
    const fusestep_cast_args *args = job->args;
    const fs_operand operands[] = {
        [FS_SOURCE] = {fs_tensor(job, args->sources, chunk->row), FS_READ},
        [FS_TARGET] = {fs_tensor(job, args->targets, chunk->row), FS_WRITE},
        [FS_SOURCE_MASTER] = {fs_tensor(job, args->source_masters, chunk->row), FS_READ},
        [FS_TARGET_MASTER] = {fs_tensor(job, args->target_masters, chunk->row), FS_WRITE},
    };
    if (fs_cast_is_compact(job, chunk->row)) {
        fs_compact_args compact = {.scales = {[FS_SOURCE] = fs_scales(job, args->source_scales, chunk->row),
                                              [FS_TARGET] = fs_scales(job, args->target_scales, chunk->row)}};
        fs_walk_ordered(job, chunk, operands, 4, job->kernels_f32->cast_compact, &compact, FS_C_ORDER);
        return;
    }
    bool single = fs_is_single(operands[FS_SOURCE].tensor) && fs_is_single(operands[FS_TARGET].tensor);
    fs_walk(job, chunk, operands, 4, fs_kernels_for(job, single)->cast, NULL);
}

static fusestep_status run(fs_job *job, const void *unused) {
    (void)unused;
    FS_TRY(fs_check_cast(job));
    if (fs_checks_only(job)) return FUSESTEP_OK;
    FS_TRY(fs_reserve_threads(job));
    fs_run_all_chunks(job, cast_chunk);
    return FUSESTEP_OK;
}

fusestep_status fusestep_cast(const fusestep_cast_args *args, const fusestep_context *context) {
    return fs_enter(args, sizeof *args, 0, context, run, NULL);
}
