#include "runtime/chunks.h"

#include "runtime/layout.h"
#include "runtime/pool.h"
#include "runtime/stack.h"
#include "runtime/thread_count.h"
#include "runtime/validate.h"
#include "simd/float_mode.h"

enum {
    ELEMENTS_PER_THREAD = 1 << 16, /* take about as long to update as a thread does to wake */
    /* Long tasks keep the prefetchers going; many let the threads finish together. */
    TASKS_PER_THREAD = 32,
    MAX_TASK_ELEMENTS = 1 << 19
};

fusestep_status fs_reserve_threads(fs_job *job) {
    const fusestep_context *context = job->context;
    FS_TRY(fs_check_stack(job));
    int threads = context->num_threads;
    /* For a host's pool the count only sizes the tasks. */
    if (context->parallel_for && threads < 2) threads = FS_MAX_THREADS;
    if (threads == 0) FS_TRY(fs_thread_count(&threads, context->fault));
    int64_t worthwhile = job->plan->elements / ELEMENTS_PER_THREAD;
    job->threads = (int)fs_least(worthwhile, threads);
    if (job->threads < 2 || context->parallel_for || fs_pool_reserve(job->threads)) return FUSESTEP_OK;
    return fs_fail(job, FUSESTEP_THREADS_FAILED, "num_threads", -1);
}

static int64_t row_of_chunk(const fs_job *job, int64_t index) {
    int64_t low = 0, high = job->table.count;
    while (high - low > 1) {
        int64_t middle = low + (high - low) / 2;
        if (job->first_chunk[middle] <= index)
            low = middle;
        else
            high = middle;
    }
    return low;
}

void fs_run_chunks(const fs_job *job, int64_t first, int64_t end, fs_chunk_fn *run) {
    fs_chunk chunk = {.row = row_of_chunk(job, first)};
    for (chunk.index = first; chunk.index < end; chunk.index++) {
        while (job->first_chunk[chunk.row + 1] <= chunk.index) chunk.row++;
        int64_t elements = fs_elements(fs_tensor(job, job->table.first_column, chunk.row));
        int64_t length = fs_chunk_length(elements);
        chunk.first = (chunk.index - job->first_chunk[chunk.row]) * length;
        chunk.end = fs_least(chunk.first + length, elements);
        run(job, &chunk);
    }
}

typedef struct {
    fs_task_fn *run;
    const void *work;
} region;

static void run_in_default_mode(void *work, int64_t task) {
    const region *r = work;
    fs_float_mode threads_mode = fs_swap_float_mode(FS_DEFAULT_FLOAT_MODE);
    r->run(r->work, task);
    fs_swap_float_mode(threads_mode);
}

void fs_run_tasks(const fs_job *job, int64_t tasks, fs_task_fn *run, const void *work) {
    region r = {run, work};
    if (job->threads < 2)
        for (int64_t task = 0; task < tasks; task++) run(work, task);
    else if (job->context->parallel_for)
        job->context->parallel_for(job->context->pool, tasks, run_in_default_mode, &r);
    else
        fs_pool_run(job->threads, tasks, run_in_default_mode, &r);
}

typedef struct {
    const fs_job *job;
    fs_chunk_fn *run;
    int64_t chunks_per_task;
} pass;

static void run_share_of_chunks(const void *work, int64_t task) {
    const pass *p = work;
    int64_t first = task * p->chunks_per_task;
    fs_run_chunks(p->job, first, fs_least(first + p->chunks_per_task, p->job->plan->chunks), p->run);
}

void fs_run_all_chunks(const fs_job *job, fs_chunk_fn *run) {
    const fs_plan *plan = job->plan;
    if (job->threads < 2) {
        fs_run_chunks(job, 0, plan->chunks, run);
        return;
    }
    int64_t task_elements = fs_least(plan->elements / job->threads / TASKS_PER_THREAD, MAX_TASK_ELEMENTS);
    pass p = {job, run, 1 + task_elements / (plan->elements / plan->chunks)};
    fs_run_tasks(job, (plan->chunks + p.chunks_per_task - 1) / p.chunks_per_task, run_share_of_chunks, &p);
}
