/* A running sum of squares, held in registers, lane for lane as in fs_lanes. */
#pragma once

#include "cpu/pack.h"

#define FS_PACKS (FS_BLOCK / FS_LANES)

#define FS_EACH_SUM(n, k)                                                                                    \
    _Pragma("GCC unroll 8") for (int n = 0; n < FS_PACKS; n++) for (int k = 0; k < FS_F64_PARTS; k++)

typedef char vf64_bytes[sizeof(vf64)];

typedef struct {
    vf64 sums[FS_PACKS][FS_F64_PARTS];
    vreal largest;
} squares;

FS_INLINE squares resume_squares(const fs_lanes *lanes) {
    squares s;
    FS_EACH_SUM(n, k) {
        vf64 sum; /* copied one by one, or the compiler would keep the sums in memory */
        memcpy(&sum, (const vf64_bytes *)lanes->squares + n * FS_F64_PARTS + k, sizeof sum);
        s.sums[n][k] = sum;
    }
    s.largest = vsplat((real)lanes->largest);
    return s;
}

/* `n` is the pack's place in its block. */
FS_INLINE void add_squares(squares *s, int n, pack x) {
#if FS_BITS == 32
    /* The square of a float32 is exact in float64, so a fused multiply-add gives the same bits. */
    vf64 wide[FS_F64_PARTS];
    f64_from_f32(wide, x.part[0]);
    for (int k = 0; k < FS_F64_PARTS; k++) s->sums[n][k] = f64_add_square(s->sums[n][k], wide[k]);
#else
    FS_EACH_PART (k) s->sums[n][k] += x.part[k] * x.part[k];
#endif
}

FS_INLINE void note_largest(squares *s, pack x) {
    FS_EACH_PART (k) s->largest = vmax(s->largest, vabs(x.part[k]));
}

FS_INLINE void suspend_squares(fs_lanes *lanes, squares s) {
    real largest[FS_LANES / FS_PARTS];
    FS_EACH_SUM(n, k) {
        const vf64 sum = s.sums[n][k];
        memcpy((vf64_bytes *)lanes->squares + n * FS_F64_PARTS + k, &sum, sizeof sum);
    }
    const vreal by_lane = s.largest;
    memcpy(largest, &by_lane, sizeof largest);
    for (int lane = 1; lane < FS_LANES / FS_PARTS; lane++)
        largest[0] = largest[lane] > largest[0] ? largest[lane] : largest[0];
    lanes->largest = largest[0];
}
