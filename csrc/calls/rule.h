/* All that a step knows of its update rule: the rule's slots, and how to get its coefficients.
 * What the coefficients mean is between the rule and its kernels. */
#pragma once

#include "calls/slot.h"
#include "runtime/job.h"

/* A rule with more hyper-parameters than fusestep_group has keeps them behind each group, within
 * `group_stride`. */
typedef struct fs_rule {
    bool has_c_kernels; /* else a step needs an fs_kernel_table with the rule's updates */
    int slot_count, coefficient_count;
    fs_slot slots[FS_MAX_SLOTS];
    uint32_t group_flags; /* the flags that the rule knows, beside FUSESTEP_MAXIMIZE and FUSESTEP_LAZY_ROWS */
    fusestep_status (*check_group)(const fs_job *job, const fusestep_group *group, int64_t index);
    /* Checks the group against a row's precision and formats. `has_codes` says that its slots have 8 bits. */
    fusestep_status (*check_precision)(const fs_job *job, const fusestep_group *group, int64_t index,
                                       bool single, bool has_codes);
    /* `step` counts from 1, and `single` says that the row's arithmetic is float32. */
    void (*set_coefficients)(double coefficients[FS_MAX_COEFFICIENTS], bool single,
                             const fusestep_group *group, int64_t step);
    /* Optional: which of the rule's kernels a group takes. See fs_pass. */
    int32_t (*program_of)(const fusestep_group *group);
} fs_rule;

/* A rule, with a step's columns for its slots. */
typedef struct {
    const fs_rule *rule;
    const fusestep_tensor *slots[FS_MAX_SLOTS], *scales[FS_MAX_SLOTS];
} fs_rule_state;

extern const fs_rule fs_adamw;
fs_rule_state fs_adamw_state(const fusestep_adamw_args *args);
