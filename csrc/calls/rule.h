/* All that a step knows of its update rule: the rule's slots, and how to get its coefficients.
 * What the coefficients mean is between the rule and its kernels. */
#pragma once

#include "runtime/job.h"

/* How FUSESTEP_COMPACT may narrow a slot. The slots of a row that can be narrowed all have one width. */
typedef enum {
    FS_SIGNED,   /* to bfloat16, or to int8 codes */
    FS_POSITIVE, /* to bfloat16, or to uint8 codes */
    FS_EXACT     /* not at all */
} fs_slot_kind;

/* A slot is an array of state with the shape of its parameter. */
typedef struct {
    const char *name, *scales_name; /* of its two columns, for faults */
    fs_slot_kind kind;
    uint32_t group_flag; /* if not 0, only the groups with this flag have the slot */
} fs_slot;

/* A rule with more hyper-parameters than fusestep_group has keeps them behind each group, within
 * `group_stride`. */
typedef struct fs_rule {
    bool has_c_kernels; /* else a step needs an fs_kernel_table with the rule's updates */
    int slot_count;
    fs_slot slots[FS_MAX_SLOTS];
    uint32_t group_flags; /* the flags that the rule knows, beside FUSESTEP_MAXIMIZE and FUSESTEP_LAZY_ROWS */
    fusestep_status (*check_group)(const fs_job *job, const fusestep_group *group, int64_t index);
    /* Checks the group against a row's precision and formats. `has_codes` says that its slots have 8 bits. */
    fusestep_status (*check_precision)(const fs_job *job, const fusestep_group *group, int64_t index,
                                       bool single, bool has_codes);
    /* `step` counts from 1, and `single` says that the row's arithmetic is float32. */
    void (*set_coefficients)(double coefficients[FS_MAX_COEFFICIENTS], bool single,
                             const fusestep_group *group, int64_t step);
} fs_rule;

/* A rule, with a step's columns for its slots. */
typedef struct {
    const fs_rule *rule;
    const fusestep_tensor *slots[FS_MAX_SLOTS], *scales[FS_MAX_SLOTS];
} fs_rule_state;

extern const fs_rule fs_adamw;
fs_rule_state fs_adamw_state(const fusestep_adamw_args *args);
