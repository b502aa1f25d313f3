/* Streams, events and graphs. They keep CUDA's rules on what may be called during a capture. */
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "contexts.h"
#include "controls.h"
#include "cuda/work.h"
#include "cuda_runtime.h"
#include "simd/float_mode.h"

using operations = std::vector<std::function<void()>>;

struct emulated_event {
    unsigned long long context = current_context()->id;
    bool done = true;
};

struct emulated_owner {
    void *object;
    void (*destroy)(void *);
};

struct emulated_graph {
    operations nodes;
    std::vector<cudaUserObject_t> owned;
};

static std::recursive_mutex lock;
static std::map<void *, operations> queues;
static std::map<void *, cudaGraph_t> captures;
static std::map<std::string, int64_t> calls;
static std::map<const void *, unsigned long long> pinned_in; /* from an allocation to its context */
static std::set<std::string> failing;
static std::set<const void *> loaded;
static int launch_ordinal, capabilities[] = {90, 90};
static size_t room_for_kernels = SIZE_MAX;
static thread_local cudaStreamCaptureMode capture_mode;

#define LOCKED const std::lock_guard<std::recursive_mutex> held(lock)
#define MAY_FAIL_WITH(error)                                                                                 \
    LOCKED;                                                                                                  \
    calls[__func__]++;                                                                                       \
    if (failing.erase(__func__)) return error

static bool capture_forbids() { return !captures.empty() && capture_mode != cudaStreamCaptureModeRelaxed; }

static cudaError_t enqueue(void *stream, std::function<void()> operation) {
    (captures.count(stream) ? captures[stream]->nodes : queues[stream]).push_back(operation);
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "emulated error";
}

cudaError_t cudaGetDeviceCount(int *count) {
    MAY_FAIL_WITH(cudaErrorInsufficientDriver);
    *count = 2;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, int attribute, int ordinal) {
    MAY_FAIL_WITH(cudaErrorInvalidValue);
    *value = attribute == cudaDevAttrComputeCapabilityMajor ? capabilities[ordinal] / 10
                                                            : capabilities[ordinal] % 10;
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    std::swap(*mode, capture_mode);
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status, void *,
                                     cudaGraph_t *graph, void *, void *, void *) {
    MAY_FAIL_WITH(cudaErrorInvalidValue);
    *status = captures.count(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    if (captures.count(stream)) *graph = captures[stream];
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) {
    MAY_FAIL_WITH(cudaErrorMemoryAllocation);
    if (capture_forbids()) return cudaErrorStreamCaptureUnsupported;
    *memory = memset(malloc(bytes), 0xFF, bytes);
    pinned_in[*memory] = current_context()->id;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    MAY_FAIL_WITH(cudaErrorMemoryAllocation);
    *event = new emulated_event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    MAY_FAIL_WITH(cudaErrorInvalidValue);
    if (event->context != context_of(stream)->id) return cudaErrorInvalidResourceHandle;
    event->done = false;
    return enqueue(stream, [=] { event->done = true; });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    MAY_FAIL_WITH(cudaErrorInvalidValue);
    if (capture_forbids()) return cudaErrorStreamCaptureUnsupported;
    if (!is_alive(event->context)) abort(); /* as the driver may, on a handle that it has freed */
    return event->done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, int, cudaStream_t stream) {
    MAY_FAIL_WITH(cudaErrorInvalidValue);
    if (!is_alive(std::prev(pinned_in.upper_bound(from))->second)) abort();
    return enqueue(stream, [=] { memcpy(to, from, bytes); });
}

/* At its first use, as CUDA does. */
static cudaError_t load(const void *kernel) {
    if (!loaded.count(kernel) && loaded.size() >= room_for_kernels) return cudaErrorMemoryAllocation;
    loaded.insert(kernel);
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *, const void *kernel) {
    LOCKED;
    return load(kernel);
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t,
                             cudaStream_t stream) {
    MAY_FAIL_WITH(cudaErrorLaunchFailure);
    if (grid.x == 0 || grid.x > INT32_MAX) return cudaErrorInvalidConfiguration;
    if (cudaError_t error = load(kernel)) return error;
    if (context_of(stream) != current_context()) return cudaErrorInvalidResourceHandle;
    launch_ordinal = current_context()->ordinal;
    struct launch {
        void (*kernel)(fs_work);
        fs_work work;
    } launched = {(void (*)(fs_work))kernel, *(const fs_work *)arguments[0]};
    return enqueue(stream, [=]() mutable {
        const fs_float_mode hosts_mode = fs_swap_float_mode(FS_DEFAULT_FLOAT_MODE);
        /* Backwards, since nothing may rely on the order of blocks. */
        for (blockIdx.x = grid.x; blockIdx.x-- > 0;)
            run_block([](void *l) { ((launch *)l)->kernel(((launch *)l)->work); }, &launched, block.x);
        fs_swap_float_mode(hosts_mode);
    });
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t *owner, void *object, void (*destroy)(void *), unsigned,
                                 unsigned) {
    MAY_FAIL_WITH(cudaErrorMemoryAllocation);
    *owner = new emulated_owner{object, destroy};
    return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t owner, unsigned) {
    owner->destroy(owner->object);
    delete owner;
    return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t owner, unsigned, unsigned) {
    MAY_FAIL_WITH(cudaErrorMemoryAllocation);
    graph->owned.push_back(owner);
    return cudaSuccess;
}

void emulator_wait(void *stream) {
    LOCKED;
    for (auto &operation : queues[stream]) operation();
    queues.erase(stream);
}

void emulator_queue(void (*operation)(void), void *stream) {
    LOCKED;
    enqueue(stream, operation);
}

void emulator_begin_capture(void *stream) {
    LOCKED;
    captures[stream] = new emulated_graph;
}

void *emulator_end_capture(void *stream) {
    LOCKED;
    return captures.extract(stream).mapped();
}

void emulator_replay(void *graph, void *stream) {
    LOCKED;
    for (auto &node : ((cudaGraph_t)graph)->nodes) enqueue(stream, node);
}

void emulator_destroy_graph(void *graph) {
    LOCKED;
    for (cudaUserObject_t owner : ((cudaGraph_t)graph)->owned) cudaUserObjectRelease(owner, 1);
    delete (cudaGraph_t)graph;
}

int64_t emulator_calls(const char *function) {
    LOCKED;
    return calls[function];
}

void emulator_fail(const char *function) {
    LOCKED;
    failing.insert(function);
}

void emulator_set_room_for_kernels(size_t count) { room_for_kernels = count; }
void emulator_set_capability(int ordinal, int capability) { capabilities[ordinal] = capability; }

int emulator_launch_ordinal(void) { return launch_ordinal; }
