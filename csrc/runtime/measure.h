/* From lanes to chunks to tensors to the table: the one order in which squares are added up. */
#pragma once

#include "runtime/chunks.h"
#include "runtime/pass.h"

/* Sets the chunk's partial from the lanes that a kernel filled. */
void fs_finish_chunk(const fs_job *job, const fs_chunk *chunk, const fs_lanes *lanes);

/* A measure that `clamps` takes an fs_scaling, and applies it at the precision that `single` gives. */
static inline fs_pass fs_measure_pass(const fusestep_tensor *tensor, bool single, bool clamps) {
    return (fs_pass){FS_MEASURE, single, clamps, .count = 1, .operands = {{tensor, FS_READ}}};
}

/* Sets the chunk's partial by running an fs_measure_pass. `scaling` is for one that clamps, and else NULL. */
void fs_measure_chunk(const fs_job *job, const fs_chunk *chunk, const fs_pass *pass,
                      const fs_scaling *scaling);

/* The fs_pass_fn and the fs_chunk_fn that measure the first column as stored. */
fs_pass fs_first_column_measure(const fs_job *job, int64_t row);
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
