/* From lanes to chunks to tensors to the table: the one order in which squares are added up. */
#pragma once

#include "runtime/chunks.h"

/* Sets the chunk's partial from the lanes that a kernel filled. */
void fs_finish_chunk(const fs_job *job, const fs_chunk *chunk, fs_lanes *lanes);

/* Sets the chunk's partial by reading `tensor`. `scaling` is optional, and applied at that precision. */
void fs_measure_chunk(const fs_job *job, const fs_chunk *chunk, const fusestep_tensor *tensor,
                      const fs_scaling *scaling, bool single);

/* An fs_chunk_fn that measures the first column as stored. */
void fs_measure_first_column(const fs_job *job, const fs_chunk *chunk);

/* Sets a row of job->sum_squares and job->largest from its partials. */
void fs_collect_row(const fs_job *job, int64_t row);

/* Collects all rows and returns their norm. */
double fs_collect_all(const fs_job *job);

/* Redirects job->sum_squares and job->largest to the caller's arrays, where given. */
static inline void fs_measure_into(fs_job *job, double *sum_squares, double *largest) {
    if (sum_squares) job->sum_squares = sum_squares;
    if (largest) job->largest = largest;
}
