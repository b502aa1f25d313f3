/* Facts about the storage formats. */
#pragma once

#include <stdbool.h>

#include "fusestep.h"
#include "math/inline.h"

FS_INLINE bool fs_is_8_bits(int32_t dtype) { return dtype == FUSESTEP_INT8 || dtype == FUSESTEP_UINT8; }

FS_INLINE int fs_dtype_bytes(int32_t dtype) {
    return dtype == FUSESTEP_FLOAT64 ? 8 : dtype == FUSESTEP_FLOAT32 ? 4 : fs_is_8_bits(dtype) ? 1 : 2;
}
