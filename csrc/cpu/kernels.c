#include "cpu/kernels.h"

const fs_kernels FS_NAME(kernels) = {
    .update = FS_NAME(update),
    .measure = FS_NAME(measure),
    .accumulate = FS_NAME(accumulate),
    .clip = FS_NAME(clip),
    .cast = FS_NAME(cast),
    .zero = FS_NAME(zero),
    .combine = FS_NAME(combine),
};
