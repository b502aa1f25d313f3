/* How the formulas are declared, on the CPU and under nvcc. */
#pragma once

#ifdef __CUDACC__
#define FS_INLINE static __host__ __device__ __forceinline__
#else
#define FS_INLINE static inline __attribute__((always_inline))
#endif
