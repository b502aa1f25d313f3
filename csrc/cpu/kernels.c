#include "cpu/kernels.h"

const fs_kernels FS_NAME(kernels) = {
    .update = FS_NAME(update),
    .measure = FS_NAME(measure),
    .accumulate = FS_NAME(accumulate),
    .clip = FS_NAME(clip),
    .cast = FS_NAME(cast),
    .zero = FS_NAME(zero),
    .combine = FS_NAME(combine),
#if FS_BITS == 32
    .update_compact = FS_NAME(update_compact),
    .cast_compact = FS_NAME(cast_compact),
#endif
};
