/* fusestep_accumulate. */
#include "calls/checks.h"
#include "calls/slice_sums.h"
#include "runtime/measure.h"
#include "runtime/validate.h"
#include "runtime/walk.h"

#define UNMEASURED ((fs_measure){.largest = -1})

static double scale_of(const fusestep_accumulate_args *args) { return args->scale ? *args->scale : 1; }

static bool overwrites(const fusestep_accumulate_args *args, int64_t row) {
    return args->terms ? args->terms[row] == 0 : args->flags & FUSESTEP_OVERWRITE;
}

static const int64_t *indices_of(const fusestep_accumulate_args *args, int64_t row) {
    return args->grad_indices ? args->grad_indices[row] : NULL;
}

/* Adds a sparse gradient's slices to the buffer that the accumulation then reads. */
static fs_pass adding_pass(const fs_job *job, int64_t row) {
    const fusestep_accumulate_args *args = job->args;
    if (!indices_of(args, row)) return (fs_pass){0};
    return fs_adding_pass(fs_tensor(job, args->grads, row), fs_is_single(fs_tensor(job, args->sums, row)));
}

static fs_pass pass_of(const fs_job *job, int64_t row) {
    const fusestep_accumulate_args *args = job->args;
    const fusestep_tensor *sum = fs_tensor(job, args->sums, row), *grad = fs_tensor(job, args->grads, row);
    const bool empty = overwrites(args, row), sparse = indices_of(args, row);
    if (sparse) grad = adding_pass(job, row).operands[FS_SUM].tensor;
    if (grad)
        return (fs_pass){
            FS_ACCUMULATE,
            fs_is_single(sum),
            empty,
            .in_c_order = sparse,
            .count = 2,
            .operands = {[FS_SUM] = {sum, empty ? FS_WRITE : FS_READ_WRITE}, [FS_TERM] = {grad, FS_READ}}};
    /* With `terms`, the caller keeps the measures of a sum that stays as it is. */
    return empty || args->terms ? (fs_pass){0} : fs_first_column_measure(job, row);
}

static void accumulate_chunk(const fs_job *job, const fs_chunk *chunk) {
    const fusestep_accumulate_args *args = job->args;
    fs_pass pass = pass_of(job, chunk->row);
    fs_dense_grad grad;
    if (indices_of(args, chunk->row)) {
        fs_init_dense_grad(&grad, job, fs_tensor(job, args->grads, chunk->row), indices_of(args, chunk->row),
                           pass.single, FS_UNSCALED);
        pass.operands[FS_TERM].producer = &grad.producer;
    }
    if (!pass.count) {
        if (!args->terms) fs_zero_chunk(job, chunk, fs_tensor(job, args->sums, chunk->row));
        job->partials[chunk->index] = (fs_measure){0, 0};
    } else if (pass.kind == FS_MEASURE) {
        fs_measure_chunk(job, chunk, &pass, NULL);
    } else {
        fs_accumulate_args kernel_args = {.scale = scale_of(args),
                                          .overwrites = overwrites(args, chunk->row)};
        if (fs_walk_in_tiles(job, chunk, &pass, &kernel_args))
            job->partials[chunk->index] = UNMEASURED;
        else
            fs_finish_chunk(job, chunk, &kernel_args.lanes);
    }
}

/* Tiles change the order of a sum of squares, and with that its bits. So their sums are measured afterwards.
 */
static fs_pass late_measure_pass(const fs_job *job, int64_t row) {
    const fusestep_accumulate_args *args = job->args;
    const fusestep_tensor *sum = fs_tensor(job, args->sums, row), *grad = fs_tensor(job, args->grads, row);
    const bool may_tile = grad && fs_elements(grad) && !(fs_is_contiguous(sum) && fs_is_contiguous(grad));
    return may_tile ? fs_first_column_measure(job, row) : (fs_pass){0};
}

static void measure_if_tiled(const fs_job *job, const fs_chunk *chunk) {
    if (job->partials[chunk->index].largest < 0) fs_measure_first_column(job, chunk);
}

static bool any_tiled(const fs_job *job) {
    for (int64_t chunk = 0; chunk < job->plan->chunks; chunk++)
        if (job->partials[chunk].largest < 0) return true;
    return false;
}

static fusestep_status run(fs_job *job) {
    const fusestep_accumulate_args *args = job->args;
    FS_TRY(fs_check_accumulate(job));
    FS_TRY(fs_check_accumulate_scale(job, scale_of(args)));
    FS_TRY(fs_require_room(job, args->batches, "batches", -1));
    for (int64_t row = 0; args->terms && row < args->count; row++)
        FS_TRY(fs_require_room(job, &args->terms[row], "terms", row));
    if (fs_checks_only(job)) return FUSESTEP_OK;
    FS_TRY(fs_require_kernels(job, adding_pass));
    FS_TRY(fs_require_kernels(job, pass_of));
    FS_TRY(fs_require_kernels(job, late_measure_pass));
    FS_TRY(fs_reserve_threads(job));

    fs_run_all_chunks(job, accumulate_chunk);
    if (any_tiled(job)) fs_run_all_chunks(job, measure_if_tiled);
    fs_measure_into(job, args->sum_squares, args->largest);
    double sum_squares = 0;
    for (int64_t row = 0; row < args->count; row++) {
        bool has_grad = fs_tensor(job, args->grads, row);
        bool keeps_measure = !has_grad && args->terms && args->terms[row] != 0;
        if (!keeps_measure) fs_collect_row(job, row);
        if (args->terms) args->terms[row] += has_grad;
        sum_squares += job->sum_squares[row];
    }
    if (args->norm) *args->norm = sqrt(sum_squares);
    if (args->batches) ++*args->batches;
    return FUSESTEP_OK;
}

fusestep_status fusestep_accumulate(const fusestep_accumulate_args *args, const fusestep_context *context) {
    return fs_enter_accumulate(args, context, run);
}
