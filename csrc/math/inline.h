/* How the formulas and kernels are declared, on the CPU and under nvcc. */
#pragma once

#ifdef __CUDACC__
#define FS_INLINE static __host__ __device__ __forceinline__
#else
#define FS_INLINE static inline __attribute__((always_inline))
#endif

/* The build names each copy of the kernels with FS_VARIANT, as in fs_update_avx2_f32. */
#define FS_JOIN(name, variant) fs_##name##_##variant
#define FS_EXPAND(name, variant) FS_JOIN(name, variant)
#define FS_NAME(name) FS_EXPAND(name, FS_VARIANT)
