/* Contexts: a primary one for each of two devices, and any that a test adds. */
#include "contexts.h"

#include <deque>
#include <map>
#include <mutex>
#include <string>

#include "controls.h"

static std::mutex lock;
static std::deque<emulated_context> contexts = {{0, 0}, {1, 0}};
static std::map<void *, CUcontext> owners; /* of streams; the others are device 0's */
static unsigned long long last_id;
static thread_local CUcontext current;

#define LOCKED const std::lock_guard<std::mutex> held(lock)

static CUcontext started(CUcontext context) {
    if (!context->id) context->id = ++last_id;
    return context;
}

CUcontext current_context() {
    LOCKED;
    return current = started(current ? current : &contexts[0]);
}

CUcontext context_of(cudaStream_t stream) {
    if (!stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread) return current_context();
    LOCKED;
    return started(owners.count(stream) ? owners[stream] : &contexts[0]);
}

bool is_alive(unsigned long long id) {
    LOCKED;
    for (const emulated_context &context : contexts)
        if (context.id == id) return true;
    return false;
}

cudaError_t cudaSetDevice(int ordinal) {
    if (ordinal > 1) return cudaErrorInvalidDevice;
    LOCKED;
    current = started(&contexts[ordinal]);
    return cudaSuccess;
}

cudaError_t cuCtxGetCurrent(CUcontext *context) { return *context = current, cudaSuccess; }
cudaError_t cuCtxSetCurrent(CUcontext context) { return current = context, cudaSuccess; }
cudaError_t cuCtxGetDevice(CUdevice *ordinal) { return *ordinal = current->ordinal, cudaSuccess; }
cudaError_t cuCtxGetId(CUcontext, unsigned long long *id) { return *id = current->id, cudaSuccess; }
cudaError_t cuStreamGetCtx(cudaStream_t stream, CUcontext *context) {
    return *context = context_of(stream), cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, int, void *) {
#define NAMED(name)                                                                                          \
    {                                                                                                        \
        #name, (void *)name                                                                                  \
    }
    static const std::map<std::string, void *> functions = {NAMED(cuCtxGetCurrent), NAMED(cuCtxSetCurrent),
                                                            NAMED(cuCtxGetDevice), NAMED(cuCtxGetId),
                                                            NAMED(cuStreamGetCtx)};
    *function = functions.at(name);
    return cudaSuccess;
}

void emulator_place_stream(void *stream, int ordinal, bool in_a_new_context) {
    LOCKED;
    owners[stream] =
        started(in_a_new_context ? &contexts.emplace_back(emulated_context{ordinal, 0}) : &contexts[ordinal]);
}

void emulator_reset_device(int ordinal) {
    LOCKED;
    contexts[ordinal].id = ++last_id;
}

bool emulator_has_started(int ordinal) { return contexts[ordinal].id; }
int emulator_current_ordinal(void) { return current ? current->ordinal : -1; }
