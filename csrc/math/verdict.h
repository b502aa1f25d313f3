/* The rules of the decide phase: the global norm, the skip, each row's clip, and the result. */
#pragma once

#include "math/scalars.h"

#define FS_NORM_CLIPS (FUSESTEP_CLIP_TENSOR_NORM | FUSESTEP_CLIP_GLOBAL_NORM)

/* A step's options, by value. */
typedef struct {
    uint32_t flags;
    double multiplier, limit, max_norm;
    bool host_skips, knows_norm;
    double known_norm;
} fs_policy;

/* What the rows say together. It starts as zeros. */
typedef struct {
    double sum_squares;
    bool any_double, any_nonfinite;
} fs_evidence;

typedef struct {
    double norm;
    bool skips;
} fs_verdict;

/* A row with no gradient counts too: it measures zero, unless the host added another rank's share. */
FS_INLINE void fs_weigh_row(fs_evidence *evidence, const fs_policy *policy, bool single, double sum_squares,
                            double largest) {
    evidence->any_double |= !single;
    evidence->any_nonfinite |= !fs_stays_finite(single, largest, policy->multiplier);
    evidence->sum_squares += sum_squares;
    /* A float64 gradient may be infinite in its row's float32, where no factor can bring it back. */
    if (!(policy->flags & FUSESTEP_CLIP_VALUE) && !fs_stays_finite(single, largest, 1))
        evidence->sum_squares += INFINITY;
}

/* A clip by value has to be measured with the multiplier already in. */
FS_INLINE double fs_scaled_norm(const fs_policy *policy, bool single, double norm) {
    return policy->flags & FUSESTEP_CLIP_VALUE ? norm : fabs(fs_round_to(single, policy->multiplier)) * norm;
}

FS_INLINE fs_verdict fs_judge(const fs_policy *policy, const fs_evidence *evidence) {
    bool single = !evidence->any_double, known = policy->knows_norm;
    /* No element is larger than a known norm, which is then all that there is to go by. */
    bool finite =
        known ? fs_stays_finite(single, policy->known_norm, policy->multiplier) : !evidence->any_nonfinite;
    fs_verdict verdict;
    verdict.norm = fs_scaled_norm(policy, single, known ? policy->known_norm : sqrt(evidence->sum_squares));
    verdict.skips = policy->host_skips ||
                    ((known || policy->flags & FS_NORM_CLIPS) && !isfinite(verdict.norm)) ||
                    (policy->flags & FUSESTEP_SKIP_NONFINITE && !finite);
    return verdict;
}

/* `sum_squares` is the row's own. */
FS_INLINE fs_scaling fs_row_scaling(const fs_policy *policy, fs_verdict verdict, const fusestep_group *group,
                                    bool single, double sum_squares) {
    double norm = policy->flags & FUSESTEP_CLIP_TENSOR_NORM
                      ? fs_scaled_norm(policy, single, sqrt(sum_squares))
                      : verdict.norm;
    double factor = policy->flags & FS_NORM_CLIPS ? fs_clip_factor(norm, policy->max_norm) : 1;
    double sign = group->flags & FUSESTEP_MAXIMIZE ? -1 : 1;
    return fs_make_scaling(single, sign * policy->multiplier, policy->limit, norm, factor);
}

FS_INLINE void fs_record(fusestep_result *result, const fs_policy *policy, fs_verdict verdict) {
    result->skipped = verdict.skips;
    result->has_norm = (policy->flags & FS_NORM_CLIPS) != 0;
    result->grad_norm = result->has_norm ? verdict.norm : 0;
    result->steps += !verdict.skips;
    result->skipped_steps += verdict.skips;
    result->skips_in_a_row = verdict.skips ? result->skips_in_a_row + 1 : 0;
}
