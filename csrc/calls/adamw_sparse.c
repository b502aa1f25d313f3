/* Steps with a sparse gradient, which is made dense one block at a time. */
#include "calls/adamw.h"

#include "runtime/layout.h"
#include "runtime/route.h"

fs_chunk fs_share_of_sparse_grad(const fs_job *job, const fs_chunk *chunk, const fusestep_tensor *grad) {
    const int64_t elements = fs_elements(grad), first_chunk = job->first_chunk[chunk->row];
    const int64_t groups = 1 + elements / FS_GROUP / (job->first_chunk[chunk->row + 1] - first_chunk);
    fs_chunk share = *chunk;
    share.first = fs_least((chunk->index - first_chunk) * groups * FS_GROUP, elements);
    share.end = fs_least(share.first + groups * FS_GROUP, elements);
    return share;
}

typedef struct {
    fs_producer producer;
    fs_slices values; /* if there are any */
    const int64_t *indices;
    int64_t count;
    int32_t dtype;
    fs_kernel *combine;
    fs_scaling scaling;
} dense_grad;

static int64_t first_at_least(const int64_t *sorted, int64_t count, int64_t index) {
    int64_t low = 0;
    for (int64_t high = count; low < high;) {
        int64_t middle = low + (high - low) / 2;
        if (sorted[middle] < index)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void fill(const fs_producer *self, int64_t first, int64_t length, char *buffer) {
    const dense_grad *grad = (const dense_grad *)self;
    const int item = fs_dtype_bytes(grad->dtype);
    memset(buffer, 0, (size_t)(length + FS_GROUP) * item);
    if (!grad->count) return;

    const int64_t width = grad->values.width, end = first + length;
    const int32_t dtype = grad->values.tensor->dtype;
    fs_combine_args how = {FUSESTEP_SCATTER_ADD, &grad->scaling};
    _Alignas(64) char term[FS_BLOCK_BYTES];
    for (int64_t k = first_at_least(grad->indices, grad->count, first / width);
         k < grad->count && grad->indices[k] * width < end; k++) {
        const int64_t start = grad->indices[k] * width, from = start > first ? start : first;
        const fs_span span = {
            .length = fs_least(start + width, end) - from,
            .arrays = {[FS_SUM] = {buffer + (from - first) * item, grad->dtype}, [FS_TERM] = {term, dtype}}};
        fs_transfer_slice(&grad->values, k, from - start, span.length, term, FS_READ);
        /* What the kernel adds past the slice is then zero. */
        memset(term + span.length * fs_dtype_bytes(dtype), 0, FS_GROUP * sizeof(double));
        grad->combine(&span, &how);
    }
}

void fs_update_sparse(const fs_job *job, const fs_chunk *chunk, const fs_operand *operands) {
    const fusestep_tensor *values = operands[FS_GRAD].tensor;
    const bool single = fs_row_is_single(job->args, chunk->row);
    const fusestep_tensor dense = {.dtype = single ? FUSESTEP_FLOAT32 : FUSESTEP_FLOAT64};
    fs_update_args args = job->decisions[chunk->row].update;
    dense_grad grad = {.producer = {fill},
                       .indices = fs_grad_indices(job->args, chunk->row),
                       .count = values->shape[0],
                       .dtype = dense.dtype,
                       .combine = fs_kernels_for(job, single)->combine,
                       .scaling = args.scaling};
    if (grad.count) grad.values = fs_slices_of(values);
    args.scaling = (fs_scaling){.multiplier = 1, .limit = INFINITY, .factor = 1};

    fs_operand with_dense_grad[FS_MAX_OPERANDS];
    memcpy(with_dense_grad, operands, sizeof with_dense_grad);
    with_dense_grad[FS_GRAD] = (fs_operand){&dense, FS_READ, &grad.producer};
    fs_update(job, chunk, with_dense_grad, &args, FS_C_ORDER);
}
