/* fusestep_norm. */
#include "runtime/measure.h"
#include "runtime/validate.h"

static fusestep_status run(fs_job *job, const void *unused) {
    (void)unused;
    const fusestep_norm_args *args = job->args;
    job->columns[0] = (fs_column){"tensors", args->tensors};
    FS_TRY(fs_make_plan(job, "tensors"));
    for (int64_t row = 0; row < args->count; row++) FS_TRY(fs_admit(job, 0, row, FS_FLOATS, FS_READ));
    if (fs_checks_only(job)) return FUSESTEP_OK;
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
