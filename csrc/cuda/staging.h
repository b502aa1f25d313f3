/* Pinned host buffers, from which a table can be copied to the device without waiting for it. */
#pragma once

#include <cuda_runtime_api.h>

#include "fusestep_cuda.h"
#include "runtime/job.h"

/* Notes a CUDA error in the fault. */
fusestep_status fs_check_cuda(fusestep_fault *fault, const char *call, cudaError_t error);

#define FS_CUDA(fault, function, ...) fs_check_cuda(fault, #function, function(__VA_ARGS__))

typedef struct fs_staging fs_staging;

/* A buffer that no queued copy and no graph reads. The context's device must be current. */
fusestep_status fs_claim_staging(const fusestep_context *context, size_t bytes, fs_staging **claimed);

char *fs_staging_memory(const fs_staging *staging);

/* Queues the copy and, even if that fails, gives up the claim. */
fusestep_status fs_upload(const fusestep_context *context, fs_staging *staging, void *to, size_t bytes);
