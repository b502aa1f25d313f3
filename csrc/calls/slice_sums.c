#include "calls/slice_sums.h"

fs_pass fs_adding_pass(const fusestep_tensor *values, bool single) {
    static const fusestep_tensor buffers[] = {{.dtype = FUSESTEP_FLOAT64}, {.dtype = FUSESTEP_FLOAT32}};
    return (fs_pass){FS_COMBINE, single, FS_ADD_CLIPPED, .count = 2,
                     .operands = {[FS_SUM] = {&buffers[single]}, [FS_TERM] = {values}}};
}

void fs_init_adder(fs_adder *adder, const fs_job *job, const fusestep_tensor *values, bool single,
                   fs_scaling scaling) {
    const fs_pass pass = fs_adding_pass(values, single);
    if (fs_elements(values)) adder->values = fs_slices_of(values);
    adder->order = NULL;
    adder->dtype = pass.operands[FS_SUM].tensor->dtype;
    adder->combine = fs_kernel_of(job, &pass);
    adder->scaling = scaling;
}

static void add(const fs_adder *adder, char *terms, int64_t length, char *sums) {
    fs_span span; /* not zeroed, which would take as long as adding a short slice */
    span.length = length;
    span.arrays[FS_SUM] = (fs_array){sums, adder->dtype};
    span.arrays[FS_TERM] = (fs_array){terms, adder->values.tensor->dtype};
    adder->combine(&span, &(fs_combine_args){FUSESTEP_SCATTER_ADD, &adder->scaling});
}

/* The kernel runs on to the end of its last vector, and must add zeros there. */
static void pad_and_add(const fs_adder *adder, char *terms, int64_t length, char *sums) {
    if (length % FS_BLOCK)
        memset(terms + length * fs_dtype_bytes(adder->values.tensor->dtype), 0, FS_BLOCK * sizeof(double));
    add(adder, terms, length, sums);
}

static int64_t place_of(const fs_adder *adder, int64_t k) { return adder->order ? adder->order[k] : k; }

/* `spare` is a stage's buffer, for a slice that the kernel cannot read where it lies. */
static void add_slice(const fs_adder *adder, int64_t k, int64_t at, int64_t length, char *sum, char *spare) {
    const fs_slices *values = &adder->values;
    if (values->dense && length % FS_BLOCK == 0) {
        char *slice = fs_slice_data(values, place_of(adder, k));
        add(adder, slice + at * fs_dtype_bytes(values->tensor->dtype), length, sum);
    } else {
        fs_transfer_slice(values, place_of(adder, k), at, length, spare, FS_READ);
        pad_and_add(adder, spare, length, sum);
    }
}

void fs_sum_runs(const fs_adder *adder, const int64_t *starts, int64_t runs, int64_t at, int64_t length,
                 char *sums) {
    _Alignas(64) char terms[FS_STAGE_BYTES];
    const int64_t term_bytes = length * fs_dtype_bytes(adder->values.tensor->dtype);
    const int item = fs_dtype_bytes(adder->dtype);
    memset(sums, 0, (size_t)(runs * length + (length % FS_BLOCK ? FS_BLOCK : 0)) * item);
    /* Most runs have one slice, so the first slices of all the runs share a call of the kernel. */
    const fs_slices *values = &adder->values;
    const bool repeats = starts[runs] - starts[0] > runs;
    if (!repeats && !adder->order && values->dense && values->stride == term_bytes &&
        length == values->width && length % FS_BLOCK == 0) {
        add(adder, fs_slice_data(values, starts[0]), runs * length, sums);
        return;
    }
    for (int64_t r = 0; r < runs; r++)
        fs_transfer_slice(values, place_of(adder, starts[r]), at, length, terms + r * term_bytes, FS_READ);
    pad_and_add(adder, terms, runs * length, sums);
    if (!repeats) return;
    for (int64_t r = 0; r < runs; r++)
        for (int64_t k = starts[r] + 1; k < starts[r + 1]; k++)
            add_slice(adder, k, at, length, sums + r * length * item, terms);
}

int64_t fs_first_at_least(const int64_t *sorted, int64_t count, int64_t least) {
    int64_t low = 0;
    for (int64_t high = count; low < high;) {
        int64_t middle = low + (high - low) / 2;
        if (sorted[middle] < least)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void fill(const fs_producer *self, int64_t first, int64_t length, char *buffer) {
    const fs_dense_grad *grad = (const fs_dense_grad *)self;
    const int item = fs_dtype_bytes(grad->adder.dtype);
    memset(buffer, 0, (size_t)(length + FS_BLOCK) * item);
    if (!grad->count) return;

    const int64_t width = grad->adder.values.width, end = first + length;
    _Alignas(64) char spare[FS_STAGE_BYTES];
    for (int64_t k = fs_first_at_least(grad->indices, grad->count, first / width);
         k < grad->count && grad->indices[k] * width < end; k++) {
        const int64_t start = grad->indices[k] * width, from = start > first ? start : first;
        add_slice(&grad->adder, k, from - start, fs_least(start + width, end) - from,
                  buffer + (from - first) * item, spare);
    }
}

void fs_init_dense_grad(fs_dense_grad *grad, const fs_job *job, const fusestep_tensor *values,
                        const int64_t *indices, bool single, fs_scaling scaling) {
    grad->producer.fill = fill;
    fs_init_adder(&grad->adder, job, values, single, scaling);
    grad->indices = indices;
    grad->count = values->shape[0];
}
