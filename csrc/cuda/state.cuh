/* Packets of weights and moments in every format, the compact ones included, which are float32's alone. */
#pragma once

#include "cuda/packet.cuh"

#include "cpu/weights.h"
#include "math/compact.h"
#include "math/outliers.h"

/* What a packet's elements are, at the precision of the arithmetic, and the words that round them. */
struct values {
    real of[FS_PACKET];
};
struct noise {
    uint32_t of[FS_PACKET];
};

FS_DEVICE uint8_t &byte_of(packet &p, int k) { return ((uint8_t *)&p)[k]; }

FS_DEVICE float from_halves(uint16_t high, uint16_t low) { return f32_from_bits((uint32_t)high << 16 | low); }

FS_DEVICE bool has_codes(const fs_device_tensor &tensor) { return SINGLE && fs_is_8_bits(tensor.dtype); }

/* ---- Weights ---- */

struct weights {
    packet visible, master;
};

FS_DEVICE real weight_of(weights &w, const fs_device_tensor &visible, const fs_device_tensor &master, int k) {
    if (!has_codes(master))
        return load_weight(items_of(w.visible, visible), items_of(w.master, master), k).of[0].part[0];
    return join_split(load_w16(items_of(w.visible, visible), k), (vw16)(byte_of(w.master, k) << 8)).part[0];
}

/* `word` rounds a 24-bit master. */
FS_DEVICE void set_weight(weights &w, const fs_device_tensor &visible, const fs_device_tensor &master, int k,
                          real x, uint32_t word) {
    if (!has_codes(master))
        return store_weight(items_of(w.visible, visible), items_of(w.master, master), k, packs{{pack{{x}}}});
    const wide_bits bits = {{fs_dither((float)x, word, 8)}};
    byte_of(w.master, k) = (uint8_t)(store_nearest(items_of(w.visible, visible), k, bits) >> 8);
}

FS_DEVICE void set_random_bfloat16(packet &p, const fs_device_tensor &tensor, int k, real x, uint32_t word) {
    store_u16(items_of(p, tensor), k, u32_high(fs_dither((float)x, word, 16)));
}

/* ---- Moments ---- */

struct moments {
    packet codes;
    uint8_t scale;
};

FS_DEVICE uint8_t &scale_of(const fs_device_tensor &tensor, place at) {
    return *in_global<uint8_t>(tensor.scales + (uint64_t)at.first / FUSESTEP_BLOCK);
}

FS_DEVICE moments fetch_moments(const fs_device_tensor &tensor, place at) {
    return {fetch(tensor, at), has_codes(tensor) && at.count > 0 ? scale_of(tensor, at) : (uint8_t)0};
}

FS_DEVICE real decode(moments &m, const fs_device_tensor &tensor, int k) {
    const vw16 base = fs_block_base(m.scale);
    const uint8_t code = byte_of(m.codes, k);
    return from_halves(tensor.dtype == FUSESTEP_INT8 ? fs_decode_signed((vw16)(int8_t)code, base)
                                                     : fs_decode_unsigned(code, base),
                       0);
}

/* The whole warp must call it. Neighbouring threads share a block. */
FS_DEVICE void deposit_codes(const fs_device_tensor &tensor, place at, const values &x, const noise &words) {
    constexpr int SHARERS = FUSESTEP_BLOCK / FS_PACKET;
    const bool is_signed = tensor.dtype == FUSESTEP_INT8;
    vw16 highs[FS_PACKET];
    uint32_t largest = 0;
    FS_EACH_ITEM(k) {
        highs[k] = u32_high(is_signed ? fs_dither_signed((float)x.of[k], words.of[k])
                                      : fs_dither_unsigned((float)x.of[k], words.of[k]));
        if (k < at.count && fs_high_magnitude(highs[k]) > largest) largest = fs_high_magnitude(highs[k]);
    }
    for (int distance = 1; distance < SHARERS; distance *= 2) {
        const uint32_t other = __shfl_xor_sync(~0u, largest, distance);
        if (other > largest) largest = other;
    }
    const uint8_t scale = fs_block_scale(largest, is_signed ? FS_SIGNED_SPAN : FS_UNSIGNED_SPAN);
    const vw16 base = fs_block_base(scale);
    packet codes = {};
    FS_EACH_ITEM(k)
    byte_of(codes, k) =
        (uint8_t)(is_signed ? fs_encode_signed(highs[k], base) : fs_encode_unsigned(highs[k], base));
    deposit(tensor, at, codes);
    /* Until all have read the old scale: a shuffle does not order memory accesses. */
    __syncwarp();
    if (threadIdx.x % SHARERS == 0 && at.count > 0) scale_of(tensor, at) = scale;
}

/* Applies math/outliers.h to moments that are about to be encoded. The whole warp must call it. */
FS_DEVICE void drop_outliers(values &m, values &v) {
    float largest = 0;
    FS_EACH_ITEM(k) largest = fmaxf(largest, (float)v.of[k]);
    if (!__any_sync(~0u, largest >= FS_HUGE_MOMENT)) return;
    fs_census census = {};
    FS_EACH_ITEM(k) fs_count_moment(&census, (float)v.of[k]);
    for (int distance = 1; distance < FUSESTEP_BLOCK / FS_PACKET; distance *= 2) {
        census.largest_ordinary =
            fmaxf(census.largest_ordinary, __shfl_xor_sync(~0u, census.largest_ordinary, distance));
        census.majority += __shfl_xor_sync(~0u, census.majority, distance);
    }
    FS_EACH_ITEM(k) {
        if (!fs_is_outlier((float)m.of[k], (float)v.of[k], census)) continue;
        m.of[k] = 0;
        v.of[k] = census.largest_ordinary;
    }
}

FS_DEVICE bool is_random_bfloat16(const fs_device_tensor &moment) {
    return SINGLE && moment.dtype == FUSESTEP_BFLOAT16;
}

FS_DEVICE real moment_of(moments &m, const fs_device_tensor &tensor, int k) {
    if (has_codes(tensor)) return decode(m, tensor, k);
    return item(m.codes, typed(is_random_bfloat16(tensor) ? FUSESTEP_BFLOAT16 : FS_REAL_DTYPE, tensor), k);
}

FS_DEVICE void deposit_moments(const fs_device_tensor &tensor, place at, const values &x,
                               const noise &words) {
    if (has_codes(tensor)) return deposit_codes(tensor, at, x, words);
    packet p = {};
    FS_EACH_ITEM(k) {
        if (is_random_bfloat16(tensor))
            set_random_bfloat16(p, tensor, k, x.of[k], words.of[k]);
        else
            set_item(p, typed(FS_REAL_DTYPE, tensor), k, x.of[k]);
    }
    deposit(tensor, at, p);
}
