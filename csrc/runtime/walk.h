/* Presents a chunk of any layout to a kernel as dense runs of whole groups. */
#pragma once

#include "runtime/chunks.h"

/* A job this long would push its own output out of the cache anyway. */
enum { FS_STREAM_ELEMENTS = 1 << 23 };

typedef struct {
    const fusestep_tensor *tensor; /* NULL if absent */
    fs_access access;
} fs_operand;

/* Elements are visited in the memory order of the first operand. Padding is zero, and is not written. */
void fs_walk(const fs_job *job, const fs_chunk *chunk, const fs_operand *operands, int count,
             fs_kernel *kernel, void *args);
