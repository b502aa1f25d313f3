/* A pass is one kernel's work on one row. Its description picks the kernel, and tells the walk what to feed
 * it. */
#pragma once

#include "runtime/job.h"

/* An operand that is not in memory, but made a stage at a time. Embed it as a struct's first member. */
typedef struct fs_producer {
    void (*fill)(const struct fs_producer *self, int64_t first, int64_t length, char *buffer);
} fs_producer;

typedef struct {
    const fusestep_tensor *tensor; /* NULL if absent; with a producer, only its dtype counts */
    fs_access access;
    const fs_producer *producer; /* optional; needs `in_c_order` */
} fs_operand;

/* The mode of a combination is its fusestep_scatter_op, or this for a gradient that is clipped and added. */
enum { FS_ADD_CLIPPED = FUSESTEP_SCATTER_MAX + 1 };

typedef struct {
    fs_kernel_kind kind;
    bool single;     /* the arithmetic is float32 */
    int mode;        /* whether a measure clamps, or an accumulation overwrites; a combination's operation */
    int32_t program; /* of a traced rule's update, and else 0 */
    bool in_c_order; /* else the walk follows the memory order of the first operand */
    int count;       /* of operands, or 0 where the row has no work */
    fs_operand operands[FS_MAX_OPERANDS];
} fs_pass;

typedef fs_pass fs_pass_fn(const fs_job *job, int64_t row);

/* Makes sure that every row's pass has a kernel. A call does this for all its passes before it writes. */
fusestep_status fs_require_kernels(const fs_job *job, fs_pass_fn *pass_of);

fs_kernel *fs_kernel_of(const fs_job *job, const fs_pass *pass);
