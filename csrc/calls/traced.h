/* Private to the Python package: the step of a rule that was traced from a Python function.
 *
 * A trace has two parts. Numba compiles the part that works on elements, and the host hands that over in a
 * kernel table. The part that depends on no element is a list of instructions, which the decide phase runs
 * once a row, in float64, to get the kernel's coefficients. kernels/tracing/ makes both. */
#pragma once

#include "calls/slot.h"
#include "math/kernel.h"

enum {
    FS_MAX_INSTRUCTIONS = 512,
    FS_FIRST_SLOT_FLAG = 256 /* a group has slot k if it has the flag FS_FIRST_SLOT_FLAG << k */
};

/* Apart from the first four, these are NumPy's functions. A comparison gives 0 or 1. */
typedef enum {
    FS_OP_CONSTANT,
    FS_OP_STEP,
    FS_OP_LR,
    FS_OP_HYPER, /* the group's value number `literal` */
    FS_OP_ADD,
    FS_OP_SUBTRACT,
    FS_OP_MULTIPLY,
    FS_OP_DIVIDE,
    FS_OP_NEGATIVE,
    FS_OP_SQRT,
    FS_OP_ABSOLUTE,
    FS_OP_SIGN,
    FS_OP_MINIMUM,
    FS_OP_MAXIMUM,
    FS_OP_LESS,
    FS_OP_LESS_EQUAL,
    FS_OP_EQUAL,
    FS_OP_NOT_EQUAL,
    FS_OP_WHERE,
    FS_OP_EXP,
    FS_OP_LOG,
    FS_OP_REMAINDER,
    FS_OP_FLOOR_DIVIDE,
    FS_OP_POWER
} fs_op;

typedef struct {
    fs_op op;
    int32_t operands[3]; /* earlier instructions; 0 where unused */
    double literal;
} fs_instruction;

typedef struct {
    int32_t id; /* above 0: tells this program's kernels from others in the table */
    int32_t length, coefficient_count;
    const fs_instruction *instructions;
    int32_t coefficients[FS_MAX_COEFFICIENTS]; /* the instructions whose results the kernel gets */
} fs_program;

/* Each group has a program of its own, since Python may branch on a hyper-parameter. */
typedef struct {
    fusestep_group group; /* its betas are unused, and its eps and weight decay are only checked */
    const fs_program *program;
    const double *values;
} fs_traced_group;

typedef struct {
    fusestep_adamw_args step; /* its `size` covers itself alone, and its moments and scales are unused */
    int32_t slot_count;
    fs_slot_kind kinds[FS_MAX_SLOTS];
    const fusestep_tensor *slots[FS_MAX_SLOTS], *scales[FS_MAX_SLOTS];
} fs_traced_args;

/* As fusestep_adamw. `context` starts an fs_hosted_context. */
FUSESTEP_API fusestep_status fs_traced_step(const fs_traced_args *args, uint32_t phases,
                                            const fusestep_context *context);
