#include "calls/step_sparse.h"

fs_chunk fs_share_of_sparse_grad(const fs_job *job, const fs_chunk *chunk, const fusestep_tensor *grad) {
    const int64_t elements = fs_elements(grad), first_chunk = job->first_chunk[chunk->row];
    const int64_t blocks = 1 + elements / FS_BLOCK / (job->first_chunk[chunk->row + 1] - first_chunk);
    fs_chunk share = *chunk;
    share.first = fs_least((chunk->index - first_chunk) * blocks * FS_BLOCK, elements);
    share.end = fs_least(share.first + blocks * FS_BLOCK, elements);
    return share;
}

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
    const fs_dense_grad *grad = (const fs_dense_grad *)self;
    const int item = fs_dtype_bytes(grad->dtype);
    memset(buffer, 0, (size_t)(length + FS_BLOCK) * item);
    if (!grad->count) return;

    const int64_t width = grad->values.width, end = first + length;
    const int32_t dtype = grad->values.tensor->dtype;
    fs_combine_args how = {FUSESTEP_SCATTER_ADD, &grad->scaling};
    _Alignas(64) char term[FS_STAGE_BYTES];
    for (int64_t k = first_at_least(grad->indices, grad->count, first / width);
         k < grad->count && grad->indices[k] * width < end; k++) {
        const int64_t start = grad->indices[k] * width, from = start > first ? start : first;
        const fs_span span = {
            .length = fs_least(start + width, end) - from,
            .arrays = {[FS_SUM] = {buffer + (from - first) * item, grad->dtype}, [FS_TERM] = {term, dtype}}};
        fs_transfer_slice(&grad->values, k, from - start, span.length, term, FS_READ);
        /* What the kernel adds past the slice is then zero. */
        memset(term + span.length * fs_dtype_bytes(dtype), 0, FS_BLOCK * sizeof(double));
        grad->combine(&span, &how);
    }
}

fs_pass fs_densifying_pass(const fs_job *job, int64_t row) {
    static const fusestep_tensor buffers[] = {{.dtype = FUSESTEP_FLOAT64}, {.dtype = FUSESTEP_FLOAT32}};
    if (!fs_grad_indices(job->args, row)) return (fs_pass){0};
    const bool single = fs_row_is_single(job->args, row);
    return (fs_pass){
        FS_COMBINE, single, FS_ADD_CLIPPED, .count = 2,
        .operands = {[FS_SUM] = {&buffers[single]}, [FS_TERM] = {fs_operand_of(job, FS_GRAD, row)}}};
}

fs_dense_grad fs_densify(const fs_job *job, int64_t row) {
    const fs_pass pass = fs_densifying_pass(job, row);
    const fusestep_tensor *values = pass.operands[FS_TERM].tensor;
    fs_dense_grad grad = {.producer = {fill},
                          .indices = fs_grad_indices(job->args, row),
                          .count = values->shape[0],
                          .dtype = pass.operands[FS_SUM].tensor->dtype,
                          .combine = fs_kernel_of(job, &pass),
                          .scaling = job->decisions[row].update.scaling};
    if (grad.count) grad.values = fs_slices_of(values);
    return grad;
}
