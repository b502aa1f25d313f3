/* The values that a step's scalars may take, for every device. `single` says that the arithmetic is float32.
 */
#pragma once

#include <math.h>
#include <stdbool.h>

#include "math/inline.h"

FS_INLINE double fs_round_to(bool single, double x) { return single ? (double)(float)x : x; }

FS_INLINE bool fs_is_multiplier(bool single, double x) { return isfinite(fs_round_to(single, x)); }

/* A learning rate or a weight decay, either of which may come from a schedule that ends just below zero. A
 * float32 may be off by two spacings of a peak of 1. Any other number gets less slack, since it may be a real
 * rate such as 1e-7 with the wrong sign. */
FS_INLINE bool fs_is_rate(bool single, double x) {
    return fs_is_multiplier(single, x) && x >= ((float)x == x ? -0x1p-22 : -0x1p-30);
}

/* A rounding error below zero counts as zero. Only FUSESTEP_ANY_RATE lets a lower value get this far. */
FS_INLINE double fs_settled_rate(double x) { return x < 0 && x >= -0x1p-22 ? 0 : x; }

/* A second moment underflows to zero while its first moment lives on, and only eps then keeps the step short.
 * Without any eps the weight becomes infinite instead, which shows. An 8-bit moment underflows only as it is
 * stored, and would give a finite step that is too long. */
FS_INLINE bool fs_is_eps(bool single, bool has_8_bit_moments, double eps) {
    if (eps == 0) return !has_8_bit_moments;
    /* The limit is rounded, so that a float32 which holds 1e-15 passes. */
    return fs_is_multiplier(single, eps) && fs_round_to(single, eps) >= (single ? (double)1e-15f : 1e-150);
}

/* With its clip's flag, a threshold of zero would zero every gradient. Without the flag, only a threshold
 * that is unset or infinite asks for nothing. */
FS_INLINE bool fs_is_threshold(bool has_flag, double threshold) {
    return has_flag ? threshold > 0 : threshold == 0 || threshold == INFINITY;
}
