#include "runtime/measure.h"

#include <string.h>

#include "runtime/walk.h"

void fs_finish_chunk(const fs_job *job, const fs_chunk *chunk, const fs_lanes *lanes) {
    /* Unrolled on a copy, the tree of sums stays in registers, which matters to short tensors. */
    double sums[FS_BLOCK];
    memcpy(sums, lanes->squares, sizeof sums);
#pragma GCC unroll 5
    for (int width = FS_BLOCK / 2; width > 0; width /= 2)
#pragma GCC unroll 16
        for (int lane = 0; lane < width; lane++) sums[lane] += sums[lane + width];
    const double sum = sums[0];
    job->partials[chunk->index] = (fs_measure){sum, isnan(sum) ? INFINITY : lanes->largest};
}

void fs_measure_chunk(const fs_job *job, const fs_chunk *chunk, const fs_pass *pass,
                      const fs_scaling *scaling) {
    fs_measure_args args = {.scaling = scaling};
    fs_walk(job, chunk, pass, &args);
    fs_finish_chunk(job, chunk, &args.lanes);
}

fs_pass fs_first_column_measure(const fs_job *job, int64_t row) {
    const fusestep_tensor *tensor = fs_tensor(job, job->table.first_column, row);
    return fs_measure_pass(tensor, fs_is_single(tensor), false);
}

void fs_measure_first_column(const fs_job *job, const fs_chunk *chunk) {
    const fs_pass pass = fs_first_column_measure(job, chunk->row);
    fs_measure_chunk(job, chunk, &pass, NULL);
}

void fs_collect_row(const fs_job *job, int64_t row) {
    fs_measure total = {0, 0};
    for (int64_t chunk = job->first_chunk[row]; chunk < job->first_chunk[row + 1]; chunk++) {
        total.sum_squares += job->partials[chunk].sum_squares;
        if (job->partials[chunk].largest > total.largest) total.largest = job->partials[chunk].largest;
    }
    job->sum_squares[row] = total.sum_squares;
    job->largest[row] = total.largest;
}

double fs_collect_all(const fs_job *job) {
    double sum_squares = 0;
    for (int64_t row = 0; row < job->table.count; row++) {
        fs_collect_row(job, row);
        sum_squares += job->sum_squares[row];
    }
    return sqrt(sum_squares);
}
