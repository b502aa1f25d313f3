#include "cuda/staging.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "runtime/validate.h"

/* Pinning is slow and may hold up the device. So the first call pins for as many more as a training loop gets
 * ahead by, unless they are large. */
enum { SMALLEST_BUFFER = 1 << 14, BUFFERS_AT_ONCE = 16, BYTES_AT_ONCE = 1 << 23 };

typedef enum { IDLE, CLAIMED, QUEUED } staging_state;

struct fs_staging {
    TAILQ_ENTRY(fs_staging) link;
    _Atomic staging_state state; /* a graph's buffer stays CLAIMED for as long as the graph lives */
    char *memory;
    size_t bytes;
    /* The memory and the event die with this context, and an event serves only that context's streams. */
    unsigned long long cuda_context;
    cudaStream_t stream; /* of the last copy */
    cudaEvent_t copied;  /* made at the first */
    cudaGraph_t graph;   /* being captured, if any */
};

/* Least recently claimed first. Buffers are never freed, since that would wait for the device; their number
 * follows the calls that were ever in flight at once, which the driver's queue bounds. */
static TAILQ_HEAD(, fs_staging) pool = TAILQ_HEAD_INITIALIZER(pool);
static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;

/* Prefers a buffer whose copy is done. That leaves the idle buffers for captures, which may query nothing. */
static fs_staging *take_from_pool(cudaStream_t stream, unsigned long long cuda_context, size_t bytes,
                                  bool may_query) {
    fs_staging *staging, *taken = NULL;
    pthread_mutex_lock(&pool_lock);
    TAILQ_FOREACH(staging, &pool, link) {
        if (staging->bytes != bytes || staging->cuda_context != cuda_context) continue;
        staging_state state = staging->state;
        if (state == IDLE) taken = staging;
        if (state != QUEUED || !may_query) continue;
        if (cudaEventQuery(staging->copied) == cudaSuccess) {
            taken = staging;
            break;
        }
        /* The stream's later copies cannot be done either. */
        may_query = staging->stream != stream;
    }
    if (taken) {
        taken->state = CLAIMED;
        TAILQ_REMOVE(&pool, taken, link);
        TAILQ_INSERT_TAIL(&pool, taken, link);
    }
    pthread_mutex_unlock(&pool_lock);
    return taken;
}

static fusestep_status add_to_pool(const fusestep_context *context, unsigned long long cuda_context,
                                   size_t bytes) {
    size_t count = BUFFERS_AT_ONCE;
    while (count > 1 && count * bytes > BYTES_AT_ONCE) count /= 2;
    fs_staging *added = malloc(count * sizeof *added);
    if (!added) return fs_check_cuda(context->fault, "malloc", cudaErrorMemoryAllocation);
    void *memory;
    fusestep_status status =
        FS_CUDA(context->fault, cudaHostAlloc, &memory, count * bytes, cudaHostAllocDefault);
    if (status) {
        free(added);
        return status;
    }
    pthread_mutex_lock(&pool_lock);
    for (size_t i = 0; i < count; i++) {
        added[i] = (fs_staging){.state = IDLE,
                                .memory = (char *)memory + i * bytes,
                                .bytes = bytes,
                                .cuda_context = cuda_context};
        TAILQ_INSERT_TAIL(&pool, &added[i], link);
    }
    pthread_mutex_unlock(&pool_lock);
    return FUSESTEP_OK;
}

static fusestep_status find_graph(const fusestep_context *context, cudaGraph_t *graph) {
    enum cudaStreamCaptureStatus capture;
#if CUDART_VERSION >= 13000
#define DEPENDENCIES NULL, NULL, NULL
#else
#define DEPENDENCIES NULL, NULL
#endif
    FS_TRY(FS_CUDA(context->fault, cudaStreamGetCaptureInfo, context->device->stream, &capture, NULL, graph,
                   DEPENDENCIES));
    if (capture != cudaStreamCaptureStatusActive) *graph = NULL;
    return FUSESTEP_OK;
}

fusestep_status fs_claim_staging(const fusestep_context *context, unsigned long long cuda_context,
                                 size_t bytes, fs_staging **claimed) {
    cudaGraph_t graph;
    FS_TRY(find_graph(context, &graph));
    size_t rounded = SMALLEST_BUFFER;
    while (rounded < bytes) rounded *= 2;
    while (!(*claimed = take_from_pool(context->device->stream, cuda_context, rounded, !graph)))
        FS_TRY(add_to_pool(context, cuda_context, rounded));
    (*claimed)->graph = graph;
    return FUSESTEP_OK;
}

char *fs_staging_memory(const fs_staging *staging) { return staging->memory; }

static void release(void *staging) { ((fs_staging *)staging)->state = IDLE; }

/* Every replay reads the buffer again. CUDA calls `release` once the graph, and all that was instantiated
 * from it, is destroyed and done. */
static fusestep_status give_to_graph(fusestep_fault *fault, fs_staging *staging) {
    cudaUserObject_t owner;
    fusestep_status status =
        FS_CUDA(fault, cudaUserObjectCreate, &owner, staging, release, 1, cudaUserObjectNoDestructorSync);
    if (status)
        release(staging);
    else if ((status = FS_CUDA(fault, cudaGraphRetainUserObject, staging->graph, owner, 1,
                               cudaGraphUserObjectMove)))
        cudaUserObjectRelease(owner, 1);
    return status;
}

fusestep_status fs_upload(const fusestep_context *context, fs_staging *staging, void *to, size_t bytes) {
    fusestep_fault *fault = context->fault;
    cudaStream_t stream = context->device->stream;
    const bool captured = staging->graph;
    if (captured) FS_TRY(give_to_graph(fault, staging));
    fusestep_status status = FUSESTEP_OK;
    if (!captured && !staging->copied)
        status = FS_CUDA(fault, cudaEventCreateWithFlags, &staging->copied, cudaEventDisableTiming);
    if (!status)
        status = FS_CUDA(fault, cudaMemcpyAsync, to, staging->memory, bytes, cudaMemcpyHostToDevice, stream);
    if (captured) return status;
    if (status) {
        release(staging);
        return status;
    }
    /* Without the event nothing would say when the copy is done, so the buffer then stays claimed. */
    FS_TRY(FS_CUDA(fault, cudaEventRecord, staging->copied, stream));
    staging->stream = stream;
    staging->state = QUEUED;
    return FUSESTEP_OK;
}
