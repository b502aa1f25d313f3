/* The scalar side of a step, in float64, as far as it is the same for every update rule.
 * `single` says that the row's arithmetic is float32. */
#pragma once

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "fusestep.h"
#include "math/ranges.h"

/* A gradient becomes clamp(grad * multiplier, limit) * factor. */
typedef struct {
    double multiplier, limit, factor;
} fs_scaling;

/* Square-and-multiply, because pow differs between libraries and devices. */
FS_INLINE double fs_power(double base, int64_t exponent) {
    double power = 1;
    for (; exponent > 0; exponent >>= 1, base *= base)
        if (exponent & 1) power *= base;
    return power;
}

/* What a float32 count holds after step number `step`. It would stall at 2^24, and with it the random bits of
 * compact state, so there it takes the floats of its binade in turn, round and round. */
FS_INLINE float fs_float_count(int64_t step, bool compact) {
    if (!compact || step <= 1 << 24) return (float)step;
    const uint32_t fraction = 0x7FFFFF;
    float count = (float)(step - 1);
    uint32_t bits;
    memcpy(&bits, &count, sizeof bits);
    bits = (bits & ~fraction) | ((bits + 1) & fraction);
    memcpy(&count, &bits, sizeof count);
    return count;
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
