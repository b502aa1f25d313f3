/* The pass of update.c, for rows with any state that is rounded at random. */
#include "cpu/finish.h"
#include "cpu/kernels.h"
#include "cpu/tile.h"

#include "math/adamw.h"
#include "math/noise.h"
#include "math/outliers.h"

/* fs_noise by finite differences, which are exact for a quadratic. */
typedef struct {
    wide_bits words, slopes;
    vu32 curvature;
} noise_stream;

typedef struct {
    int64_t first; /* in the span */
    int wides;
    noise_stream stream;
    wide m[TILE / WIDE], v[TILE / WIDE]; /* the new moments, before they are rounded */
    wide denominators[TILE / WIDE];
    wide_bits noise[TILE / WIDE];
} tile;

FS_INLINE noise_stream start_noise(uint32_t counter) {
    uint32_t counters[WIDE];
    for (uint32_t lane = 0; lane < WIDE; lane++) counters[lane] = counter + lane;
    wide in_order = load_wide((fs_array){(char *)counters, FUSESTEP_FLOAT32}, (fs_array){0}, 0);
    noise_stream s;
    FS_EACH_WIDE_PART (k) {
        vu32 x = f32_bits(in_order.part[k]);
        s.words.part[k] = fs_noise(x);
        s.slopes.part[k] = fs_noise(x + WIDE) - fs_noise(x);
        s.curvature = fs_noise(x + 2 * WIDE) - fs_noise(x + WIDE) - s.slopes.part[k];
    }
    return s;
}

FS_INLINE wide_bits next_noise(noise_stream *s) {
    wide_bits words = s->words;
    FS_EACH_WIDE_PART (k) {
        s->words.part[k] += s->slopes.part[k];
        s->slopes.part[k] += s->curvature;
    }
    return words;
}

FS_INLINE vf32 flushed_for(int32_t dtype, vf32 moment) {
    return fs_is_8_bits(dtype) ? moment : fs_flush(moment);
}

FS_INLINE uint8_t *scales_of(const fs_span *span, const fs_compact_args *args, int operand) {
    uint8_t *scales = args->scales[operand];
    return scales ? scales + span->first / FS_BLOCK : NULL;
}

/* Every array is prefetched the same number of elements ahead: `ahead` is the bytes of a 16-bit one. */
FS_INLINE void fetch(fs_array array, int64_t i, int64_t ahead) {
    prefetch(array, i, ahead / 2 * fs_dtype_bytes(array.dtype));
}

FS_INLINE void advance_moments(const fs_span *span, const fs_compact_args *args, tile *t, int32_t m_dtype,
                               int32_t grad_dtype, bool multiplies, bool clamps) {
    const fs_array grad = in_place(grad_dtype, span->arrays[FS_GRAD]);
    const fs_array first = in_place(m_dtype, span->arrays[FS_M]);
    const fs_array second = in_place(fs_second_moment_dtype(m_dtype), span->arrays[FS_V]);
    const uint8_t *m_scales = scales_of(span, args, FS_M), *v_scales = scales_of(span, args, FS_V);
    fs_scaling scaling = args->update->scaling;
    if (!multiplies) scaling.multiplier = 1; /* which the compiler can then leave out */
    const fs_coefficients c = fs_coefficients_in(args->update);
    const int64_t start = t->first, ahead = span->ahead;
    const int wides = t->wides;
    FS_EACH_BLOCK(block, wides) {
        const int64_t at = start + block * WIDE;
        fetch(grad, at, ahead);
        fetch(first, at, ahead);
        fetch(second, at, ahead);
        const vw16 m_base = load_base(first, m_scales, at), v_base = load_base(second, v_scales, at);
        FS_EACH_WIDE (n, block) {
            const int64_t i = at + (n - block) * WIDE;
            wide g = load_wide(grad, (fs_array){0}, i);
            wide m = load_moment(first, m_base, i), v = load_moment(second, v_base, i);
            FS_EACH_WIDE_PART (k) {
                vf32 clipped = fs_clip(g.part[k], &scaling, clamps);
                t->m[n].part[k] = flushed_for(m_dtype, fs_raw_first_moment(m.part[k], clipped, &c));
                t->v[n].part[k] = flushed_for(m_dtype, fs_raw_second_moment(v.part[k], clipped, &c));
            }
        }
    }
}

/* Whether a block of second moments with this scale may hold one of FS_HUGE_MOMENT or more. */
FS_INLINE bool may_hold_outliers(uint8_t scale) {
    return __builtin_expect(scale >= fs_block_scale(0x4F80 /* the high half of 2^32 */, FS_UNSIGNED_REACH),
                            0);
}

