/* fusestep_norm. */
#include "calls/checks.h"
#include "runtime/measure.h"

static fusestep_status run(fs_job *job) {
    const fusestep_norm_args *args = job->args;
    FS_TRY(fs_check_norm(job));
    if (fs_checks_only(job)) return FUSESTEP_OK;
    FS_TRY(fs_require_kernels(job, fs_first_column_measure));
    FS_TRY(fs_reserve_threads(job));

    fs_run_all_chunks(job, fs_measure_first_column);
    fs_measure_into(job, args->sum_squares, args->largest);
    double norm = fs_collect_all(job);
    if (args->norm) *args->norm = norm;
    return FUSESTEP_OK;
}

fusestep_status fusestep_norm(const fusestep_norm_args *args, const fusestep_context *context) {
    return fs_enter(args, sizeof *args, 0, context, run, NULL);
}
