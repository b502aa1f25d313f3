/* Pinned host buffers, from which a table can be copied to the device without waiting for it. */
#pragma once

#include "cuda/driver.h"

typedef struct fs_staging fs_staging;

/* A buffer that no queued copy and no graph reads. `cuda_context` is the id of the current CUDA context. */
fusestep_status fs_claim_staging(const fusestep_context *context, unsigned long long cuda_context,
                                 size_t bytes, fs_staging **claimed);

char *fs_staging_memory(const fs_staging *staging);

/* Queues the copy and, even if that fails, gives up the claim. */
fusestep_status fs_upload(const fusestep_context *context, fs_staging *staging, void *to, size_t bytes);
