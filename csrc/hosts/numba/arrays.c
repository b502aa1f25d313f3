#include "hosts/numba/arrays.h"

#include "calls/rule.h"
#include "math/adamw_scalars.h"
#include "math/ranges.h"
#include "runtime/measure.h"
#include "runtime/validate.h"
#include "runtime/walk.h"
#include "simd/float_mode.h"

static const fusestep_context default_context;

/* A tensor with no axes or strides counts as dense, and the walk takes its length from the chunks. */
static fusestep_tensor dense(void *data, int64_t dtype) {
    return (fusestep_tensor){.dtype = (int32_t)dtype, .data = data};
}

static bool overlap(const fusestep_tensor *a, const fusestep_tensor *b, int64_t elements) {
    const intptr_t gap = (intptr_t)b->data - (intptr_t)a->data;
    return gap < elements * fs_dtype_bytes(a->dtype) && -gap < elements * fs_dtype_bytes(b->dtype);
}

/* Runs a pass over the chunks that the runtime would cut, so that a sum of squares has the same bits.
 * `lanes` are those in `args`, if the kernel measures. */
static fs_numba_refusal run(int64_t elements, const fs_pass *pass, void *args, fs_lanes *lanes,
                            double *sum_squares) {
    fs_plan plan = {.elements = elements};
    fs_measure partial;
    fs_job job = {.context = &default_context, .plan = &plan, .partials = &partial};
    if (fs_choose_target(&job)) return FS_NUMBA_BAD_ISA;
    const int64_t length = fs_chunk_length(elements);
    if (lanes) *sum_squares = 0;
    for (fs_chunk chunk = {0}; chunk.first < elements; chunk.first = chunk.end) {
        chunk.end = fs_least(chunk.first + length, elements);
        if (lanes) *lanes = (fs_lanes){0};
        fs_walk(&job, &chunk, pass, args);
        if (!lanes) continue;
        fs_finish_chunk(&job, &chunk, lanes);
        *sum_squares += partial.sum_squares;
    }
    return FS_NUMBA_OK;
}

/* Not inlined, since only a call keeps the compiler from moving arithmetic across a change of mode. */
__attribute__((noinline)) static fs_numba_refusal update(int64_t elements, const fusestep_tensor *tensors,
                                                         int count, const fusestep_group *group, int64_t step,
                                                         double multiplier) {
    const bool single = fs_is_single(&tensors[FS_PARAM]);
    fs_pass pass = {FS_UPDATE, single, .count = count};
    for (int i = 0; i < count; i++) {
        pass.operands[i] = (fs_operand){&tensors[i], i == FS_GRAD ? FS_READ : FS_READ_WRITE};
        for (int earlier = 0; earlier < i; earlier++)
            if (overlap(&tensors[earlier], &tensors[i], elements))
                return FS_NUMBA_GRAD_OVERLAPS + i - FS_GRAD;
    }
    if (step < 1) return FS_NUMBA_BAD_STEP;
    if (!fs_is_rate(single, *group->lr)) return FS_NUMBA_BAD_LR;
    if (!fs_within(group->beta1, 0, 1) || !fs_within(group->beta2, 0, 1)) return FS_NUMBA_BAD_BETAS;
    if (!fs_is_eps(single, false, group->eps)) return FS_NUMBA_BAD_EPS;
    if (!fs_is_rate(single, group->weight_decay)) return FS_NUMBA_BAD_WEIGHT_DECAY;
    if (!fs_is_multiplier(single, multiplier)) return FS_NUMBA_BAD_GRAD_MULTIPLIER;

    fs_update_args args;
    args.scaling = fs_make_scaling(single, multiplier, INFINITY, 0, 1);
    args.zeroes_grad = false;
    fs_adamw.set_coefficients(args.coefficients, single, group, step);
    return run(elements, &pass, &args, NULL, NULL);
}

fs_numba_refusal fs_numba_adamw_update(int64_t elements, int64_t dtype, int64_t grad_dtype, void *param,
                                       void *grad, void *m, void *v, void *v_max, int64_t step,
                                       int64_t keras_eps, double lr, double beta1, double beta2, double eps,
                                       double weight_decay, double grad_multiplier) {
    const fusestep_tensor tensors[] = {[FS_PARAM] = dense(param, dtype),
                                       [FS_GRAD] = dense(grad, grad_dtype),
                                       [FS_M] = dense(m, dtype),
                                       [FS_V] = dense(v, dtype),
                                       [FS_V_MAX] = dense(v_max, dtype)};
    const fusestep_group group = {sizeof group, keras_eps ? FUSESTEP_KERAS_EPS : 0, &lr, beta1, beta2, eps,
                                  weight_decay};
    const fs_float_mode callers_mode = fs_swap_float_mode(FS_DEFAULT_FLOAT_MODE);
    const fs_numba_refusal refusal =
        update(elements, tensors, (v_max ? FS_V_MAX : FS_V) + 1, &group, step, grad_multiplier);
    fs_swap_float_mode(callers_mode);
    return refusal;
}

fs_numba_refusal fs_numba_sum_squares(int64_t elements, int64_t dtype, void *x, double *sum_squares) {
    const fusestep_tensor tensor = dense(x, dtype);
    const fs_pass pass = fs_measure_pass(&tensor, fs_is_single(&tensor), false);
    fs_measure_args args;
    args.scaling = NULL;
    const fs_float_mode callers_mode = fs_swap_float_mode(FS_DEFAULT_FLOAT_MODE);
    const fs_numba_refusal refusal = run(elements, &pass, &args, &args.lanes, sum_squares);
    fs_swap_float_mode(callers_mode);
    return refusal;
}

fs_numba_refusal fs_numba_accumulate(int64_t elements, int64_t dtype, int64_t grad_dtype, void *total,
                                     void *grad, int64_t overwrite, double scale, double *sum_squares) {
    const fusestep_tensor sum = dense(total, dtype), term = dense(grad, grad_dtype);
    if (overlap(&sum, &term, elements)) return FS_NUMBA_GRAD_OVERLAPS;
    if (!fs_is_multiplier(fs_is_single(&sum), scale)) return FS_NUMBA_BAD_SCALE;
    const fs_pass pass = {
        FS_ACCUMULATE, fs_is_single(&sum), .count = 2,
        .operands = {[FS_SUM] = {&sum, overwrite ? FS_WRITE : FS_READ_WRITE}, [FS_TERM] = {&term, FS_READ}}};
    fs_accumulate_args args;
    args.scale = scale;
    args.overwrites = overwrite;
    const fs_float_mode callers_mode = fs_swap_float_mode(FS_DEFAULT_FLOAT_MODE);
    const fs_numba_refusal refusal = run(elements, &pass, &args, &args.lanes, sum_squares);
    fs_swap_float_mode(callers_mode);
    return refusal;
}
