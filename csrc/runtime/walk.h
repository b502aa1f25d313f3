/* Presents a chunk of any layout to a kernel as dense runs of whole groups. */
#pragma once

#include "runtime/chunks.h"

/* A job this long would push its own output out of the cache anyway. */
enum { FS_STREAM_ELEMENTS = 1 << 23 };

/* Elements staged at once: all operands together stay in the L1 cache. A buffer has a group to spare. */
enum { FS_BLOCK = 512, FS_BLOCK_BYTES = (FS_BLOCK + FS_GROUP) * sizeof(double) };

/* An operand that is not in memory, but made a block at a time. Embed it as a struct's first member. */
typedef struct fs_producer {
    void (*fill)(const struct fs_producer *self, int64_t first, int64_t length, char *buffer);
} fs_producer;

typedef struct {
    const fusestep_tensor *tensor; /* NULL if absent; with a producer, only its dtype counts */
    fs_access access;
    const fs_producer *producer; /* optional; needs FS_C_ORDER */
} fs_operand;

typedef enum { FS_MEMORY_ORDER /* of the first operand */, FS_C_ORDER } fs_order;

/* Padding is zero, and is not written. */
void fs_walk_ordered(const fs_job *job, const fs_chunk *chunk, const fs_operand *operands, int count,
                     fs_kernel *kernel, void *args, fs_order order);

static inline void fs_walk(const fs_job *job, const fs_chunk *chunk, const fs_operand *operands, int count,
                           fs_kernel *kernel, void *args) {
    fs_walk_ordered(job, chunk, operands, count, kernel, args, FS_MEMORY_ORDER);
}
