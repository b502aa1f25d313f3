/* The scalar side of a step, in float64, as far as it is the same for every update rule.
 * `single` says that the row's arithmetic is float32. */
#pragma once

#include <float.h>
#include <math.h>
#include <stdbool.h>

#include "fusestep.h"
#include "math/inline.h"

/* A gradient becomes clamp(grad * multiplier, limit) * factor. */
typedef struct {
    double multiplier, limit, factor;
} fs_scaling;

FS_INLINE double fs_round_to(bool single, double x) { return single ? (double)(float)x : x; }

/* Square-and-multiply, because pow differs between libraries and devices. */
FS_INLINE double fs_power(double base, int64_t exponent) {
    double power = 1;
    for (; exponent > 0; exponent >>= 1, base *= base)
        if (exponent & 1) power *= base;
    return power;
}

FS_INLINE double fs_clip_factor(double norm, double max_norm) {
    return norm <= max_norm ? 1 : max_norm / norm;
}

/* Whether a tensor is finite once it is converted to the row's arithmetic and multiplied. */
FS_INLINE bool fs_stays_finite(bool single, double largest, double multiplier) {
    return isfinite(fs_round_to(single, fs_round_to(single, largest) * fs_round_to(single, multiplier)));
}

FS_INLINE fs_scaling fs_make_scaling(bool single, double multiplier, double limit, double norm,
                                     double factor) {
    fs_scaling scaling = {fs_round_to(single, multiplier), fs_round_to(single, limit), factor};
    /* A huge gradient can overflow float32 before its clip, or need a factor that underflows it. Applying
     * part of the factor early avoids both, and a power of two changes no rounding. */
    if (single && factor > 0 && (norm > FLT_MAX / 2 || factor < FLT_MIN)) {
        int early = ilogb(factor) / 2;
        scaling.multiplier = ldexp(scaling.multiplier, early);
        scaling.limit = ldexp(scaling.limit, early);
        scaling.factor = ldexp(factor, -early);
    }
    return scaling;
}
