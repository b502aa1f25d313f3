/* Presents a chunk of any layout to a kernel as dense runs of whole blocks. */
#pragma once

#include "runtime/chunks.h"
#include "runtime/pass.h"

/* A job this long would push its own output out of the cache anyway. */
enum { FS_STREAM_ELEMENTS = 1 << 23 };

/* A stage is the elements that go through the buffers at once: few enough that all operands together stay in
 * the L1 cache. A buffer has a block to spare. */
enum { FS_STAGE = 512, FS_STAGE_BYTES = (FS_STAGE + FS_BLOCK) * sizeof(double) };

/* Runs the pass's kernel, if the pass has work. A last partial block is padded with zeros in a buffer. */
void fs_walk(const fs_job *job, const fs_chunk *chunk, const fs_pass *pass, void *args);

/* fs_walk for a pass that runs on all of its row's chunks, and may take the elements in any order. Where an
 * operand is transposed, each chunk then stands for a share of the row's tiles, and the call returns true. */
bool fs_walk_in_tiles(const fs_job *job, const fs_chunk *chunk, const fs_pass *pass, void *args);

static inline void fs_zero_chunk(const fs_job *job, const fs_chunk *chunk, const fusestep_tensor *tensor) {
    fs_walk(job, chunk, &(fs_pass){FS_ZERO, .count = 1, .operands = {{tensor, FS_WRITE}}}, NULL);
}
