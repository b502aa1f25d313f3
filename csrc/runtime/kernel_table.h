/* Private to the Python package: lets a host run its own kernels in this runtime, as the Numba back end does.
 *
 * A host compiles a kernel for one combination of dtypes, and only when that is first needed. So a call looks
 * up all of its kernels before it writes anything. If one is missing, the call returns FS_MISSING_KERNEL with
 * the kernel's key as the fault's `index`, and the host adds the kernel and calls again. */
#pragma once

#include "math/kernel.h"

enum {
    FS_MISSING_KERNEL = 64,     /* a status */
    FS_HOSTED_ISA = 0x6F737465, /* as a context's `isa`: the context is the start of an fs_hosted_context */
    /* A key is a number of hexadecimal digits. From the lowest they are the kind, whether the arithmetic is
     * float32, the mode (see fs_pass), and the dtype of each operand. The pass's program lies above them. */
    FS_KEY_DIGIT_BITS = 4,
    FS_KEY_PROGRAM_SHIFT = FS_KEY_DIGIT_BITS * (3 + FS_MAX_OPERANDS)
};

typedef struct {
    int64_t key;
    fs_kernel *kernel;
} fs_kernel_entry;

/* A table must not change while a call uses it. */
typedef struct fs_kernel_table {
    uint32_t kinds; /* the bits 1 << kind that the table replaces; the C kernels serve the other kinds */
    int64_t count;
    const fs_kernel_entry *entries; /* sorted by key */
} fs_kernel_table;

typedef struct {
    fusestep_context context; /* its `size` covers itself alone */
    const fs_kernel_table *kernels;
} fs_hosted_context;
