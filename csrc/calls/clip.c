/* fusestep_clip and fusestep_scale. */
#include "math/clip.h"
#include "calls/checks.h"
#include "runtime/measure.h"
#include "runtime/walk.h"

#define CLIPS (FUSESTEP_CLIP_VALUE | FUSESTEP_CLIP_TENSOR_NORM | FUSESTEP_CLIP_GLOBAL_NORM)

static fs_pass clip_pass(const fs_job *job, int64_t row) {
    const fusestep_tensor *tensor = fs_tensor(job, job->table.first_column, row);
    return (fs_pass){FS_CLIP, fs_is_single(tensor), .count = 1, .operands = {{tensor, FS_READ_WRITE}}};
}

static void clip_chunk(const fs_job *job, const fs_chunk *chunk) {
    fs_decision *decision = &job->decisions[chunk->row];
    if (!decision->updates) return;
    const fs_pass pass = clip_pass(job, chunk->row);
    fs_walk(job, chunk, &pass, &decision->update.scaling);
}

static void set_scaling(fs_decision *decision, fs_scaling scaling) {
    decision->update.scaling = scaling;
    decision->updates = scaling.factor != 1 || scaling.multiplier != 1 || isfinite(scaling.limit);
}

static fusestep_status clip(fs_job *job) {
    const fusestep_clip_args *args = job->args;
    FS_TRY(fs_check_clip(job));
    if (fs_checks_only(job)) return FUSESTEP_OK;
    FS_TRY(fs_require_kernels(job, clip_pass));
    if (args->flags != FUSESTEP_CLIP_VALUE) FS_TRY(fs_require_kernels(job, fs_first_column_measure));
    FS_TRY(fs_reserve_threads(job));

    double norm = 0;
    if (args->flags != FUSESTEP_CLIP_VALUE) {
        fs_run_all_chunks(job, fs_measure_first_column);
        norm = fs_collect_all(job);
        if (args->norm) *args->norm = norm;
    }
    for (int64_t row = 0; row < args->count; row++)
        set_scaling(&job->decisions[row], fs_clip_scaling(args->flags, args->threshold,
                                                          fs_is_single(fs_tensor(job, args->tensors, row)),
                                                          norm, &job->sum_squares[row], &job->largest[row]));
    fs_run_all_chunks(job, clip_chunk);
    return FUSESTEP_OK;
}

fusestep_status fusestep_clip(const fusestep_clip_args *args, const fusestep_context *context) {
    return fs_enter(args, sizeof *args, CLIPS, context, clip, NULL);
}

static fusestep_status scale(fs_job *job) {
    const fusestep_scale_args *args = job->args;
    FS_TRY(fs_check_scale(job));
    if (fs_checks_only(job) || *args->factor == 1) return FUSESTEP_OK;
    FS_TRY(fs_require_kernels(job, clip_pass));
    FS_TRY(fs_reserve_threads(job));

    for (int64_t row = 0; row < args->count; row++)
        set_scaling(&job->decisions[row], fs_make_scaling(fs_is_single(fs_tensor(job, args->tensors, row)), 1,
                                                          INFINITY, 0, *args->factor));
    fs_run_all_chunks(job, clip_chunk);
    return FUSESTEP_OK;
}

fusestep_status fusestep_scale(const fusestep_scale_args *args, const fusestep_context *context) {
    return fs_enter(args, sizeof *args, 0, context, scale, NULL);
}
