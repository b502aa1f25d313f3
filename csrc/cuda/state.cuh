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

/* Sixteen-bit work takes a packet as two pairs, which start at elements 0 and 2. */
#define FS_EACH_PAIR(k) _Pragma("unroll") for (int k = 0; k < FS_PACKET; k += WIDE)

/* A pair of a packet's bytes, as 16-bit lanes: extended by their signs, by zeros, or in the high halves. */
FS_DEVICE vw16 signed_bytes(const packet &p, int k) {
    return {k ? pick_bytes<0xB3A2>(p.low.x, 0) : pick_bytes<0x9180>(p.low.x, 0)};
}
FS_DEVICE vw16 unsigned_bytes(const packet &p, int k) {
    return {k ? pick_bytes<0x4342>(p.low.x, 0) : pick_bytes<0x4140>(p.low.x, 0)};
}
FS_DEVICE vw16 high_bytes(const packet &p, int k) {
    return {k ? pick_bytes<0x3424>(p.low.x, 0) : pick_bytes<0x1404>(p.low.x, 0)};
}

FS_DEVICE bool has_codes(const fs_device_tensor &tensor) { return SINGLE && fs_is_8_bits(tensor.dtype); }

/* ---- Weights ---- */

struct weights {
    packet visible, master;
};

FS_DEVICE values values_of(weights &w, const fs_device_tensor &visible, const fs_device_tensor &master) {
    const fs_array items = items_of(w.visible, visible);
    values x;
    FS_EACH_PAIR(k) {
        const packs pair = has_codes(master)
                               ? from_wide(join_split(load_w16(items, k), high_bytes(w.master, k)))
                               : load_weight(items, items_of(w.master, master), k);
        FS_EACH_WIDE_PART (i) x.of[k + i] = pair.of[i].part[0];
    }
    return x;
}

/* `words` round a 24-bit master. */
FS_DEVICE weights weights_of(const values &x, const fs_device_tensor &visible, const fs_device_tensor &master,
                             const noise &words) {
    weights w = {};
    const fs_array items = items_of(w.visible, visible);
    if (!has_codes(master)) {
        FS_EACH_PAIR(k)
        store_weight(items, items_of(w.master, master), k, packs{{pack{{x.of[k]}}, pack{{x.of[k + 1]}}}});
        return w;
    }
    vw16 residuals[FS_PACKET / WIDE];
    FS_EACH_PAIR(k) {
        wide_bits bits;
        FS_EACH_WIDE_PART (i) bits.part[i] = fs_dither((float)x.of[k + i], words.of[k + i], 8);
        residuals[k / WIDE] = store_nearest(items, k, bits);
    }
    w.master.low.x = pick_bytes<0x7531>(residuals[0].bits, residuals[1].bits);
    return w;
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

FS_DEVICE values decode(const moments &m, const fs_device_tensor &tensor) {
    const vw16 base = fs_block_base(m.scale);
    values x;
    FS_EACH_PAIR(k) {
        const wide pair =
            join(tensor.dtype == FUSESTEP_INT8 ? fs_decode_signed(signed_bytes(m.codes, k), base)
                                               : fs_decode_unsigned(unsigned_bytes(m.codes, k), base),
                 vw16{});
        FS_EACH_WIDE_PART (i) x.of[k + i] = pair.part[i];
    }
    return x;
}

/* The whole warp must call it. Neighbouring threads share one scale. */
FS_DEVICE void deposit_codes(const fs_device_tensor &tensor, place at, const values &x, const noise &words) {
    constexpr int SHARERS = FUSESTEP_BLOCK / FS_PACKET;
    const bool is_signed = tensor.dtype == FUSESTEP_INT8;
    vu32 dithered[FS_PACKET];
    FS_EACH_ITEM(k) {
        dithered[k] = k >= at.count ? 0
                      : is_signed   ? fs_dither_signed((float)x.of[k], words.of[k])
                                    : fs_dither_unsigned((float)x.of[k], words.of[k]);
    }
    const vw16 first = w16_high(dithered), second = w16_high(dithered + WIDE);
    uint32_t largest = w16_largest(w16_max(fs_high_magnitude(first), fs_high_magnitude(second)));
    for (int distance = 1; distance < SHARERS; distance *= 2) {
        const uint32_t other = __shfl_xor_sync(~0u, largest, distance);
        if (other > largest) largest = other;
    }
    const uint8_t scale = fs_block_scale(largest, is_signed ? FS_SIGNED_REACH : FS_UNSIGNED_REACH);
    const vw16 base = fs_block_base(scale);
    const auto encode = [&](vw16 high) {
        return is_signed ? fs_encode_signed(high, base) : fs_encode_unsigned(high, base);
    };
    packet codes = {};
    codes.low.x = pick_bytes<0x6420>(encode(first).bits, encode(second).bits);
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

FS_DEVICE values values_of(moments &m, const fs_device_tensor &tensor) {
    if (has_codes(tensor)) return decode(m, tensor);
    values x;
    FS_EACH_ITEM(k)
    x.of[k] = item(m.codes, typed(is_random_bfloat16(tensor) ? FUSESTEP_BFLOAT16 : FS_REAL_DTYPE, tensor), k);
    return x;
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
