/* What a step does differently for a row whose gradient is sparse. */
#pragma once

#include "calls/slice_sums.h"
#include "calls/step.h"

/* Gives a chunk its share of the sparse gradient to measure. */
fs_chunk fs_share_of_sparse_grad(const fs_job *job, const fs_chunk *chunk, const fusestep_tensor *grad);

/* The plan cuts its chunks from the parameters. After the checks, this leaves each lazy row only as many
 * chunks as its gradient needs, so that the step's cost and its threads do not follow the size of the table.
 */
fusestep_status fs_shorten_lazy_rows(fs_job *job);

/* The whole slices of a lazy row's parameter that belong to a chunk. Each chunk gets about as many listed
 * slices as the others, and together they cover the parameter. */
fs_chunk fs_lazy_share(const fs_job *job, const fs_chunk *chunk);

/* fs_walk for an update, over only the listed slices of an fs_lazy_share.
 * The producer of the pass's FS_GRAD operand must be an fs_dense_grad. */
void fs_walk_listed_slices(const fs_job *job, const fs_chunk *share, const fs_pass *pass, void *args);
