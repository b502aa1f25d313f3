/* The key of stochastic rounding, from which math/noise.h makes each element's bits. */
#pragma once

#include <stdint.h>

#include "math/inline.h"

/* A bijection in which every bit reaches every other. The multipliers are MurmurHash3's. */
FS_INLINE uint32_t fs_stir(uint32_t key, uint32_t word) {
    uint32_t x = key + word + 0x9E3779B9u;
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
}

/* One for each tensor and step. `step` counts from 1; it and `position` are taken modulo 2^32. */
FS_INLINE uint32_t fs_noise_key(uint64_t seed, int64_t position, int64_t step) {
    uint32_t key = fs_stir(fs_stir(0, (uint32_t)seed), (uint32_t)(seed >> 32));
    return fs_stir(fs_stir(key, (uint32_t)position), (uint32_t)step);
}
