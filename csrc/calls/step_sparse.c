#include "calls/step_sparse.h"

static int64_t chunks_of_row(const fs_job *job, int64_t row) {
    return job->first_chunk[row + 1] - job->first_chunk[row];
}

fs_chunk fs_share_of_sparse_grad(const fs_job *job, const fs_chunk *chunk, const fusestep_tensor *grad) {
    const int64_t elements = fs_elements(grad), chunks = chunks_of_row(job, chunk->row);
    /* The gradient is cut as fusestep_norm would cut it, unless its repeats make it too long for that. */
    const int64_t length = fs_chunks_in(elements) <= chunks ? fs_chunk_length(elements)
                                                            : (1 + elements / FS_BLOCK / chunks) * FS_BLOCK;
    fs_chunk share = *chunk;
    share.first = fs_least((chunk->index - job->first_chunk[chunk->row]) * length, elements);
    share.end = fs_least(share.first + length, elements);
    return share;
}

/* An element in a slice that is looked up takes about as long as this many in a dense run. */
enum { LISTED_ELEMENT_COST = 6 };

fusestep_status fs_shorten_lazy_rows(fs_job *job) {
    const fs_step_args *args = job->args;
    if (!args->grad_indices) return FUSESTEP_OK;
    job->plan->elements = 0;
    for (int64_t row = 0; row < args->count; row++) {
        int64_t elements = fs_elements(fs_operand_of(job, FS_PARAM, row)), chunks = fs_chunks_in(elements);
        if (fs_row_is_lazy(args, row)) {
            /* A gradient with no slices keeps one chunk, which copies the parameter out if that is asked. */
            const int64_t listed = fs_elements(fs_operand_of(job, FS_GRAD, row)),
                          work = listed ? listed * LISTED_ELEMENT_COST : 1;
            elements = fs_least(elements, work);
            /* Past FS_MAX_CHUNKS the chunks grow longer, and their number may fall. */
            if (work < (int64_t)FS_MIN_CHUNK * FS_MAX_CHUNKS) chunks = fs_least(chunks, fs_chunks_in(work));
        }
        job->first_chunk[row + 1] = job->first_chunk[row] + chunks;
        job->plan->elements += elements;
    }
    return fs_recount_chunks(job);
}

fs_chunk fs_lazy_share(const fs_job *job, const fs_chunk *chunk) {
    const fusestep_tensor *param = fs_operand_of(job, FS_PARAM, chunk->row);
    const int64_t *indices = fs_grad_indices(job->args, chunk->row);
    const int64_t count = fs_operand_of(job, FS_GRAD, chunk->row)->shape[0];
    const int64_t elements = fs_elements(param), width = elements / param->shape[0];
    const int64_t place = chunk->index - job->first_chunk[chunk->row],
                  chunks = chunks_of_row(job, chunk->row);
    fs_chunk share = *chunk;
    share.first = place == 0 ? 0 : indices[count * place / chunks] * width;
    share.end = place + 1 == chunks ? elements : indices[count * (place + 1) / chunks] * width;
    return share;
}

/* The operands of a lazy update. A copy out covers every slice, and so is left to a pass of its own. */
enum { OPERANDS = FS_CAST_OUT };
_Static_assert(FS_CAST_OUT + 1 == FS_MAX_OPERANDS, "the copy out is the last operand");

/* Listed slices are gathered into a stage, updated there and put back. Updating them in place would take a
 * call of the kernel for each, and the kernel's own prefetches would fetch slices that are not listed. */
typedef struct {
    const fs_dense_grad *grad;
    fs_kernel *kernel;
    void *args;
    const fs_compact_args *compact; /* `args`, if the state is compact */
    int count;                      /* of the arrays that are gathered: the parameter and its state */
    struct {
        fs_slices slices;
        char *buffer;
    } arrays[OPERANDS - 1];
    fs_span span;
} lazy_walk;

