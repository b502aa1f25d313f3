/* Cuts a table into chunks and runs them. A tensor's chunks depend on its length alone, which is why a
 * norm does not depend on the threads. */
#pragma once

#include "runtime/job.h"

enum {
    FS_MIN_CHUNK = 1 << 16, /* elements */
    FS_MAX_CHUNKS = 1 << 10 /* in a tensor, so that the workspace does not grow with its size */
};

static inline int64_t fs_chunk_length(int64_t elements) {
    const int64_t unit = (int64_t)FS_MIN_CHUNK * FS_MAX_CHUNKS;
    return elements <= unit ? FS_MIN_CHUNK : (elements + unit - 1) / unit * FS_MIN_CHUNK;
}

static inline int64_t fs_chunks_in(int64_t elements) {
    if (elements <= FS_MIN_CHUNK) return elements > 0;
    return (elements + fs_chunk_length(elements) - 1) / fs_chunk_length(elements);
}

typedef struct {
    int64_t index; /* in the table */
    int64_t row;
    int64_t first, end; /* elements, in the order of the walk */
} fs_chunk;

typedef void fs_chunk_fn(const fs_job *job, const fs_chunk *chunk);

/* Sets job->threads and starts them, so that a refusal comes before anything is written. */
fusestep_status fs_reserve_threads(fs_job *job);

/* Runs chunks [first, end) on this thread. */
void fs_run_chunks(const fs_job *job, int64_t first, int64_t end, fs_chunk_fn *run);

/* Runs all chunks in one parallel region, after fs_reserve_threads. */
void fs_run_all_chunks(const fs_job *job, fs_chunk_fn *run);

/* Runs work that chunks cannot divide in one parallel region, after fs_reserve_threads. */
typedef void fs_task_fn(const void *work, int64_t task);
void fs_run_tasks(const fs_job *job, int64_t tasks, fs_task_fn *run, const void *work);
