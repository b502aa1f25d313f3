/* Works one slice into another: a scatter's update, or a part of a sparse gradient. */
#include "cpu/kernels.h"
#include "cpu/pack.h"

#include "math/adamw.h"

FS_INLINE vreal combined(int64_t op, vreal x, vreal term) {
    switch (op) {
    case FUSESTEP_SCATTER_ADD: return x + term;
    case FUSESTEP_SCATTER_SUB: return x - term;
    case FUSESTEP_SCATTER_MUL: return x * term;
    case FUSESTEP_SCATTER_DIV: return x / term;
    case FUSESTEP_SCATTER_MIN: return vselect(vless(term, x), term, x);
    default: return vselect(vless(x, term), term, x);
    }
}

void FS_NAME(combine)(const fs_span *span, void *untyped) {
    const fs_combine_args args = *(const fs_combine_args *)untyped;
    const fs_array sum = in_place(span->arrays[FS_SUM].dtype, span->arrays[FS_SUM]);
    const fs_array term = span->arrays[FS_TERM];
    for (int64_t i = 0, length = span->length; i < length; i += FS_LANES) {
        pack x = load(sum, i), y = load(term, i);
        FS_EACH_PART (k) {
            if (args.scaling) y.part[k] = fs_clip(y.part[k], args.scaling, true);
            x.part[k] = combined(args.op, x.part[k], y.part[k]);
        }
        store(sum, i, x);
    }
}
