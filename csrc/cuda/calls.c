/* The entry points other than the step. They run the CPU library's checks, and say which kernels follow. */
#include "calls/checks.h"
#include "cuda/submit.h"
#include "runtime/validate.h"

#define NORM_KERNELS (FS_KERNEL(COLLECT) | FS_KERNEL(TOTAL))

static fusestep_status norm(fs_job *job) {
    const fusestep_norm_args *args = job->args;
    FS_TRY(fs_check_norm(job));
    const fs_work work = {.sum_squares = args->sum_squares, .largest = args->largest, .norm = args->norm};
    return fs_submit(job, &(fs_request){work, .kernels = FS_KERNEL(MEASURE) | NORM_KERNELS});
}

fusestep_status fusestep_norm(const fusestep_norm_args *args, const fusestep_context *context) {
    return fs_enter(args, sizeof *args, 0, context, norm, NULL);
}

static fusestep_status accumulate(fs_job *job) {
    const fusestep_accumulate_args *args = job->args;
    const fs_work work = {
        .flags = args->flags,
        .multiplier = fs_scalar_at(job, args->scale, FUSESTEP_HOST_MULTIPLIER, 1),
        .accumulates = true,
        .terms = args->terms,
        .batches = args->batches,
        .sum_squares = args->sum_squares,
        .largest = args->largest,
        .norm = args->norm,
    };
    FS_TRY(fs_require(job, !args->grad_indices, "grad_indices", -1));
    FS_TRY(fs_check_accumulate(job));
    FS_TRY(fs_check_accumulate_scale(job, work.multiplier.value));
    return fs_submit(job, &(fs_request){work, .kernels = FS_KERNEL(ACCUMULATE) | NORM_KERNELS});
}

fusestep_status fusestep_accumulate(const fusestep_accumulate_args *args, const fusestep_context *context) {
    return fs_enter_accumulate(args, context, accumulate);
}

static fusestep_status clip(fs_job *job) {
    const fusestep_clip_args *args = job->args;
    FS_TRY(fs_check_clip(job));
    const fs_work work = {.flags = args->flags, .limit = args->threshold, .norm = args->norm};
    uint32_t measuring = args->flags & FS_NORM_CLIPS ? FS_KERNEL(MEASURE) | NORM_KERNELS : 0;
    return fs_submit(job, &(fs_request){work, .kernels = measuring | FS_KERNEL(CLIP)});
}

fusestep_status fusestep_clip(const fusestep_clip_args *args, const fusestep_context *context) {
    return fs_enter(args, sizeof *args, FUSESTEP_CLIP_VALUE | FS_NORM_CLIPS, context, clip, NULL);
}

static fusestep_status scale(fs_job *job) {
    const fusestep_scale_args *args = job->args;
    FS_TRY(fs_check_scale(job));
    const fs_work work = {.multiplier = fs_scalar_at(job, args->factor, FUSESTEP_HOST_MULTIPLIER, 1)};
    return fs_submit(job, &(fs_request){work, .kernels = FS_KERNEL(CLIP)});
}

fusestep_status fusestep_scale(const fusestep_scale_args *args, const fusestep_context *context) {
    return fs_enter(args, sizeof *args, 0, context, scale, NULL);
}

static void describe_cast(const fs_job *job, int64_t index, fs_device_row *row) {
    const fusestep_cast_args *args = job->args;
    row->tensors[FS_SOURCE].scales = fs_scales(job, args->source_scales, index);
    row->tensors[FS_TARGET].scales = fs_scales(job, args->target_scales, index);
    bool single = row->single && row->tensors[FS_TARGET].dtype != FUSESTEP_FLOAT64;
    row->variant = single || fs_cast_is_compact(job, index) ? FS_SINGLE : FS_DOUBLE;
}

static fusestep_status cast(fs_job *job) {
    FS_TRY(fs_check_cast(job));
    /* The scales are checked as columns, but are not walked. */
    for (int column = FS_TARGET_MASTER + 1; column < FS_MAX_OPERANDS; column++)
        job->columns[column].rows = NULL;
    return fs_submit(job, &(fs_request){.kernels = FS_KERNEL(CAST),
                                        .describe_row = describe_cast,
                                        .is_compact = fs_cast_is_compact});
}

fusestep_status fusestep_cast(const fusestep_cast_args *args, const fusestep_context *context) {
    return fs_enter(args, sizeof *args, 0, context, cast, NULL);
}

/* What only the CPU library does. */
static fusestep_status refuse(const fusestep_context *context) {
    if (!context || context->size < sizeof *context ||
        (context->fault && context->fault->size < sizeof *context->fault))
        return FUSESTEP_BAD_STRUCT;
    return fs_report(context->fault, FUSESTEP_BAD_VALUE, "device", -1);
}

fusestep_status fusestep_gather(const fusestep_gather_args *args, const fusestep_context *context) {
    (void)args;
    return refuse(context);
}

fusestep_status fusestep_scatter(const fusestep_scatter_args *args, const fusestep_context *context) {
    (void)args;
    return refuse(context);
}

fusestep_status fusestep_adamw_chunks(const fusestep_adamw_args *args, uint32_t phase, int64_t first,
                                      int64_t end, const fusestep_context *context) {
    (void)args, (void)phase, (void)first, (void)end;
    return refuse(context);
}
