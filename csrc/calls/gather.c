/* fusestep_gather. */
#include "runtime/layout.h"
#include "runtime/prefetch.h"
#include "runtime/route.h"
#include "runtime/validate.h"
#include "runtime/walk.h"

enum { TARGETS, SOURCES };

typedef struct {
    fs_producer producer;
    fs_slices source;
    const int64_t *indices;
    int64_t count, lookahead; /* in slices */
} chosen_slices;

static void fill(const fs_producer *self, int64_t first, int64_t length, char *buffer) {
    const chosen_slices *chosen = (const chosen_slices *)self;
    const fs_slices *source = &chosen->source;
    const int item = fs_dtype_bytes(source->tensor->dtype);
    for (int64_t k = first / source->width, at = first % source->width; length > 0; k++, at = 0) {
        int64_t run = fs_least(source->width - at, length);
        if (chosen->lookahead && k + chosen->lookahead < chosen->count)
            fs_prefetch_slice(source, chosen->indices[k + chosen->lookahead], at, run);
        fs_transfer_slice(source, chosen->indices[k], at, run, buffer, FS_READ);
        buffer += run * item;
        length -= run;
    }
}

/* Dense slices of whole blocks need no buffer, whose filling could not overlap the kernel's writes. */
static void cast_in_runs(const chosen_slices *chosen, const fusestep_tensor *target, const fs_chunk *chunk,
                         fs_kernel *cast) {
    const fs_slices *source = &chosen->source;
    const int32_t from = source->tensor->dtype, to = target->dtype;
    fs_span span = {0};
    int64_t k = chunk->first / source->width, at = chunk->first % source->width;
    for (int64_t first = chunk->first; first < chunk->end; first += span.length, k++, at = 0) {
        int64_t index = chosen->indices[k];
        int64_t later = chosen->indices[fs_least(k + chosen->lookahead, chosen->count - 1)];
        span.length = fs_least(source->width - at, chunk->end - first);
        span.ahead = later == index ? fs_best_ahead(FS_CAST) : (later - index) * source->stride;
        span.arrays[FS_SOURCE] =
            (fs_array){fs_slice_data(source, index) + at * fs_dtype_bytes(from), from, false};
        span.arrays[FS_TARGET] = (fs_array){(char *)target->data + first * fs_dtype_bytes(to), to, false};
        cast(&span, NULL);
    }
}

static fs_pass pass_of(const fs_job *job, int64_t row) {
    const fusestep_gather_args *args = job->args;
    const fusestep_tensor *source = fs_tensor(job, args->sources, row),
                          *target = fs_tensor(job, args->targets, row);
    return (fs_pass){FS_CAST, fs_is_single(source) && fs_is_single(target), .in_c_order = true, .count = 2,
                     .operands = {[FS_SOURCE] = {source, FS_READ}, [FS_TARGET] = {target, FS_WRITE}}};
}

static void gather_chunk(const fs_job *job, const fs_chunk *chunk) {
    const fusestep_gather_args *args = job->args;
    fs_pass pass = pass_of(job, chunk->row);
    const fusestep_tensor *source = pass.operands[FS_SOURCE].tensor,
                          *target = pass.operands[FS_TARGET].tensor;
    chosen_slices chosen = {{fill}, fs_slices_of(source), args->indices[chunk->row], target->shape[0], 0};
    chosen.lookahead = fs_slices_ahead(&chosen.source);
    if (chosen.source.dense && chosen.source.width % FS_BLOCK == 0 && fs_is_contiguous(target)) {
        cast_in_runs(&chosen, target, chunk, fs_kernel_of(job, &pass));
        return;
    }
    pass.operands[FS_SOURCE].producer = &chosen.producer;
    fs_walk(job, chunk, &pass, NULL);
}

static fusestep_status run(fs_job *job) {
    const fusestep_gather_args *args = job->args;
    job->columns[TARGETS] = (fs_column){"targets", args->targets};
    job->columns[SOURCES] = (fs_column){"sources", args->sources};
    FS_TRY(fs_make_plan(job, "targets"));
    FS_TRY(fs_require(job, args->indices || args->count == 0, "indices", -1));
    for (int64_t row = 0; row < args->count; row++) {
        FS_TRY(fs_admit(job, TARGETS, row, FS_FLOATS, FS_WRITE));
        FS_TRY(fs_admit_from_axis(job, SOURCES, row, FS_FLOATS, FS_READ, 1));
        FS_TRY(fs_check_indices(job, args->indices[row], fs_tensor(job, args->targets, row)->shape[0],
                                fs_tensor(job, args->sources, row)->shape[0], false, "indices", row));
    }
    FS_TRY(fs_check_overlap(job));
    if (fs_checks_only(job)) return FUSESTEP_OK;
    FS_TRY(fs_require_kernels(job, pass_of));
    FS_TRY(fs_reserve_threads(job));
    fs_run_all_chunks(job, gather_chunk);
    return FUSESTEP_OK;
}

fusestep_status fusestep_gather(const fusestep_gather_args *args, const fusestep_context *context) {
    return fs_enter(args, sizeof *args, 0, context, run, NULL);
}
