/* Stands in for the part of CUDA's driver that libfusestep_cuda looks up. */
#pragma once

#include "cuda_runtime_api.h"

typedef struct emulated_context *CUcontext;
typedef int CUdevice;

#ifdef __cplusplus
extern "C" {
#endif

cudaError_t cuCtxGetCurrent(CUcontext *context);
cudaError_t cuCtxSetCurrent(CUcontext context);
cudaError_t cuCtxGetDevice(CUdevice *ordinal);
cudaError_t cuCtxGetId(CUcontext context, unsigned long long *id);
cudaError_t cuStreamGetCtx(cudaStream_t stream, CUcontext *context);

#ifdef __cplusplus
}
#endif
