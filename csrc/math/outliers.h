/* Which elements leave a block of 8-bit moments before it is encoded. A block has one scale, so a huge second
 * moment would raise all the others to its own range, and stop their weights until it had decayed. */
#pragma once

#include <float.h>
#include <math.h>
#include <stdbool.h>

#include "math/inline.h"

/* One gradient of 2e6 gives this second moment, at the default betas. It is also the span of a block. */
#define FS_HUGE_MOMENT 0x1p32f

/* A block's second moments, summed up. It starts as zeros, and two of them merge by a maximum and a sum. */
typedef struct {
    float largest_ordinary;
    int majority; /* the ordinary moments that are not zero, less the huge ones */
} fs_census;

FS_INLINE void fs_count_moment(fs_census *census, float v) {
    const bool is_ordinary = v < FS_HUGE_MOMENT;
    if (is_ordinary && v > census->largest_ordinary) census->largest_ordinary = v;
    census->majority += is_ordinary ? v >= FLT_MIN : -1;
}

/* An outlier starts again, with no momentum and with `largest_ordinary` as its `v`. Where huge moments are
 * the rule, only an overflow is one. An `m` that is not finite comes from such a gradient, and stays to show
 * it. */
FS_INLINE bool fs_is_outlier(float m, float v, fs_census census) {
    const float least = census.majority > 0 ? FS_HUGE_MOMENT * fmaxf(census.largest_ordinary, 1) : INFINITY;
    return v >= least && fabsf(m) < INFINITY;
}
