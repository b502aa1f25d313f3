/* Loads and stores of the compact formats. Their kernels take a tile through several short loops, which the
 * processor overlaps far better than one long one. For FS_BITS 32 only. */
#pragma once

#include "cpu/weights.h"
#include "math/compact.h"

enum { TILE = 512, WIDES_PER_BLOCK = FS_BLOCK / WIDE };

/* `n` counts the tile's wides, and `block` is the first of each block's. */
#define FS_EACH_BLOCK(block, wides) for (int block = 0; block < (wides); block += WIDES_PER_BLOCK)
#define FS_EACH_WIDE(n, block) for (int at_ = 0, n = block; at_ < WIDES_PER_BLOCK; at_++, n++)

/* A float of any dtype, with a master of full precision or none. */
FS_INLINE wide load_wide(fs_array array, fs_array master, int64_t i) {
    if (array.dtype == FUSESTEP_BFLOAT16 && !master.dtype) return join(load_w16(array, i), w16_splat(0));
    return to_wide(load_weight(array, master, i));
}

FS_INLINE void store_wide(fs_array array, fs_array master, int64_t i, wide x) {
    store_weight(array, master, i, from_wide(x));
}

FS_INLINE wide_bits dither(wide x, wide_bits noise, int dropped) {
    x = with_one_nan(x);
    FS_EACH_WIDE_PART (k) noise.part[k] = fs_dither_number(x.part[k], noise.part[k], dropped);
    return noise;
}

/* ---- Weights ---- */

FS_INLINE wide load_wide_weight(fs_array weight, fs_array master, int64_t i) {
    if (master.dtype == FUSESTEP_INT16) return join_split(load_w16(weight, i), load_w16(master, i));
    if (master.dtype == FUSESTEP_INT8)
        return join_split(load_w16(weight, i), (vw16)(w16_load_u8(master.data + i) << 8));
    return load_wide(weight, master, i);
}

/* Stores the block that starts at element i. A bfloat16 weight is rounded by `noise`, unless its master is
 * whole. */
FS_INLINE void store_weights(fs_array weight, fs_array master, int64_t i, const wide *x,
                             const wide_bits *noise) {
    vw16 residuals[WIDES_PER_BLOCK];
    FS_EACH_WIDE (n, 0) {
        if (master.dtype == FUSESTEP_INT16) {
            store_split(weight, master, i + n * WIDE, x[n]);
        } else if (master.dtype == FUSESTEP_INT8) {
            residuals[n] = store_nearest(weight, i + n * WIDE, dither(x[n], noise[n], 8)) >> 8;
        } else if (weight.dtype == FUSESTEP_BFLOAT16 && !master.dtype) {
            store_w16(weight, i + n * WIDE, w16_high(dither(x[n], noise[n], 16).part));
        } else {
            store_wide(weight, master, i + n * WIDE, x[n]);
        }
    }
    if (master.dtype == FUSESTEP_INT8) w16_store_bytes(master.data + i, residuals, false);
}

/* ---- Moments ---- */

/* Of the block that starts at element i. */
FS_INLINE vw16 load_base(fs_array moment, const uint8_t *scales, int64_t i) {
    return fs_block_base(fs_is_8_bits(moment.dtype) ? scales[(uint64_t)i / FS_BLOCK] : 0);
}

FS_INLINE wide load_moment(fs_array moment, vw16 base, int64_t i) {
    if (moment.dtype == FUSESTEP_INT8)
        return join(fs_decode_signed(w16_load_i8(moment.data + i), base), w16_splat(0));
    if (moment.dtype == FUSESTEP_UINT8)
        return join(fs_decode_unsigned(w16_load_u8(moment.data + i), base), w16_splat(0));
    return load_wide(moment, (fs_array){0}, i);
}

/* Dithers a block into `highs`, and returns its scale. */
FS_INLINE uint8_t dither_block(bool is_signed, vw16 *highs, const wide *x, const wide_bits *noise) {
    vw16 largest = w16_splat(0);
    FS_EACH_WIDE (n, 0) {
        wide_bits bits;
        FS_EACH_WIDE_PART (k)
            bits.part[k] = is_signed ? fs_dither_signed(x[n].part[k], noise[n].part[k])
                                     : fs_dither_unsigned(x[n].part[k], noise[n].part[k]);
        highs[n] = w16_high(bits.part);
        vw16 magnitude = is_signed ? fs_high_magnitude(highs[n]) : highs[n];
        largest = n ? w16_max(largest, magnitude) : magnitude;
    }
    return fs_block_scale(w16_largest(largest), is_signed ? FS_SIGNED_REACH : FS_UNSIGNED_REACH);
}

/* Stores the block that starts at element i, as float32 or bfloat16. Of codes it stores only the scale, which
 * takes so long to find that they are better left in `highs`, for finish_moments in a later loop. */
FS_INLINE void store_moments(fs_array moment, uint8_t *scales, int64_t i, vw16 *highs, const wide *x,
                             const wide_bits *noise) {
    if (fs_is_8_bits(moment.dtype))
        scales[(uint64_t)i / FS_BLOCK] = dither_block(moment.dtype == FUSESTEP_INT8, highs, x, noise);
    else
        store_weights(moment, (fs_array){0}, i, x, noise);
}

FS_INLINE void finish_moments(fs_array moment, const uint8_t *scales, int64_t i, const vw16 *highs) {
    if (!fs_is_8_bits(moment.dtype)) return;
    const bool is_signed = moment.dtype == FUSESTEP_INT8;
    vw16 codes[WIDES_PER_BLOCK], base = load_base(moment, scales, i);
    FS_EACH_WIDE (n, 0)
        codes[n] = is_signed ? fs_encode_signed(highs[n], base) : fs_encode_unsigned(highs[n], base);
    w16_store_bytes(moment.data + i, codes, is_signed);
}
