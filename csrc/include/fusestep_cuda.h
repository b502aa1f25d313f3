/* libfusestep_cuda: the calls of fusestep.h on an NVIDIA GPU.
 *
 *  - It exports the same names as libfusestep, so a program that wants both loads one with dlopen.
 *  - It has the norm, accumulation, the clips, casts and the step, with fusestep_workspace_bytes,
 *    fusestep_status_message and fusestep_version. Gathers, scatters, sparse gradients and
 *    fusestep_adamw_chunks are refused with FUSESTEP_BAD_VALUE.
 *  - A call checks its table, queues its work and returns without waiting. It may be captured in a graph.
 *  - Structs, shapes, strides and the context's workspace stay in host memory, and are not needed after the
 *    call. Data, counts, measures, the result and the scalars are in the device's.
 *  - Tables travel through pinned buffers, which the library owns and keeps.
 */
#ifndef FUSESTEP_CUDA_H
#define FUSESTEP_CUDA_H

#include "fusestep.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A FUSESTEP_HOST_ flag names scalars that lie in host memory, to be checked and copied during the call. */
enum fusestep_device_flags {
    FUSESTEP_HOST_RATES = 1,      /* every group's lr */
    FUSESTEP_HOST_MULTIPLIER = 2, /* grad_multiplier, scale or factor */
    FUSESTEP_HOST_KNOWN_NORM = 4,
    FUSESTEP_HOST_SKIP = 8,
    FUSESTEP_HOST_STEPS = 16, /* every row's count, which then does not advance */
    /* For a host that reads no result: a rate in device memory is used as it is, even if negative or NaN. */
    FUSESTEP_ANY_RATE = 32
};

/* What fusestep_context.device points to. The phases of a step share its workspace too. */
typedef struct fusestep_device {
    uint32_t size;
    int32_t ordinal;
    void *stream;    /* a cudaStream_t of that device; the call runs in the stream's context */
    void *workspace; /* device memory, aligned to 16 bytes, in use until the queued work is done */
    size_t workspace_bytes;
    uint32_t flags;
} fusestep_device;

/* A bad value in device memory is found too late for a status. The step is then skipped, with one of these in
 * its result's `skipped`. */
enum fusestep_late_fault {
    FUSESTEP_BAD_LR = 2,
    FUSESTEP_BAD_MULTIPLIER = 3,
    FUSESTEP_BAD_KNOWN_NORM = 4,
    FUSESTEP_BAD_STEPS = 5
};

/* As fusestep_workspace_bytes, for the device's workspace. It needs no driver. */
FUSESTEP_API size_t fusestep_device_workspace_bytes(const fusestep_tensor *tensors, int64_t count,
                                                    size_t stride);

/* FUSESTEP_NO_DEVICE if there is no driver, or no device of sm_75 or newer. `fault` is optional. */
FUSESTEP_API fusestep_status fusestep_device_count(int32_t *count, fusestep_fault *fault);

#ifdef __cplusplus
}
#endif

#endif
