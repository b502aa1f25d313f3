/* Steps with a sparse gradient, which is made dense one stage at a time. */
#pragma once

#include "calls/step.h"
#include "runtime/route.h"

/* Chunks are cut from the parameter. This gives a chunk its share of the sparse gradient to measure. */
fs_chunk fs_share_of_sparse_grad(const fs_job *job, const fs_chunk *chunk, const fusestep_tensor *grad);

/* The pass that adds a sparse gradient's clipped slices to a dense buffer, which is its FS_SUM operand. */
fs_pass fs_densifying_pass(const fs_job *job, int64_t row);

/* The producer of a row's dense, clipped gradient. */
typedef struct {
    fs_producer producer;
    fs_slices values; /* unset if `count` is 0 */
    const int64_t *indices;
    int64_t count;
    int32_t dtype;
    fs_kernel *combine;
    fs_scaling scaling;
} fs_dense_grad;

fs_dense_grad fs_densify(const fs_job *job, int64_t row);
