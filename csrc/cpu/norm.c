/* The read-only pass that measures a tensor. */
#include "cpu/kernels.h"
#include "cpu/squares.h"

#include "math/adamw.h"

FS_INLINE void measure(const fs_span *span, fs_measure_args *args, int32_t dtype, bool clamps) {
    const fs_array array = as(dtype, span->arrays[0]);
    const fs_scaling scaling = clamps ? *args->scaling : (fs_scaling){0};
    squares s = resume_squares(&args->lanes);
    const bool past_cache = span->reads_past_cache;
    for (int64_t block = 0, length = span->length; block < length; block += FS_BLOCK) {
        prefetch(array, block, FAR, past_cache);
#pragma GCC unroll 8
        for (int n = 0; n < FS_PACKS; n++) {
            pack x = load(array, block + n * FS_LANES);
            note_largest(&s, x);
            if (clamps)
                FS_EACH_PART (k) x.part[k] = fs_unscale(x.part[k], &scaling, true);
            add_squares(&s, n, x);
        }
    }
    suspend_squares(&args->lanes, s);
}

void FS_NAME(measure)(const fs_span *span, void *untyped) {
    fs_measure_args *args = untyped;
    int32_t dtype = span->arrays[0].dtype;
    if (args->scaling)
        measure(span, args, dtype, true);
    else if (dtype == FS_REAL_DTYPE)
        measure(span, args, FS_REAL_DTYPE, false);
    else if (dtype == FUSESTEP_BFLOAT16)
        measure(span, args, FUSESTEP_BFLOAT16, false);
    else
        measure(span, args, dtype, false);
}
