/* Rewrites one tensor in place: clipped, or zeroed. */
#include "cpu/kernels.h"
#include "cpu/pack.h"

#include "math/adamw.h"

void FS_NAME(clip)(const fs_span *span, void *args) {
    const fs_array array = in_place(span->arrays[0].dtype, span->arrays[0]);
    const fs_scaling scaling = *(const fs_scaling *)args;
    for (int64_t block = 0, length = span->length, ahead = span->ahead; block < length; block += FS_BLOCK) {
        prefetch(array, block, ahead);
        for (int64_t i = block; i < block + FS_BLOCK; i += FS_LANES) {
            pack x = load(array, i);
            FS_EACH_PART (k) x.part[k] = fs_clip(x.part[k], &scaling, true);
            store(array, i, x);
        }
    }
}

void FS_NAME(zero)(const fs_span *span, void *args) {
    (void)args;
    memset(span->arrays[0].data, 0, (size_t)span->length * fs_dtype_bytes(span->arrays[0].dtype));
}
