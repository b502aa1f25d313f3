/* Reductions over a thread block, in an order that is fixed, so that the bits are too. */
#pragma once

#include <cuda_runtime.h>

#include "cuda/work.h"

#define FS_DEVICE static __device__ __forceinline__

/* Declares a kernel of which `blocks` thread blocks must fit on a multiprocessor, which caps its registers.
 */
#define FS_KERNEL_OF(blocks) static __global__ __launch_bounds__(FS_THREADS, blocks) void

enum { WARP = 32 };

/* Every thread of the thread block must call it, and each gets the result. `combine` is commutative. */
template <typename T, typename Combine> FS_DEVICE T reduce(T value, Combine combine) {
    __shared__ T of_warp[FS_THREADS / WARP];
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(~0u, value, distance));
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < FS_THREADS / WARP; warp++) value = combine(value, of_warp[warp]);
    __syncthreads(); /* before a later call writes `of_warp` */
    return value;
}

FS_DEVICE double block_sum(double value) {
    return reduce(value, [](double a, double b) { return a + b; });
}

/* Not for NaN. */
template <typename T> FS_DEVICE T block_max(T value) {
    return reduce(value, [](T a, T b) { return a > b ? a : b; });
}
