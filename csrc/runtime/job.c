#include "runtime/job.h"

#include <string.h>

#include "runtime/chunks.h"
#include "runtime/thread_count.h"
#include "runtime/validate.h"
#include "simd/float_mode.h"

#define PLAN_MAGIC UINT64_C(0x70657473657375F1)

static fusestep_status check_count_and_stride(const fs_job *job) {
    const int64_t count = job->table.count;
    /* No table that long fits in memory, and the bound keeps the workspace's size from overflowing. */
    FS_TRY(fs_require(job, count >= 0 && count <= INT64_C(1) << 40, "count", -1));
    return fs_check_stride(job, job->table.stride, sizeof(fusestep_tensor), count, "stride");
}

static fusestep_status open_job(fs_job *job, size_t args_size, uint32_t known_flags) {
    const fusestep_context *context = job->context;
    FS_TRY(fs_check_struct(job, job->args, args_size, "args", -1));
    memcpy(&job->table, job->args, sizeof job->table);
    if (job->table.flags & ~known_flags) return fs_fail(job, FUSESTEP_UNKNOWN_FIELD, "flags", -1);
    FS_TRY(check_count_and_stride(job));
    if (context->flags & ~(uint32_t)FUSESTEP_CHECK_ONLY)
        return fs_fail(job, FUSESTEP_UNKNOWN_FIELD, "context", -1);
    FS_TRY(fs_require(job, context->num_threads >= 0 && context->num_threads <= FS_MAX_THREADS, "num_threads",
                      -1));
    if ((uintptr_t)context->workspace % 8) return fs_fail(job, FUSESTEP_BAD_VALUE, "workspace", -1);
    return fs_choose_target(job);
}

fusestep_status fs_enter(const void *args, size_t args_size, uint32_t known_flags,
                         const fusestep_context *context, fs_body *body, const void *detail) {
    if (!context || context->size < sizeof *context) return FUSESTEP_BAD_STRUCT;
    if (context->fault && context->fault->size < sizeof *context->fault) return FUSESTEP_BAD_STRUCT;
    fs_job job = {.args = args, .detail = detail, .context = context};
    FS_TRY(fs_check_struct(&job, context, sizeof *context, "context", -1));
    FS_TRY(open_job(&job, args_size, known_flags));

    fs_float_mode callers_mode = fs_swap_float_mode(FS_DEFAULT_FLOAT_MODE);
    fusestep_status status = body(&job);
    fs_swap_float_mode(callers_mode);
    return status;
}

/* Points the job into `workspace`, if there is one, and returns the bytes that this takes. */
static size_t lay_out(fs_job *job, char *workspace, size_t rows, size_t chunks) {
    size_t used = 0;
#define CARVE(field, length)                                                                                 \
    job->field = workspace ? (void *)(workspace + used) : NULL, used += (length) * sizeof *job->field
    CARVE(plan, 1);
    CARVE(first_chunk, rows + 1);
    CARVE(decisions, rows);
    CARVE(sum_squares, rows);
    CARVE(largest, rows);
    CARVE(partials, chunks);
    CARVE(extents, 2 * FS_MAX_COLUMNS * rows);
    CARVE(chunk_phases, (chunks + 7) / 8 * 8);
#undef CARVE
    return used;
}

/* Fills `plan`, and `first_chunk` if given. */
static fusestep_status count_chunks(fs_job *job, const char *name, fs_plan *plan, int64_t *first_chunk) {
    *plan = (fs_plan){.magic = PLAN_MAGIC, .count = job->table.count};
    for (int64_t row = 0; row < job->table.count; row++) {
        const fusestep_tensor *tensor = fs_tensor(job, job->table.first_column, row);
        int64_t elements;
        if (!tensor) return fs_fail(job, FUSESTEP_MISSING_TENSOR, name, row);
        FS_TRY(fs_check_shape(job, tensor, name, row, &elements));
        if (__builtin_add_overflow(plan->elements, elements, &plan->elements))
            return fs_fail(job, FUSESTEP_BAD_LAYOUT, name, row);
        plan->chunks += fs_chunks_in(elements);
        if (first_chunk) first_chunk[row + 1] = plan->chunks;
    }
    return FUSESTEP_OK;
}

static fusestep_status occupy(fs_job *job, size_t chunks) {
    const fusestep_context *context = job->context;
    size_t rows = (size_t)job->table.count;
    if (!context->workspace || lay_out(job, NULL, rows, chunks) > context->workspace_bytes)
        return fs_fail(job, FUSESTEP_SMALL_WORKSPACE, "workspace_bytes", -1);
    lay_out(job, context->workspace, rows, chunks);
    return FUSESTEP_OK;
}

fusestep_status fs_recount_chunks(fs_job *job) {
    job->plan->chunks = job->first_chunk[job->table.count];
    FS_TRY(occupy(job, (size_t)job->plan->chunks));
    memset(job->chunk_phases, 0, (size_t)job->plan->chunks);
    return FUSESTEP_OK;
}

fusestep_status fs_make_plan(fs_job *job, const char *first_column_name) {
    FS_TRY(occupy(job, 0));
    job->plan->magic = 0;
    job->first_chunk[0] = 0;
    fs_plan plan;
    FS_TRY(count_chunks(job, first_column_name, &plan, job->first_chunk));
    FS_TRY(fs_recount_chunks(job));
    *job->plan = plan;
    return FUSESTEP_OK;
}

static const fs_plan *plan_of_step(const fusestep_context *context) {
    const fs_plan *plan = context->workspace;
    if (!plan || (uintptr_t)plan % 8 || context->workspace_bytes < sizeof *plan) return NULL;
    return plan->magic == PLAN_MAGIC && plan->phases & FUSESTEP_PLAN ? plan : NULL;
}

fusestep_status fs_resume_plan(fs_job *job) {
    const fs_plan *plan = plan_of_step(job->context);
    if (!plan || plan->count != job->table.count) return fs_fail(job, FUSESTEP_BAD_PHASE, "workspace", -1);
    return occupy(job, (size_t)plan->chunks);
}

int64_t fusestep_chunk_count(const fusestep_context *context) {
    const fs_plan *plan = context && context->size >= sizeof *context ? plan_of_step(context) : NULL;
    return plan ? plan->chunks : -1;
}

size_t fusestep_workspace_bytes(const fusestep_tensor *tensors, int64_t count, size_t stride) {
    const fusestep_context no_fault = {0};
    fs_job job = {.table = {.count = count, .stride = stride, .first_column = tensors}, .context = &no_fault};
    fs_plan plan;
    if (check_count_and_stride(&job) || count_chunks(&job, NULL, &plan, NULL)) return 0;
    return lay_out(&job, NULL, (size_t)count, (size_t)plan.chunks);
}
