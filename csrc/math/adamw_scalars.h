/* AdamW's slots, and its coefficients for one row and step, in float64.
 * `single` says that the row's arithmetic is float32. */
#pragma once

#include <string.h>

#include "math/kernel.h"

enum { FS_M = FS_SLOT, FS_V, FS_V_MAX };

FS_INLINE int32_t fs_second_moment_dtype(int32_t m_dtype) {
    return m_dtype == FUSESTEP_INT8 ? FUSESTEP_UINT8 : m_dtype;
}

typedef struct {
    double decay, beta1, gain1, beta2, gain2, step_size, eps;
    bool moves_weights;
} fs_coefficients;

FS_INLINE fs_coefficients fs_coefficients_in(const fs_update_args *args) {
    fs_coefficients c;
    memcpy(&c, args->coefficients, sizeof c);
    return c;
}

/* `step` counts from 1. */
FS_INLINE fs_coefficients fs_make_coefficients(bool single, const fusestep_group *group, int64_t step) {
    double lr = fs_round_to(single, fs_settled_rate(*group->lr));
    double root_correction = sqrt(1 - fs_power(group->beta2, step));
    fs_coefficients c;
    c.decay = 1 - lr * fs_settled_rate(group->weight_decay);
    c.beta1 = group->beta1;
    c.gain1 = 1 - group->beta1;
    c.beta2 = group->beta2;
    c.gain2 = 1 - group->beta2;
    c.step_size = lr * root_correction / (1 - fs_power(group->beta1, step));
    c.eps = group->flags & FUSESTEP_KERAS_EPS ? group->eps : group->eps * root_correction;
    c.moves_weights = lr != 0;
    return c;
}