/* Dithers the block at wide `n` of the tile again, without its outliers. `m_highs` may be NULL. */
static __attribute__((noinline)) void dither_without_outliers(const tile *t, int n, vw16 *m_highs,
                                                              uint8_t *m_scale, vw16 *v_highs,
                                                              uint8_t *v_scale) {
    union {
        wide wides[WIDES_PER_BLOCK];
        float of[FS_BLOCK];
    } m, v;
    memcpy(&m, t->m + n, sizeof m);
    memcpy(&v, t->v + n, sizeof v);
    fs_census census = {0};
    for (int i = 0; i < FS_BLOCK; i++) fs_count_moment(&census, v.of[i]);
    for (int i = 0; i < FS_BLOCK; i++) {
        if (!fs_is_outlier(m.of[i], v.of[i], census)) continue;
        m.of[i] = 0;
        v.of[i] = census.largest_ordinary;
    }
    if (m_highs) *m_scale = dither_block(true, m_highs, m.wides, t->noise + n);
    *v_scale = dither_block(false, v_highs, v.wides, t->noise + n);
}

FS_INLINE void find_denominators(tile *t, int block, const fs_coefficients *c) {
    FS_EACH_WIDE (n, block)
        FS_EACH_WIDE_PART (k) t->denominators[n].part[k] = fs_denominator(t->v[n].part[k], c);
}

/* Also draws the tile's noise, for which this loop has registers to spare, and takes the roots, which its
 * integer work hides. */
FS_INLINE void round_moments(const fs_span *span, const fs_compact_args *args, tile *t, int32_t m_dtype) {
    const fs_array first = in_place(m_dtype, span->arrays[FS_M]);
    const fs_array second = in_place(fs_second_moment_dtype(m_dtype), span->arrays[FS_V]);
    uint8_t *m_scales = scales_of(span, args, FS_M), *v_scales = scales_of(span, args, FS_V);
    const int64_t start = t->first;
    const int wides = t->wides;
    const fs_coefficients c = fs_coefficients_in(args->update);
    noise_stream stream = t->stream;
    vw16 m_highs[TILE / WIDE], v_highs[TILE / WIDE];
    FS_EACH_BLOCK(n, wides) {
        FS_EACH_WIDE (each, n) t->noise[each] = next_noise(&stream);
        find_denominators(t, n, &c);
        store_moments(first, m_scales, start + n * WIDE, m_highs + n, t->m + n, t->noise + n);
        store_moments(second, v_scales, start + n * WIDE, v_highs + n, t->v + n, t->noise + n);
    }
    t->stream = stream;
    FS_EACH_BLOCK(n, wides) {
        const uint64_t block = (uint64_t)(start + n * WIDE) / FS_BLOCK;
        if (m_dtype == FUSESTEP_INT8 && may_hold_outliers(v_scales[block]))
            dither_without_outliers(t, n, m_highs + n, m_scales + block, v_highs + n, v_scales + block);
        finish_moments(first, m_scales, start + n * WIDE, m_highs + n);
        finish_moments(second, v_scales, start + n * WIDE, v_highs + n);
    }
}

/* Puts AMSGrad's maximum in the place of the tile's `v`. One word rounds both, which keeps them in order. */
FS_INLINE void advance_maximum(const fs_span *span, const fs_compact_args *args, tile *t, int32_t dtype) {
    const fs_array maximum = in_place(dtype, span->arrays[FS_V_MAX]);
    uint8_t *scales = scales_of(span, args, FS_V_MAX);
    const fs_coefficients c = fs_coefficients_in(args->update);
    FS_EACH_BLOCK(block, t->wides) {
        const vw16 base = load_base(maximum, scales, t->first + block * WIDE);
        fetch(maximum, t->first + block * WIDE, span->ahead);
        FS_EACH_WIDE (n, block) {
            wide old = load_moment(maximum, base, t->first + n * WIDE);
            FS_EACH_WIDE_PART (k)
                t->v[n].part[k] = flushed_for(dtype, fs_raw_running_max(old.part[k], t->v[n].part[k]));
        }
        find_denominators(t, block, &c);
        vw16 highs[WIDES_PER_BLOCK];
        store_moments(maximum, scales, t->first + block * WIDE, highs, t->v + block, t->noise + block);
        const uint64_t index = (uint64_t)(t->first + block * WIDE) / FS_BLOCK;
        if (dtype == FUSESTEP_UINT8 && may_hold_outliers(scales[index]))
            dither_without_outliers(t, block, NULL, NULL, highs, scales + index);
        finish_moments(maximum, scales, t->first + block * WIDE, highs);
    }
}

