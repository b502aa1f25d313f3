/* fusestep_adamw: queues the phases of a step. Each call uploads the table afresh. */
#include "calls/step.h"

#include "cuda/submit.h"
#include "runtime/validate.h"

static fs_scalar rate_of(const fs_job *job, int64_t row) {
    const fusestep_adamw_args *args = job->args;
    return fs_scalar_at(job, fs_group(args, fs_row(args, row)->group)->lr, FUSESTEP_HOST_RATES, 0);
}

/* The common kernels have no strides, clamp, AMSGrad, copy out or zeroing. */
static uint8_t update_variant(const fusestep_adamw_args *args, const fs_device_row *row) {
#define LISTED(param, master, m) {FUSESTEP_##param, FUSESTEP_##master, FUSESTEP_##m},
    static const struct {
        int32_t param, master, m;
    } common[] = {FS_COMMON_DTYPES(LISTED)};
    const fs_device_tensor *t = row->tensors;
    if (!row->packed || t[FS_V_MAX].dtype || t[FS_CAST_OUT].dtype ||
        args->flags & (FUSESTEP_CLIP_VALUE | FUSESTEP_ZERO_GRADS))
        return row->variant;
    /* A row with no gradient has no work, and so can go with the others. */
    const int32_t grad = t[FS_GRAD].dtype;
    if (grad != FUSESTEP_ABSENT && grad != FUSESTEP_FLOAT32 && grad != t[FS_PARAM].dtype) return row->variant;
    for (int i = 0; i < FS_VARIANTS - FS_FIRST_COMMON; i++)
        if (t[FS_PARAM].dtype == common[i].param && t[FS_MASTER].dtype == common[i].master &&
            t[FS_M].dtype == common[i].m)
            return (uint8_t)(FS_FIRST_COMMON + i);
    return row->variant;
}

static void describe_row(const fs_job *job, int64_t index, fs_device_row *row) {
    const fusestep_adamw_args *args = job->args;
    const fs_scalar rate = rate_of(job, index);
    const int32_t grad = row->tensors[FS_GRAD].dtype;
    row->group = *fs_group(args, fs_row(args, index)->group);
    row->group.lr = rate.address;
    row->lr = rate.value;
    row->position = fs_row(args, index)->position;
    row->offset = fs_row(args, index)->offset;
    row->tensors[FS_M].scales = fs_scales(job, args->m_scales, index);
    row->tensors[FS_V].scales = fs_scales(job, args->v_scales, index);
    row->tensors[FS_V_MAX].scales = fs_scales(job, args->v_max_scales, index);
    if (job->context->device->flags & FUSESTEP_HOST_STEPS)
        row->steps_taken = fs_steps_taken(args, index);
    else
        row->steps = fs_row(args, index)->steps;
    /* Without a clamp, a gradient is measured at its own precision. */
    if (grad != FUSESTEP_ABSENT && !(args->flags & FUSESTEP_CLIP_VALUE))
        row->measure_variant = grad == FUSESTEP_FLOAT64 ? FS_DOUBLE : FS_SINGLE;
    row->variant = update_variant(args, row);
}

static fs_work work_of(const fs_job *job) {
    const fusestep_adamw_args *args = job->args;
    const bool skip_on_host = job->context->device->flags & FUSESTEP_HOST_SKIP;
    return (fs_work){
        .flags = args->flags,
        .measured_column = FS_GRAD,
        .multiplier = fs_scalar_at(job, args->grad_multiplier, FUSESTEP_HOST_MULTIPLIER, 1),
        .known_norm = fs_scalar_at(job, args->known_norm, FUSESTEP_HOST_KNOWN_NORM, 0),
        .knows_norm = args->known_norm,
        .host_skips = skip_on_host && args->skip && *args->skip,
        .takes_any_rate = job->context->device->flags & FUSESTEP_ANY_RATE,
        .skip = skip_on_host ? NULL : args->skip,
        .clamps = args->flags & FUSESTEP_CLIP_VALUE,
        .limit = fs_limit(args),
        .max_norm = args->max_norm,
        .terms = args->terms,
        .batches = args->batches,
        .result = args->result,
        .sum_squares = args->sum_squares,
        .largest = args->largest,
    };
}

/* One in device memory has a harmless `value` here, and is left to the decide kernel. */
static fusestep_status check_scalars(const fs_job *job, const fs_work *work) {
    bool is_global = !(work->flags & (FUSESTEP_CLIP_VALUE | FUSESTEP_CLIP_TENSOR_NORM));
    FS_TRY(
        fs_require(job, !work->knows_norm || (is_global && !(work->known_norm.value < 0)), "known_norm", -1));
    for (int64_t row = 0; row < job->table.count; row++) {
        bool single = fs_row_is_single(job->args, row);
        FS_TRY(fs_require(job, fs_is_multiplier(single, work->multiplier.value), "grad_multiplier", -1));
        FS_TRY(fs_require(job, fs_is_rate(single, rate_of(job, row).value), "lr",
                          fs_row(job->args, row)->group));
        int64_t steps =
            job->context->device->flags & FUSESTEP_HOST_STEPS ? fs_steps_taken(job->args, row) : 0;
        FS_TRY(fs_require(job, steps >= 0 && steps < INT64_MAX, "steps", row));
    }
    return FUSESTEP_OK;
}

static fusestep_status run_phases(fs_job *job) {
    const fusestep_adamw_args *args = job->args;
    const uint32_t phases = *(const uint32_t *)job->detail;
    if (phases & ~(uint32_t)(FUSESTEP_STEP | FUSESTEP_COLLECT))
        return fs_fail(job, FUSESTEP_UNKNOWN_FIELD, "phases", -1);
    FS_TRY(fs_require(job, !args->grad_indices, "grad_indices", -1));
    fs_bind_step(job, fs_adamw_state(args));
    FS_TRY(phases & FUSESTEP_PLAN ? fs_check_step(job) : fs_resume_plan(job));
    /* Nothing is measured by chunks here, so there is nothing to collect but a whole measure. */
    bool collects_nothing = phases & FUSESTEP_COLLECT && !((job->plan->phases | phases) & FUSESTEP_MEASURE);
    if (!phases || !fs_phases_in_order(args, job->plan->phases, phases) || collects_nothing)
        return fs_fail(job, FUSESTEP_BAD_PHASE, "phases", -1);

    fs_request request = {work_of(job), .describe_row = describe_row, .is_compact = fs_row_is_compact};
    if (phases & FUSESTEP_DECIDE) FS_TRY(check_scalars(job, &request.work));
    const uint32_t done =
        fs_needs_measure(args) ? phases : phases & ~(uint32_t)(FUSESTEP_MEASURE | FUSESTEP_COLLECT);
    if (done & FUSESTEP_MEASURE) request.kernels |= FS_KERNEL(MEASURE) | FS_KERNEL(COLLECT);
    if (done & FUSESTEP_DECIDE) request.kernels |= FS_KERNEL(DECIDE);
    if (done & FUSESTEP_APPLY) request.kernels |= FS_KERNEL(UPDATE);
    FS_TRY(fs_submit(job, &request));
    if (!fs_checks_only(job)) job->plan->phases |= done;
    return FUSESTEP_OK;
}

fusestep_status fusestep_adamw(const fusestep_adamw_args *args, uint32_t phases,
                               const fusestep_context *context) {
    return fs_enter(args, sizeof *args, FS_STEP_FLAGS, context, run_phases, &phases);
}
