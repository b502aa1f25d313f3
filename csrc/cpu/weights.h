/* Loads and stores of weights with their masters. A split master is worked on in 16-bit halves, of which a
 * vector holds twice as many, so these move WIDE elements at a time. */
#pragma once

#include "cpu/pack.h"

enum { WIDE = FS_LANES * FS_WIDE_PARTS };

#define FS_EACH_WIDE_PART(k) for (int k = 0; k < FS_WIDE_PARTS; k++)

/* WIDE elements, in memory's order. */
typedef struct {
    pack of[FS_WIDE_PARTS];
} packs;

/* WIDE elements, in the order that w16_join gives. */
typedef struct {
    vf32 part[FS_WIDE_PARTS];
} wide;

typedef struct {
    vu32 part[FS_WIDE_PARTS];
} wide_bits;

FS_INLINE wide to_wide(packs p) {
    wide x;
    FS_EACH_WIDE_PART (k) x.part[k] = to_f32(p.of[k], false);
    f32_reorder(x.part);
    return x;
}

FS_INLINE packs from_wide(wide x) {
    packs p;
    f32_reorder(x.part);
    FS_EACH_WIDE_PART (k) p.of[k] = from_f32(x.part[k]);
    return p;
}

FS_INLINE vw16 load_w16(fs_array array, int64_t i) {
    vw16 x;
    memcpy(&x, array.data + 2 * i, sizeof x);
    return x;
}

FS_INLINE void store_w16(fs_array array, int64_t i, vw16 x) { memcpy(array.data + 2 * i, &x, sizeof x); }

FS_INLINE wide join(vw16 high, vw16 low) {
    wide x;
    w16_join(x.part, high, low);
    return x;
}

FS_INLINE wide join_split(vw16 weight, vw16 residual) {
    const vw16 low = fs_master_low(weight, residual);
    return join(fs_master_high(weight, low), low);
}

FS_INLINE wide with_one_nan(wide x) {
    if (__builtin_expect(f32_any_nan(x.part), false))
        FS_EACH_WIDE_PART (k) x.part[k] = f32_from_bits(fs_bits_with_one_nan(x.part[k]));
    return x;
}

/* Stores a split master's weight, and returns its residual. */
FS_INLINE vw16 store_nearest(fs_array weight, int64_t i, wide_bits bits) {
    const vw16 low = w16_low(bits.part);
    store_w16(weight, i, fs_nearest_weight(w16_high(bits.part), low));
    return low;
}

FS_INLINE void store_split(fs_array weight, fs_array residual, int64_t i, wide x) {
    wide_bits bits;
    x = with_one_nan(x);
    FS_EACH_WIDE_PART (k) bits.part[k] = f32_bits(x.part[k]);
    store_w16(residual, i, store_nearest(weight, i, bits));
}

/* A weight at full precision: joined with its master, if that has a dtype. */
FS_INLINE packs load_weight(fs_array weight, fs_array master, int64_t i) {
    if (master.dtype == FUSESTEP_INT16)
        return from_wide(join_split(load_w16(weight, i), load_w16(master, i)));
    packs p;
    FS_EACH_WIDE_PART (k) {
        const int64_t at = i + k * FS_LANES;
        p.of[k] = master.dtype == FUSESTEP_FLOAT32
                      ? from_f32(fs_join_float16(f32_from_half(load_u16(weight, at)), load_f32(master, at)))
                      : load(weight, at);
    }
    return p;
}

FS_INLINE void store_weight(fs_array weight, fs_array master, int64_t i, packs p) {
    if (master.dtype == FUSESTEP_INT16) {
        store_split(weight, master, i, to_wide(p));
        return;
    }
    FS_EACH_WIDE_PART (k) {
        const int64_t at = i + k * FS_LANES;
        if (master.dtype == FUSESTEP_FLOAT32) {
            store_u16(weight, at, half_from_f32(to_f32(p.of[k], false)));
            store_f32(master, at, to_f32(p.of[k], false));
        } else {
            store(weight, at, p.of[k]);
        }
    }
}
