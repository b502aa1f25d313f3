/* Lets a host compiler take the kernels' source. A block's threads are fibers (threads.cc). */
#pragma once

#include <math.h>
#include <string.h>

#include "cuda_runtime_api.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __shared__ static /* one block runs at a time */

/* Aligned as on the device, so that UBSan reports what would fault there. */
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

extern dim3 threadIdx, blockIdx;

void __syncthreads();

/* Waits for the lanes in `mask`, and returns what lane ^ distance gave. */
uint64_t exchange_in_warp(unsigned mask, uint64_t value, int distance);

template <typename T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = exchange_in_warp(mask, bits, distance);
    memcpy(&value, &bits, sizeof value);
    return value;
}

unsigned __ballot_sync(unsigned mask, bool vote);

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }

#define __popc __builtin_popcount

inline void __syncwarp() { exchange_in_warp(~0u, 0, 0); }

/* Runs one block. A barrier or shuffle that some thread never reaches aborts. */
void run_block(void (*body)(void *), void *argument, unsigned threads);
