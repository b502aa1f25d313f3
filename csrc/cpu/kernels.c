#include "cpu/kernels.h"

const fs_kernels FS_NAME(kernels) = {{
    [FS_UPDATE] = FS_NAME(update),
    [FS_MEASURE] = FS_NAME(measure),
    [FS_ACCUMULATE] = FS_NAME(accumulate),
    [FS_CLIP] = FS_NAME(clip),
    [FS_CAST] = FS_NAME(cast),
    [FS_ZERO] = FS_NAME(zero),
    [FS_COMBINE] = FS_NAME(combine),
#if FS_BITS == 32
    [FS_UPDATE_COMPACT] = FS_NAME(update_compact),
    [FS_CAST_COMPACT] = FS_NAME(cast_compact),
#endif
}};
