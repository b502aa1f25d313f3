/* Copies between dtypes, with or without masters. */
#include "cpu/kernels.h"
#include "cpu/weights.h"

FS_INLINE void cast(const fs_span *span, int32_t from, int32_t to, bool has_masters) {
    const fs_array none = {0};
    const fs_array source = as(from, span->arrays[FS_SOURCE]), target = as(to, span->arrays[FS_TARGET]);
    const fs_array source_master = has_masters ? span->arrays[FS_SOURCE_MASTER] : none;
    const fs_array target_master = has_masters ? span->arrays[FS_TARGET_MASTER] : none;
    const int64_t ahead = span->ahead;
    for (int64_t block = 0, length = span->length; block < length; block += FS_BLOCK) {
        prefetch(source, block, ahead);
        for (int n = 0; n < FS_BLOCK; n += WIDE)
            store_weight(target, target_master, block + n, load_weight(source, source_master, block + n));
    }
    if (target.streams || target_master.streams) stream_fence();
}

FS_INLINE void cast_from(const fs_span *span, int32_t from) {
    switch (span->arrays[FS_TARGET].dtype) {
    case FUSESTEP_FLOAT16: cast(span, from, FUSESTEP_FLOAT16, false); break;
    case FUSESTEP_BFLOAT16: cast(span, from, FUSESTEP_BFLOAT16, false); break;
    case FUSESTEP_FLOAT32: cast(span, from, FUSESTEP_FLOAT32, false); break;
    default: cast(span, from, FS_REAL_DTYPE, false);
    }
}

void FS_NAME(cast)(const fs_span *span, void *args) {
    (void)args;
    int32_t from = span->arrays[FS_SOURCE].dtype;
    if (span->arrays[FS_SOURCE_MASTER].data || span->arrays[FS_TARGET_MASTER].data) {
        cast(span, from, span->arrays[FS_TARGET].dtype, true);
        return;
    }
    switch (from) {
    case FUSESTEP_FLOAT16: cast_from(span, FUSESTEP_FLOAT16); break;
    case FUSESTEP_BFLOAT16: cast_from(span, FUSESTEP_BFLOAT16); break;
    case FUSESTEP_FLOAT32: cast_from(span, FUSESTEP_FLOAT32); break;
    default: cast_from(span, FS_REAL_DTYPE);
    }
}
