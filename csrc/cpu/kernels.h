/* The C kernels, of which the build makes a copy for each instruction set and precision. */
#pragma once

#include "math/kernel.h"

/* The compact kinds exist in float32 only. The updates are AdamW's. */
typedef struct fs_kernels {
    fs_kernel *of_kind[FS_KERNEL_KINDS];
} fs_kernels;

#ifdef FS_VARIANT
fs_kernel FS_NAME(update), FS_NAME(measure), FS_NAME(accumulate), FS_NAME(clip), FS_NAME(cast), FS_NAME(zero),
    FS_NAME(combine), FS_NAME(update_compact), FS_NAME(cast_compact);
#endif
