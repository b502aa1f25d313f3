/* Adds a gradient to its sum and measures the result on the way. */
#include "cpu/kernels.h"
#include "cpu/squares.h"

FS_INLINE void accumulate(const fs_span *span, fs_accumulate_args *args, int32_t dtype, bool overwrites) {
    const fs_array term = as(dtype, span->arrays[FS_TERM]);
    const fs_array sum =
        overwrites ? as(FS_REAL_DTYPE, span->arrays[FS_SUM]) : in_place(FS_REAL_DTYPE, span->arrays[FS_SUM]);
    const real scale = (real)args->scale;
    squares s = resume_squares(&args->lanes);
    for (int64_t block = 0, length = span->length, ahead = span->ahead; block < length; block += FS_BLOCK) {
        prefetch(term, block, ahead);
        if (!overwrites) prefetch(sum, block, ahead);
#pragma GCC unroll 8
        for (int n = 0; n < FS_PACKS; n++) {
            int64_t i = block + n * FS_LANES;
            pack x = load(term, i);
            FS_EACH_PART (k) x.part[k] *= scale;
            if (!overwrites)
                FS_EACH_PART (k) x.part[k] += load(sum, i).part[k];
            store(sum, i, x);
            note_largest(&s, x);
            add_squares(&s, n, x);
        }
    }
    suspend_squares(&args->lanes, s);
    if (sum.streams) stream_fence();
}

FS_INLINE void accumulate_from(const fs_span *span, fs_accumulate_args *args, int32_t dtype) {
    if (args->overwrites)
        accumulate(span, args, dtype, true);
    else
        accumulate(span, args, dtype, false);
}

void FS_NAME(accumulate)(const fs_span *span, void *args) {
    int32_t dtype = span->arrays[FS_TERM].dtype;
    if (dtype == FS_REAL_DTYPE)
        accumulate_from(span, args, FS_REAL_DTYPE);
    else if (dtype == FUSESTEP_BFLOAT16)
        accumulate_from(span, args, FUSESTEP_BFLOAT16);
    else
        accumulate_from(span, args, dtype);
}