FS_INLINE void step_moments(const fs_span *span, const fs_compact_args *args, tile *t, int32_t m_dtype) {
    const int32_t grad = span->arrays[FS_GRAD].dtype;
    const bool clamps = isfinite(args->update->scaling.limit);
    if (!clamps && grad == FUSESTEP_BFLOAT16 && args->update->scaling.multiplier == 1)
        advance_moments(span, args, t, m_dtype, FUSESTEP_BFLOAT16, false, false);
    else if (!clamps && grad == FUSESTEP_BFLOAT16)
        advance_moments(span, args, t, m_dtype, FUSESTEP_BFLOAT16, true, false);
    else if (!clamps && grad == FUSESTEP_FLOAT32)
        advance_moments(span, args, t, m_dtype, FUSESTEP_FLOAT32, true, false);
    else
        advance_moments(span, args, t, m_dtype, grad, true, true);
    round_moments(span, args, t, m_dtype);
    if (span->arrays[FS_V_MAX].data) advance_maximum(span, args, t, fs_second_moment_dtype(m_dtype));
}

FS_INLINE void advance_weights(const fs_span *span, const fs_compact_args *args, const tile *t,
                               int32_t param_dtype, int32_t master_dtype) {
    const fs_array param = in_place(param_dtype, span->arrays[FS_PARAM]);
    const fs_array master = in_place(master_dtype, span->arrays[FS_MASTER]);
    const fs_coefficients c = fs_coefficients_in(args->update);
    const int64_t start = t->first, ahead = span->ahead;
    const int wides = t->wides;
    FS_EACH_BLOCK(block, wides) {
        const int64_t at = start + block * WIDE;
        fetch(param, at, ahead);
        if (master_dtype) fetch(master, at, ahead);
        wide p[WIDES_PER_BLOCK];
        FS_EACH_WIDE (n, 0) {
            p[n] = load_wide_weight(param, master, at + n * WIDE);
            const wide *m = &t->m[block + n], *denominator = &t->denominators[block + n];
            FS_EACH_WIDE_PART (k)
                p[n].part[k] = fs_descend(p[n].part[k], fs_descent(m->part[k], denominator->part[k], &c), &c);
        }
        store_weights(param, master, at, p, t->noise + block);
    }
}

FS_INLINE void step_weights(const fs_span *span, const fs_compact_args *args, const tile *t) {
    const int32_t param = span->arrays[FS_PARAM].dtype, master = span->arrays[FS_MASTER].dtype;
    if (master == FUSESTEP_INT8)
        advance_weights(span, args, t, FUSESTEP_BFLOAT16, FUSESTEP_INT8);
    else if (master == FUSESTEP_INT16)
        advance_weights(span, args, t, FUSESTEP_BFLOAT16, FUSESTEP_INT16);
    else if (param == FUSESTEP_BFLOAT16)
        advance_weights(span, args, t, FUSESTEP_BFLOAT16, FUSESTEP_ABSENT);
    else if (param == FUSESTEP_FLOAT16)
        advance_weights(span, args, t, FUSESTEP_FLOAT16, FUSESTEP_FLOAT32);
    else
        advance_weights(span, args, t, FUSESTEP_FLOAT32, FUSESTEP_ABSENT);
}

void FS_NAME(update_compact)(const fs_span *span, void *untyped) {
    const fs_compact_args *args = untyped;
    tile t; /* not zeroed: it is large */
    t.stream = start_noise(args->first_counter + (uint32_t)span->first);
    for (t.first = 0; t.first < span->length; t.first += TILE) {
        const int length = span->length - t.first < TILE ? (int)(span->length - t.first) : TILE;
        t.wides = length / WIDE;
        switch (span->arrays[FS_M].dtype) {
        case FUSESTEP_INT8: step_moments(span, args, &t, FUSESTEP_INT8); break;
        case FUSESTEP_BFLOAT16: step_moments(span, args, &t, FUSESTEP_BFLOAT16); break;
        default: step_moments(span, args, &t, FUSESTEP_FLOAT32);
        }
        if (fs_coefficients_in(args->update).moves_weights) step_weights(span, args, &t);
        finish_blocks(span->arrays[FS_PARAM], span->arrays[FS_GRAD], span->arrays[FS_CAST_OUT],
                      args->update->zeroes_grad, t.first, t.first + length);
    }
    if (span->arrays[FS_CAST_OUT].streams) stream_fence();
}
