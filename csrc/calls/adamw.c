/* AdamW as a rule of the step. */
#include "calls/rule.h"
#include "math/adamw_scalars.h"
#include "runtime/validate.h"

static fusestep_status check_group(const fs_job *job, const fusestep_group *group, int64_t index) {
    FS_TRY(fs_require(job, fs_within(group->beta1, 0, 1), "beta1", index));
    FS_TRY(fs_require(job, fs_within(group->beta2, 0, 1), "beta2", index));
    FS_TRY(fs_require(job, fs_within(group->eps, 0, INFINITY), "eps", index));
    return fs_require(job, fs_is_rate(false, group->weight_decay), "weight_decay", index);
}

static fusestep_status check_precision(const fs_job *job, const fusestep_group *group, int64_t index,
                                       bool single, bool has_codes) {
    FS_TRY(fs_require(job, fs_is_eps(single, has_codes, group->eps), "eps", index));
    return fs_require(job, fs_is_rate(single, group->weight_decay), "weight_decay", index);
}

static void set_coefficients(double coefficients[FS_MAX_COEFFICIENTS], bool single,
                             const fusestep_group *group, int64_t step) {
    const fs_coefficients c = fs_make_coefficients(single, group, step);
    _Static_assert(sizeof c <= FS_MAX_COEFFICIENTS * sizeof(double), "the coefficients fit");
    memcpy(coefficients, &c, sizeof c);
}

const fs_rule fs_adamw = {
    .has_c_kernels = true,
    .slot_count = 3,
    .coefficient_count = sizeof(fs_coefficients) / sizeof(double),
    .slots = {{"m", "m_scales", FS_SIGNED},
              {"v", "v_scales", FS_POSITIVE},
              {"v_max", "v_max_scales", FS_POSITIVE, FUSESTEP_AMSGRAD}},
    .group_flags = FUSESTEP_AMSGRAD | FUSESTEP_KERAS_EPS,
    .check_group = check_group,
    .check_precision = check_precision,
    .set_coefficients = set_coefficients,
};

fs_rule_state fs_adamw_state(const fusestep_adamw_args *args) {
    return (fs_rule_state){
        &fs_adamw, {args->m, args->v, args->v_max}, {args->m_scales, args->v_scales, args->v_max_scales}};
}
