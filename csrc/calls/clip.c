/* fusestep_clip and fusestep_scale. */
#include "runtime/measure.h"
#include "runtime/validate.h"
#include "runtime/walk.h"

#define CLIPS (FUSESTEP_CLIP_VALUE | FUSESTEP_CLIP_TENSOR_NORM | FUSESTEP_CLIP_GLOBAL_NORM)

static void clip_chunk(const fs_job *job, const fs_chunk *chunk) {
    const fusestep_tensor *tensor = fs_tensor(job, job->table.first_column, chunk->row);
    fs_decision *decision = &job->decisions[chunk->row];
    if (!decision->updates) return;
    fs_walk(job, chunk, &(fs_operand){tensor, FS_READ_WRITE}, 1,
            fs_kernels_for(job, fs_is_single(tensor))->clip, &decision->update.scaling);
}

/* There is no step to skip here, so an infinite norm must show in the values. An infinite element does
 * that by itself, as inf * 0; other tensors, and float64 squares that overflowed, would become zeros. */
static double factor_for(double norm, double threshold, bool holds_the_infinity) {
    if (isinf(threshold)) return 1;
    return isinf(norm) && !holds_the_infinity ? NAN : fs_clip_factor(norm, threshold);
}

static fs_scaling scaling_for(const fs_job *job, int64_t row, double global_norm) {
    const fusestep_clip_args *args = job->args;
    bool single = fs_is_single(fs_tensor(job, args->tensors, row));
    if (args->flags == FUSESTEP_CLIP_VALUE) return fs_make_scaling(single, 1, args->threshold, 0, 1);
    bool global = args->flags == FUSESTEP_CLIP_GLOBAL_NORM;
    double norm = global ? global_norm : sqrt(job->sum_squares[row]);
    return fs_make_scaling(single, 1, INFINITY, norm,
                           factor_for(norm, args->threshold, !global && isinf(job->largest[row])));
}

static fusestep_status check_tensors(fs_job *job) {
    job->columns[0] = (fs_column){"tensors", job->table.first_column};
    FS_TRY(fs_make_plan(job, "tensors"));
    for (int64_t row = 0; row < job->table.count; row++)
        FS_TRY(fs_admit(job, 0, row, FS_FLOATS, FS_READ_WRITE));
    return fs_check_overlap(job);
}

static void set_scaling(fs_decision *decision, fs_scaling scaling) {
    decision->update.scaling = scaling;
    decision->updates = scaling.factor != 1 || scaling.multiplier != 1 || isfinite(scaling.limit);
}

static fusestep_status clip(fs_job *job, const void *unused) {
    (void)unused;
    const fusestep_clip_args *args = job->args;
    FS_TRY(fs_require(job, __builtin_popcount(args->flags) == 1, "flags", -1));
    FS_TRY(fs_require(job, args->threshold >= 0, "threshold", -1));
    FS_TRY(check_tensors(job));
    if (fs_checks_only(job)) return FUSESTEP_OK;
    FS_TRY(fs_reserve_threads(job));

    double norm = 0;
    if (args->flags != FUSESTEP_CLIP_VALUE) {
        fs_run_all_chunks(job, fs_measure_first_column);
        norm = fs_collect_all(job);
        if (args->norm) *args->norm = norm;
    }
    for (int64_t row = 0; row < args->count; row++)
        set_scaling(&job->decisions[row], scaling_for(job, row, norm));
    fs_run_all_chunks(job, clip_chunk);
    return FUSESTEP_OK;
}

fusestep_status fusestep_clip(const fusestep_clip_args *args, const fusestep_context *context) {
    return fs_enter(args, sizeof *args, CLIPS, context, clip, NULL);
}

static fusestep_status scale(fs_job *job, const void *unused) {
    (void)unused;
    const fusestep_scale_args *args = job->args;
    FS_TRY(fs_require(job, args->factor, "factor", -1));
    FS_TRY(check_tensors(job));
    if (fs_checks_only(job) || *args->factor == 1) return FUSESTEP_OK;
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
