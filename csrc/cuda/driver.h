/* CUDA's errors, and the context in which a call is queued. */
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "fusestep_cuda.h"

/* Notes a CUDA error in the fault. */
fusestep_status fs_check_cuda(fusestep_fault *fault, const char *call, cudaError_t error);

#define FS_CUDA(fault, function, ...) fs_check_cuda(fault, #function, function(__VA_ARGS__))

typedef struct {
    CUcontext callers;     /* NULL if the thread had none */
    unsigned long long id; /* of the entered context; a device that was reset has a new one */
} fs_context_switch;

/* Makes the context of the call's stream current. On failure the caller's context stays current. */
fusestep_status fs_enter_stream_context(const fusestep_context *call, fs_context_switch *entered);

/* Unlike cudaSetDevice, this starts no context, which takes about 500 MB, on a device that had none. */
void fs_restore_context(const fs_context_switch *entered);
