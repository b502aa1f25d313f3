/* The read-only pass that measures a tensor. */
#include "cpu/kernels.h"
#include "cpu/squares.h"
#include "cpu/weights.h"

#include "math/adamw.h"

FS_INLINE void measure(const fs_span *span, fs_measure_args *args, int32_t dtype, bool clamps) {
    const fs_array array = as(dtype, span->arrays[0]);
    const fs_scaling scaling = clamps ? *args->scaling : (fs_scaling){0};
    squares s = resume_squares(&args->lanes);
    for (int64_t block = 0, length = span->length, ahead = span->ahead; block < length; block += FS_BLOCK) {
        prefetch(array, block, ahead);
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

#if FS_BITS == 32
/* `measure` for bfloat16, whose magnitudes are compared as integers, twice as many at a time. */
static void measure_bfloat16(const fs_span *span, fs_measure_args *args) {
    const fs_array array = as(FUSESTEP_BFLOAT16, span->arrays[0]);
    squares s = resume_squares(&args->lanes);
    vw16 largest = w16_splat(0);
    for (int64_t block = 0, length = span->length, ahead = span->ahead; block < length; block += FS_BLOCK) {
        prefetch(array, block, ahead);
#pragma GCC unroll 8
        for (int n = 0; n < FS_BLOCK / WIDE; n++) {
            const vw16 x = load_w16(array, block + n * WIDE);
            largest = w16_max(largest, (vw16)(x & 0x7FFF));
            const packs widened = from_wide(join(x, w16_splat(0)));
            FS_EACH_WIDE_PART (k) add_squares(&s, n * FS_WIDE_PARTS + k, widened.of[k]);
        }
    }
    note_largest(&s, from_f32(f32_from_bits(u32_splat((uint32_t)w16_largest(largest) << 16))));
    suspend_squares(&args->lanes, s);
}
#endif

void FS_NAME(measure)(const fs_span *span, void *untyped) {
    fs_measure_args *args = untyped;
    int32_t dtype = span->arrays[0].dtype;
    if (args->scaling)
        measure(span, args, dtype, true);
    else if (dtype == FS_REAL_DTYPE)
        measure(span, args, FS_REAL_DTYPE, false);
#if FS_BITS == 32
    else if (dtype == FUSESTEP_BFLOAT16)
        measure_bfloat16(span, args);
#endif
    else
        measure(span, args, dtype, false);
}
