/* The per-element formulas, over `real` and `vreal` (see simd/simd.h). */
#pragma once

#include "math/adamw_scalars.h"

/* NaN fails both comparisons and so passes through. */
FS_INLINE vreal fs_clamp(vreal x, real limit) {
    vreal high = vsplat(limit), low = vsplat(-limit);
    return vselect(vless(high, x), high, vselect(vless(x, low), low, x));
}

/* The gradient that a norm sees: multiplied, then clipped by value. */
FS_INLINE vreal fs_unscale(vreal grad, const fs_scaling *scaling, bool clamps) {
    vreal g = grad * (real)scaling->multiplier;
    return clamps ? fs_clamp(g, (real)scaling->limit) : g;
}

/* The gradient that the moments see. */
FS_INLINE vreal fs_clip(vreal grad, const fs_scaling *scaling, bool clamps) {
    return fs_unscale(grad, scaling, clamps) * (real)scaling->factor;
}

/* An idle moment would otherwise sink into the subnormals, stick there and slow every step. */
FS_INLINE vreal fs_flush(vreal moment) { return vflush(moment); }

/* The raw moments are not flushed. 8-bit moments use them, since encoding leaves no subnormal. */
FS_INLINE vreal fs_raw_first_moment(vreal m, vreal g, const fs_coefficients *c) {
    return (real)c->beta1 * m + (real)c->gain1 * g;
}

/* Scaling before squaring delays overflow. */
FS_INLINE vreal fs_raw_second_moment(vreal v, vreal g, const fs_coefficients *c) {
    return (real)c->beta2 * v + ((real)c->gain2 * g) * g;
}

FS_INLINE vreal fs_raw_running_max(vreal v_max, vreal v) {
    return vselect(vless(v_max, v) | visnan(v), v, v_max);
}

FS_INLINE vreal fs_first_moment(vreal m, vreal g, const fs_coefficients *c) {
    return fs_flush(fs_raw_first_moment(m, g, c));
}

FS_INLINE vreal fs_second_moment(vreal v, vreal g, const fs_coefficients *c) {
    return fs_flush(fs_raw_second_moment(v, g, c));
}

FS_INLINE vreal fs_running_max(vreal v_max, vreal v) { return fs_flush(fs_raw_running_max(v_max, v)); }

/* The new weight comes in three parts, so that a kernel can put other work between the root and the quotient,
 * which share one slow unit of the processor. */
FS_INLINE vreal fs_denominator(vreal v, const fs_coefficients *c) { return vsqrt(v) + (real)c->eps; }

FS_INLINE vreal fs_descent(vreal m, vreal denominator, const fs_coefficients *c) {
    return (real)c->step_size * m / denominator;
}

FS_INLINE vreal fs_descend(vreal p, vreal descent, const fs_coefficients *c) {
    return p * (real)c->decay - descent;
}

FS_INLINE vreal fs_new_weight(vreal p, vreal m, vreal v, const fs_coefficients *c) {
    return fs_descend(p, fs_descent(m, fs_denominator(v, c), c), c);
}
