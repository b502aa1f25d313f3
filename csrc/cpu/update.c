/* The pass that clips, updates, casts and zeroes. */
#include "cpu/finish.h"
#include "cpu/kernels.h"
#include "cpu/weights.h"

#include "math/adamw.h"

/* Without `extras` there is no clamp, AMSGrad, copy out or zeroing, and the rate is not zero. */
FS_INLINE void update(const fs_span *span, const fs_update_args *args, int32_t param_dtype,
                      int32_t master_dtype, int32_t grad_dtype, bool extras) {
    const fs_array param = in_place(param_dtype, span->arrays[FS_PARAM]);
    const fs_array master = in_place(master_dtype, span->arrays[FS_MASTER]);
    const fs_array grad = in_place(grad_dtype, span->arrays[FS_GRAD]);
    const fs_array first = in_place(FS_REAL_DTYPE, span->arrays[FS_M]);
    const fs_array second = in_place(FS_REAL_DTYPE, span->arrays[FS_V]);
    const fs_array maximum = in_place(FS_REAL_DTYPE, span->arrays[FS_V_MAX]);
    const fs_array cast_out = span->arrays[FS_CAST_OUT];
    const fs_scaling scaling = args->scaling;
    const fs_coefficients c = fs_coefficients_in(args);
    const bool amsgrad = extras && maximum.data, zeroes_grad = args->zeroes_grad;
    const bool moves = !extras || c.moves_weights;

    const bool past_cache = span->reads_past_cache;
    for (int64_t block = 0, length = span->length; block < length; block += FS_BLOCK) {
        prefetch(param, block, NEAR, past_cache);
        prefetch(grad, block, NEAR, past_cache);
        prefetch(first, block, NEAR, past_cache);
        prefetch(second, block, NEAR, past_cache);
        if (master_dtype) prefetch(master, block, NEAR, past_cache);
        if (amsgrad) prefetch(maximum, block, NEAR, past_cache);
        for (int n = 0; n < FS_BLOCK; n += WIDE) {
            packs weights = load_weight(param, master, block + n);
#pragma GCC unroll 2
            FS_EACH_WIDE_PART (half) {
                const int64_t i = block + n + half * FS_LANES;
                pack *p = &weights.of[half], g = load(grad, i), m = load(first, i), v = load(second, i);
                FS_EACH_PART (k) {
                    vreal clipped = fs_clip(g.part[k], &scaling, extras);
                    m.part[k] = fs_first_moment(m.part[k], clipped, &c);
                    v.part[k] = fs_second_moment(v.part[k], clipped, &c);
                }
                store(first, i, m);
                store(second, i, v);
                if (amsgrad) {
                    FS_EACH_PART (k) v.part[k] = fs_running_max(load(maximum, i).part[k], v.part[k]);
                    store(maximum, i, v);
                }
                if (moves)
                    FS_EACH_PART (k) p->part[k] = fs_new_weight(p->part[k], m.part[k], v.part[k], &c);
            }
            if (moves) store_weight(param, master, block + n, weights);
        }
        if (extras) finish_blocks(param, grad, cast_out, zeroes_grad, block, block + FS_BLOCK);
    }
    if (extras && cast_out.streams) stream_fence();
}

void FS_NAME(update)(const fs_span *span, void *untyped) {
    const fs_update_args *args = untyped;
    const int32_t param = span->arrays[FS_PARAM].dtype, grad = span->arrays[FS_GRAD].dtype;
    const bool extras = isfinite(args->scaling.limit) || span->arrays[FS_V_MAX].data ||
                        span->arrays[FS_CAST_OUT].data || args->zeroes_grad ||
                        !fs_coefficients_in(args).moves_weights;
    const bool split = FS_BITS == 32 && param == FUSESTEP_BFLOAT16;

    /* Only the common cases get a loop of their own. */
    if (!extras && param == FS_REAL_DTYPE && grad == FS_REAL_DTYPE)
        update(span, args, FS_REAL_DTYPE, FUSESTEP_ABSENT, FS_REAL_DTYPE, false);
    else if (!extras && split && grad == FUSESTEP_BFLOAT16)
        update(span, args, FUSESTEP_BFLOAT16, FUSESTEP_INT16, FUSESTEP_BFLOAT16, false);
    else if (!extras && split && grad == FUSESTEP_FLOAT32)
        update(span, args, FUSESTEP_BFLOAT16, FUSESTEP_INT16, FUSESTEP_FLOAT32, false);
    else if (split)
        update(span, args, FUSESTEP_BFLOAT16, FUSESTEP_INT16, grad, true);
    else if (FS_BITS == 32 && param == FUSESTEP_FLOAT16)
        update(span, args, FUSESTEP_FLOAT16, FUSESTEP_FLOAT32, grad, true);
    else
        update(span, args, FS_REAL_DTYPE, FUSESTEP_ABSENT, grad, true);
}
