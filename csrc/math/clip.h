/* The scalar side of a clip that is not part of a step. */
#pragma once

#include "math/scalars.h"

/* There is no step to skip here, so an infinite norm must show in the values. An infinite element does
 * that by itself, as inf * 0; other tensors, and float64 squares that overflowed, would become zeros. */
FS_INLINE double fs_lone_clip_factor(double norm, double threshold, bool holds_the_infinity) {
    if (isinf(threshold)) return 1;
    return isinf(norm) && !holds_the_infinity ? NAN : fs_clip_factor(norm, threshold);
}

/* `kind` is a fusestep_clip_flags. The tensor's own measures are read only for a clip by its norm. */
FS_INLINE fs_scaling fs_clip_scaling(uint32_t kind, double threshold, bool single, double global_norm,
                                     const double *sum_squares, const double *largest) {
    if (kind == FUSESTEP_CLIP_VALUE) return fs_make_scaling(single, 1, threshold, 0, 1);
    bool global = kind == FUSESTEP_CLIP_GLOBAL_NORM;
    double norm = global ? global_norm : sqrt(*sum_squares);
    return fs_make_scaling(single, 1, INFINITY, norm,
                           fs_lone_clip_factor(norm, threshold, !global && isinf(*largest)));
}
