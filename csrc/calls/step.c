/* Runs the phases of a step: in one call, in several, or chunk by chunk. */
#include "calls/step.h"

#include "calls/step_sparse.h"
#include "runtime/measure.h"
#include "runtime/stack.h"
#include "runtime/validate.h"

static int64_t chunks_through(const fs_job *job, uint32_t phase, int64_t first, int64_t end) {
    int64_t count = 0;
    for (int64_t chunk = first; chunk < end; chunk++) count += (job->chunk_phases[chunk] & phase) != 0;
    return count;
}

/* Whether these phases may follow what the host has run chunk by chunk. */
static bool follows_chunks(const fs_job *job, uint32_t phases) {
    const int64_t chunks = job->plan->chunks;
    if (phases & FUSESTEP_PLAN) return phases & FUSESTEP_MEASURE || !(phases & FUSESTEP_COLLECT);
    if (phases & FUSESTEP_APPLY && chunks_through(job, FUSESTEP_APPLY, 0, chunks) > 0) return false;
    bool measured_whole = (job->plan->phases | phases) & FUSESTEP_MEASURE;
    if (measured_whole || !fs_needs_measure(job->args)) return true;
    int64_t measured = chunks_through(job, FUSESTEP_MEASURE, 0, chunks);
    return phases & FUSESTEP_COLLECT ? measured == chunks
                                     : measured == 0 || job->plan->phases & FUSESTEP_COLLECT;
}

fusestep_status fs_run_step(fs_job *job, uint32_t phases) {
    const fs_step_args *args = job->args;
    if (phases & ~(uint32_t)(FUSESTEP_STEP | FUSESTEP_COLLECT))
        return fs_fail(job, FUSESTEP_UNKNOWN_FIELD, "phases", -1);
    FS_TRY(phases & FUSESTEP_PLAN ? fs_check_step(job) : fs_resume_plan(job));
    if (phases & FUSESTEP_PLAN) FS_TRY(fs_shorten_lazy_rows(job));
    if (!phases || !fs_phases_in_order(args, job->plan->phases, phases) || !follows_chunks(job, phases))
        return fs_fail(job, FUSESTEP_BAD_PHASE, "phases", -1);
    if (phases & FUSESTEP_DECIDE) FS_TRY(fs_check_step_scalars(job));
    if (fs_checks_only(job)) return FUSESTEP_OK;
    FS_TRY(fs_require_step_kernels(job, phases));
    if (phases & (FUSESTEP_MEASURE | FUSESTEP_APPLY)) FS_TRY(fs_reserve_threads(job));

    fs_measure_into(job, args->sum_squares, args->largest);
    uint32_t done = phases & ~(uint32_t)(FUSESTEP_MEASURE | FUSESTEP_COLLECT);
    if (fs_needs_measure(args) && done != phases) {
        if (phases & FUSESTEP_MEASURE) fs_run_all_chunks(job, fs_measure_grad);
        fs_collect_all(job);
        done = phases;
    }
    if (phases & FUSESTEP_DECIDE) fs_decide(job);
    if (phases & FUSESTEP_APPLY) fs_run_all_chunks(job, fs_apply_step);
    job->plan->phases |= done;
    return FUSESTEP_OK;
}

static fusestep_status run_adamw(fs_job *job) {
    fs_bind_step(job, fs_adamw_state(job->args));
    return fs_run_step(job, *(const uint32_t *)job->detail);
}

fusestep_status fusestep_adamw(const fusestep_adamw_args *args, uint32_t phases,
                               const fusestep_context *context) {
    return fs_enter(args, sizeof *args, FS_STEP_FLAGS, context, run_adamw, &phases);
}

typedef struct {
    uint32_t phase;
    int64_t first, end;
} chunk_range;

static fusestep_status run_range(fs_job *job) {
    const chunk_range *range = job->detail;
    fs_bind_step(job, fs_adamw_state(job->args));
    FS_TRY(fs_resume_plan(job));
    bool measures = range->phase == FUSESTEP_MEASURE;
    if (!(measures || range->phase == FUSESTEP_APPLY) ||
        !fs_phases_in_order(job->args, job->plan->phases, range->phase))
        return fs_fail(job, FUSESTEP_BAD_PHASE, "phase", -1);
    FS_TRY(fs_require(job, range->first >= 0 && range->first <= range->end, "first", -1));
    FS_TRY(fs_require(job, range->end <= job->plan->chunks, "end", -1));
    if (!measures && chunks_through(job, FUSESTEP_APPLY, range->first, range->end) > 0)
        return fs_fail(job, FUSESTEP_BAD_PHASE, "phase", -1);
    if (fs_checks_only(job) || (measures && !fs_needs_measure(job->args))) return FUSESTEP_OK;
    FS_TRY(fs_require_step_kernels(job, range->phase));
    FS_TRY(fs_check_stack(job));
    fs_run_chunks(job, range->first, range->end, measures ? fs_measure_grad : fs_apply_step);
    for (int64_t chunk = range->first; chunk < range->end; chunk++) job->chunk_phases[chunk] |= range->phase;
    return FUSESTEP_OK;
}

fusestep_status fusestep_adamw_chunks(const fusestep_adamw_args *args, uint32_t phase, int64_t first,
                                      int64_t end, const fusestep_context *context) {
    return fs_enter(args, sizeof *args, FS_STEP_FLAGS, context, run_range, &(chunk_range){phase, first, end});
}
