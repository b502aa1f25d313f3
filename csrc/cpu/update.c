/* The pass that clips, updates, casts and zeroes. */
#include "cpu/finish.h"
#include "cpu/kernels.h"
#include "cpu/weights.h"

#include "math/adamw.h"

typedef struct {
    fs_array param, master, grad, m, v, v_max;
    fs_scaling scaling;
    fs_coefficients c;
    int64_t ahead;
    bool clamps, amsgrad;
} row;

/* Advances the moments of the WIDE elements from `first`, and returns their weights' descent. */
FS_INLINE packs advance_moments(const row *r, int64_t first) {
    packs descent;
#pragma GCC unroll 2
    FS_EACH_WIDE_PART (half) {
        const int64_t i = first + half * FS_LANES;
        pack g = load(r->grad, i), m = load(r->m, i), v = load(r->v, i);
        FS_EACH_PART (k) {
            vreal clipped = fs_clip(g.part[k], &r->scaling, r->clamps);
            m.part[k] = fs_first_moment(m.part[k], clipped, &r->c);
            v.part[k] = fs_second_moment(v.part[k], clipped, &r->c);
        }
        store(r->m, i, m);
        store(r->v, i, v);
        if (r->amsgrad) {
            FS_EACH_PART (k) v.part[k] = fs_running_max(load(r->v_max, i).part[k], v.part[k]);
            store(r->v_max, i, v);
        }
        FS_EACH_PART (k)
            descent.of[half].part[k] = fs_descent(m.part[k], fs_denominator(v.part[k], &r->c), &r->c);
    }
    return descent;
}

FS_INLINE void move_weights(const row *r, int64_t first, packs descent) {
    packs p = load_weight(r->param, r->master, first);
    FS_EACH_WIDE_PART (half)
        FS_EACH_PART (k) p.of[half].part[k] = fs_descend(p.of[half].part[k], descent.of[half].part[k], &r->c);
    store_weight(r->param, r->master, first, p);
}

FS_INLINE row row_of(const fs_span *span, const fs_update_args *args, int32_t param_dtype,
                     int32_t master_dtype, int32_t grad_dtype, bool extras) {
    return (row){in_place(param_dtype, span->arrays[FS_PARAM]),
                 in_place(master_dtype, span->arrays[FS_MASTER]),
                 in_place(grad_dtype, span->arrays[FS_GRAD]),
                 in_place(FS_REAL_DTYPE, span->arrays[FS_M]),
                 in_place(FS_REAL_DTYPE, span->arrays[FS_V]),
                 in_place(FS_REAL_DTYPE, span->arrays[FS_V_MAX]),
                 args->scaling,
                 fs_coefficients_in(args),
                 span->ahead,
                 .clamps = extras,
                 .amsgrad = extras && span->arrays[FS_V_MAX].data};
}

FS_INLINE void prefetch_row(const row *r, int64_t block) {
    prefetch(r->param, block, r->ahead);
    prefetch(r->grad, block, r->ahead);
    prefetch(r->m, block, r->ahead);
    prefetch(r->v, block, r->ahead);
    if (r->master.dtype) prefetch(r->master, block, r->ahead);
    if (r->amsgrad) prefetch(r->v_max, block, r->ahead);
}

/* Without `extras` there is no clamp, AMSGrad, copy out or zeroing, and the rate is not zero. */
FS_INLINE void update(const fs_span *span, const fs_update_args *args, int32_t param_dtype,
                      int32_t master_dtype, int32_t grad_dtype, bool extras) {
    const row r = row_of(span, args, param_dtype, master_dtype, grad_dtype, extras);
    const fs_array cast_out = span->arrays[FS_CAST_OUT];
    const bool moves = !extras || r.c.moves_weights, zeroes_grad = args->zeroes_grad;
    for (int64_t block = 0, length = span->length; block < length; block += FS_BLOCK) {
        prefetch_row(&r, block);
        for (int n = 0; n < FS_BLOCK; n += WIDE) {
            const packs descent = advance_moments(&r, block + n);
            if (moves) move_weights(&r, block + n, descent);
        }
        if (extras) finish_blocks(r.param, r.grad, cast_out, zeroes_grad, block, block + FS_BLOCK);
    }
    if (extras && cast_out.streams) stream_fence();
}

#if FS_BITS == 32
/* `update` without extras, for a split master, whose order of lanes it keeps to save shuffles. */
FS_INLINE void update_split(const fs_span *span, const fs_update_args *args, int32_t grad_dtype,
                            bool multiplies) {
    row r = row_of(span, args, FUSESTEP_BFLOAT16, FUSESTEP_INT16, grad_dtype, false);
    if (!multiplies) r.scaling.multiplier = 1; /* which the compiler can then leave out */
    for (int64_t block = 0, length = span->length; block < length; block += FS_BLOCK) {
        prefetch_row(&r, block);
        wide descents[FS_BLOCK / WIDE];
        for (int n = 0; n < FS_BLOCK / WIDE; n++)
            descents[n] = to_wide(advance_moments(&r, block + n * WIDE));
        for (int n = 0; n < FS_BLOCK / WIDE; n++) {
            const int64_t i = block + n * WIDE;
            wide p = join_split(load_w16(r.param, i), load_w16(r.master, i));
            FS_EACH_WIDE_PART (k) p.part[k] = fs_descend(p.part[k], descents[n].part[k], &r.c);
            store_split(r.param, r.master, i, p);
        }
    }
}
#endif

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
#if FS_BITS == 32
    else if (!extras && split && grad == FUSESTEP_BFLOAT16 && args->scaling.multiplier == 1)
        update_split(span, args, FUSESTEP_BFLOAT16, false);
    else if (!extras && split && grad == FUSESTEP_BFLOAT16)
        update_split(span, args, FUSESTEP_BFLOAT16, true);
    else if (!extras && split && grad == FUSESTEP_FLOAT32)
        update_split(span, args, FUSESTEP_FLOAT32, true);
#endif
    else if (split)
        update(span, args, FUSESTEP_BFLOAT16, FUSESTEP_INT16, grad, true);
    else if (FS_BITS == 32 && param == FUSESTEP_FLOAT16)
        update(span, args, FUSESTEP_FLOAT16, FUSESTEP_FLOAT32, grad, true);
    else
        update(span, args, FS_REAL_DTYPE, FUSESTEP_ABSENT, grad, true);
}
