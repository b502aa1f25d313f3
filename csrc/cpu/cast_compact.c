/* Casts from or to an 8-bit moment or a 24-bit master. */
#include "cpu/kernels.h"
#include "cpu/tile.h"

#include "math/noise.h"

void FS_NAME(cast_compact)(const fs_span *span, void *untyped) {
    const fs_compact_args *args = untyped;
    const fs_array source = span->arrays[FS_SOURCE], source_master = span->arrays[FS_SOURCE_MASTER];
    const fs_array target = span->arrays[FS_TARGET], target_master = span->arrays[FS_TARGET_MASTER];
    wide_bits nearest[WIDES_PER_BLOCK];
    FS_EACH_WIDE (n, 0)
        FS_EACH_WIDE_PART (k) nearest[n].part[k] = u32_splat(FS_NO_NOISE);

    for (int64_t i = 0; i < span->length; i += FS_BLOCK) {
        const vw16 base = load_base(source, args->scales[FS_SOURCE], span->first + i);
        wide x[WIDES_PER_BLOCK];
        FS_EACH_WIDE (n, 0)
            x[n] = fs_is_8_bits(source.dtype) ? load_moment(source, base, i + n * WIDE)
                                              : load_wide_weight(source, source_master, i + n * WIDE);
        if (fs_is_8_bits(target.dtype)) {
            uint8_t *scales = args->scales[FS_TARGET] + span->first / FS_BLOCK;
            vw16 highs[WIDES_PER_BLOCK];
            store_moments(target, scales, i, highs, x, nearest);
            finish_moments(target, scales, i, highs);
        } else if (target_master.dtype == FUSESTEP_INT8) {
            store_weights(target, target_master, i, x, nearest);
        } else {
            FS_EACH_WIDE (n, 0) store_wide(target, target_master, i + n * WIDE, x[n]);
        }
    }
    if (target.streams || target_master.streams) stream_fence();
}
