/* What follows the update of elements [start, end), in any format: the copy out and the zeroing. */
#pragma once

#include "cpu/pack.h"

FS_INLINE void finish_blocks(fs_array param, fs_array grad, fs_array cast_out, bool zeroes_grad,
                             int64_t start, int64_t end) {
    if (cast_out.data)
        for (int64_t i = start; i < end; i += FS_LANES) store(cast_out, i, load(param, i));
    if (zeroes_grad)
        for (int64_t line = 0; line < (end - start) * fs_dtype_bytes(grad.dtype); line += 64)
            memset(address(grad, start) + line, 0, 64);
}