FS_INLINE void prefetch_slice(const lazy_walk *w, int64_t index) {
    const int64_t width = w->arrays[0].slices.width;
    for (int i = 0; i < w->count; i++) fs_prefetch_slice(&w->arrays[i].slices, index, 0, width);
    for (int i = FS_SLOT; w->compact && i < FS_SLOT + FS_MAX_SLOTS; i++)
        if (w->compact->scales[i]) __builtin_prefetch(w->compact->scales[i] + index * width / FS_BLOCK);
}

FS_INLINE void move_runs(const lazy_walk *w, const int64_t *starts, int64_t runs, int64_t at, int64_t length,
                         fs_access access) {
    for (int i = 0; i < w->count; i++) {
        const fs_slices *slices = &w->arrays[i].slices;
        const int item = fs_dtype_bytes(slices->tensor->dtype);
        char *buffer = w->arrays[i].buffer;
        for (int64_t r = 0; r < runs; r++, buffer += length * item)
            fs_transfer_slice(slices, w->grad->indices[starts[r]], at, length, buffer, access);
        if (access == FS_READ) memset(buffer, 0, (size_t)(w->span.length - runs * length) * item);
    }
}

static void update_runs(lazy_walk *w, const int64_t *starts, int64_t runs) {
    const int64_t width = w->arrays[0].slices.width;
    for (int64_t at = 0; at < width; at += FS_STAGE) {
        const int64_t length = fs_least(width - at, FS_STAGE);
        w->span.first = w->grad->indices[starts[0]] * width + at;
        w->span.length = (runs * length + FS_BLOCK - 1) / FS_BLOCK * FS_BLOCK;
        fs_sum_runs(&w->grad->adder, starts, runs, at, length, w->span.arrays[FS_GRAD].data);
        move_runs(w, starts, runs, at, length, FS_READ);
        w->kernel(&w->span, w->args);
        move_runs(w, starts, runs, at, length, FS_WRITE);
    }
}

void fs_walk_listed_slices(const fs_job *job, const fs_chunk *share, const fs_pass *pass, void *args) {
    _Alignas(64) char buffers[OPERANDS][FS_STAGE_BYTES];
    lazy_walk w; /* not zeroed: the routes are large */
    w.grad = (const fs_dense_grad *)pass->operands[FS_GRAD].producer;
    w.kernel = fs_kernel_of(job, pass);
    w.args = args;
    w.compact = pass->kind == FS_UPDATE_COMPACT ? args : NULL;
    w.count = 0;
    w.span = (fs_span){0};
    for (int i = 0; i < OPERANDS; i++) {
        const fusestep_tensor *tensor = pass->operands[i].tensor;
        if (!tensor) continue;
        w.span.arrays[i] = (fs_array){buffers[i], tensor->dtype};
        if (i == FS_GRAD) continue;
        w.arrays[w.count].slices = fs_slices_of(tensor);
        w.arrays[w.count++].buffer = buffers[i];
    }

    const int64_t *indices = w.grad->indices, width = w.arrays[0].slices.width;
    const int64_t end = fs_first_at_least(indices, w.grad->count, share->end / width);
    const int64_t ahead = fs_slices_ahead(&w.arrays[0].slices);
    /* Compact state takes its random bits and its scales from the span's place, so its slices go singly. */
    const int64_t most_runs = w.compact ? 1 : fs_runs_in_a_stage(width);
    int64_t starts[FS_MAX_RUNS + 1];
    for (int64_t k = fs_first_at_least(indices, w.grad->count, share->first / width), fetched = k; k < end;) {
        int64_t runs = 0;
        for (; runs < most_runs && k < end; runs++) {
            starts[runs] = k;
            while (++k < end && indices[k] == indices[k - 1]) {
            }
        }
        starts[runs] = k;
        for (; ahead && fetched < fs_least(k + ahead, end); fetched++) prefetch_slice(&w, indices[fetched]);
        update_runs(&w, starts, runs);
    }
}
