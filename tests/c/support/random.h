/* Seeded numbers and hashes that are the same on every machine. */
#pragma once

#include <stdint.h>

/* A bijection in which each bit affects all others. */
static inline uint64_t scramble(uint64_t x) {
    for (int round = 0; round < 2; round++) x = (x ^ x >> 32) * UINT64_C(0xD6E8FEB86659FD93);
    return x ^ x >> 32;
}

static inline uint64_t hash_in(uint64_t hash, uint64_t word) { return scramble(hash + 1) ^ word; }

static inline uint64_t random_bits(uint64_t *seed) { return scramble(*seed += UINT64_C(0x9E3779B97F4A7C15)); }

static inline int64_t random_below(uint64_t *seed, int64_t end) {
    return (int64_t)(random_bits(seed) % (uint64_t)end);
}

/* In [0, 1). */
static inline double random_fraction(uint64_t *seed) { return (double)(random_bits(seed) >> 11) * 0x1p-53; }
