/* A fusestep_parallel_for over XLA's thread pool.
 *
 * The calling thread, often one of the pool's own, takes tasks beside its helpers until none is left, and
 * then waits only for those already running. Nothing waits for the pool's queue, so a pool that is busy,
 * or of one thread, cannot stall a call. */
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "hosts/xla/call.h"

enum { MAX_THREADS = 256 }; /* within the ABI's limit, and more than memory can feed */

/* On the heap, since a helper may start after the call has returned. */
typedef struct {
    void (*run)(void *work, int64_t task);
    void *work;
    int64_t tasks;
    _Atomic int64_t next_task, finished;
    _Atomic int holders;
} region;

static void drain(region *r) {
    for (int64_t task; (task = r->next_task++) < r->tasks; r->finished++) r->run(r->work, task);
}

static void release(region *r) {
    if (--r->holders == 0) free(r);
}

static void help(void *r) {
    drain(r);
    release(r);
}

static void on_xla_threads(void *pool, int64_t tasks, void (*run)(void *work, int64_t task), void *work) {
    const fs_xla_call *call = pool;
    const XLA_FFI_Api *api = call->frame->api;
    region *r = malloc(sizeof *r);
    if (!r) { /* The step may have been counted already, and must be finished. */
        drain(&(region){.run = run, .work = work, .tasks = tasks});
        return;
    }
    *r = (region){.run = run, .work = work, .tasks = tasks, .holders = 1};
    XLA_FFI_ThreadPool_Schedule_Args helper = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, NULL,
                                               call->frame->ctx, help, r};
    for (int threads = 1; threads < call->context.num_threads && threads < tasks; threads++) {
        r->holders++;
        if (fs_xla_failed(api, api->XLA_FFI_ThreadPool_Schedule(&helper))) r->holders--;
    }
    drain(r);
    while (r->finished < tasks) sched_yield();
    release(r);
}

static int64_t pool_size(const XLA_FFI_CallFrame *frame) {
    int64_t threads = 1;
    XLA_FFI_ThreadPool_NumThreads_Args query = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, NULL,
                                                frame->ctx, &threads};
    bool has_pool = !fs_xla_failed(frame->api, frame->api->XLA_FFI_ThreadPool_NumThreads(&query));
    return has_pool && threads > 1 ? threads : 1;
}

XLA_FFI_Error *fs_xla_launch(fs_xla_call *call, fs_xla_kernel *kernel) {
    int64_t threads = pool_size(call->frame);
    call->context.num_threads = threads < MAX_THREADS ? (int32_t)threads : MAX_THREADS;
    if (call->context.num_threads > 1) {
        call->context.parallel_for = on_xla_threads;
        call->context.pool = call;
    }
    return fs_xla_error(call, kernel(call));
}
