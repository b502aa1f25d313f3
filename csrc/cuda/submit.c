#include "cuda/submit.h"

#include "cuda/staging.h"
#include "runtime/validate.h"

#define KNOWN_DEVICE_FLAGS                                                                                   \
    (FUSESTEP_HOST_RATES | FUSESTEP_HOST_MULTIPLIER | FUSESTEP_HOST_KNOWN_NORM | FUSESTEP_HOST_SKIP |        \
     FUSESTEP_HOST_STEPS | FUSESTEP_ANY_RATE)

enum { OLDEST_CAPABILITY = 75 }; /* sm_75, the oldest that meson.build compiles for */

fusestep_status fs_choose_target(fs_job *job) {
    const fusestep_device *device = job->context->device;
    FS_TRY(fs_check_struct(job, device, sizeof *device, "device", -1));
    if (device->flags & ~(uint32_t)KNOWN_DEVICE_FLAGS)
        return fs_fail(job, FUSESTEP_UNKNOWN_FIELD, "device", -1);
    FS_TRY(fs_require(job, device->ordinal >= 0, "ordinal", -1));
    return fs_require(job, (uintptr_t)device->workspace % 16 == 0, "device.workspace", -1);
}

size_t fusestep_device_workspace_bytes(const fusestep_tensor *tensors, int64_t count, size_t stride) {
    fs_device_layout layout;
    bool fits = fusestep_workspace_bytes(tensors, count, stride) &&
                fs_lay_out_device(tensors, count, stride, &layout);
    return fits ? layout.end : 0;
}

fusestep_status fusestep_device_count(int32_t *count, fusestep_fault *fault) {
    if (fault && fault->size < sizeof *fault) return FUSESTEP_BAD_STRUCT;
    if (!count) return fs_report(fault, FUSESTEP_BAD_VALUE, "count", -1);
    *count = 0;
    FS_TRY(FS_CUDA(fault, cudaGetDeviceCount, count));
    for (int ordinal = 0, major, minor; ordinal < *count; ordinal++) {
        FS_TRY(FS_CUDA(fault, cudaDeviceGetAttribute, &major, cudaDevAttrComputeCapabilityMajor, ordinal));
        FS_TRY(FS_CUDA(fault, cudaDeviceGetAttribute, &minor, cudaDevAttrComputeCapabilityMinor, ordinal));
        if (10 * major + minor >= OLDEST_CAPABILITY) return FUSESTEP_OK;
    }
    return fs_check_cuda(fault, "cudaGetDeviceCount", cudaErrorNoKernelImageForDevice);
}

static const void *kernel_of(const fs_launch *launch) {
    if (!fs_takes_chunks(launch->kernel)) return fs_row_kernel(launch->kernel);
    if (launch->variant >= FS_FIRST_COMMON) return fs_common_update_kernel(launch->variant);
    return (launch->variant == FS_SINGLE ? fs_chunk_kernel_f32 : fs_chunk_kernel_f64)(launch->kernel);
}

/* A kernel is loaded at its first use, which can fail. Asking about them all first keeps that from coming
 * between a step's counts and its weights. What can still fail there has ended the device's context. */
static fusestep_status launch_all(const fusestep_context *context, fs_schedule *schedule) {
    const fs_launch *const end = schedule->launches + schedule->launch_count;
    struct cudaFuncAttributes unused;
    for (const fs_launch *launch = schedule->launches; launch < end; launch++)
        FS_TRY(FS_CUDA(context->fault, cudaFuncGetAttributes, &unused, kernel_of(launch)));
    void *arguments[] = {&schedule->work};
    for (const fs_launch *launch = schedule->launches; launch < end; launch++) {
        schedule->work.first_block = launch->first_block;
        const dim3 grid = {launch->blocks, 1, 1}, block = {FS_THREADS, 1, 1};
        FS_TRY(FS_CUDA(context->fault, cudaLaunchKernel, kernel_of(launch), grid, block, arguments, 0,
                       context->device->stream));
    }
    return FUSESTEP_OK;
}

static fusestep_status enqueue(const fs_job *job, const fs_request *request, const fs_device_layout *layout,
                               unsigned long long cuda_context) {
    fs_staging *staging;
    fs_schedule schedule;
    FS_TRY(fs_claim_staging(job->context, cuda_context, fs_image_bytes(layout), &staging));
    fs_plan_launches(job, request, layout, fs_staging_memory(staging), &schedule);
    FS_TRY(fs_upload(job->context, staging, schedule.table, schedule.table_bytes));
    return launch_all(job->context, &schedule);
}

/* The context comes first, since any call of the runtime may start one on the current device. */
static fusestep_status enqueue_in_context(const fs_job *job, const fs_request *request,
                                          const fs_device_layout *layout) {
    fs_context_switch entered;
    FS_TRY(fs_enter_stream_context(job->context, &entered));
    /* While any thread captures, CUDA forbids pinning memory and querying events, unless this thread opts
     * out. */
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    fusestep_status status = FS_CUDA(job->context->fault, cudaThreadExchangeStreamCaptureMode, &mode);
    if (!status) {
        status = enqueue(job, request, layout, entered.id);
        cudaThreadExchangeStreamCaptureMode(&mode);
    }
    fs_restore_context(&entered);
    return status;
}

fusestep_status fs_submit(const fs_job *job, const fs_request *request) {
    const fusestep_device *device = job->context->device;
    fs_device_layout layout;
    if (!fs_lay_out_device(job->table.first_column, job->table.count, job->table.stride, &layout))
        return fs_fail(job, FUSESTEP_BAD_VALUE, "count", -1);
    if (!device->workspace || device->workspace_bytes < layout.end)
        return fs_fail(job, FUSESTEP_SMALL_WORKSPACE, "device.workspace_bytes", -1);
    if (fs_checks_only(job) || !request->kernels) return FUSESTEP_OK;
    return enqueue_in_context(job, request, &layout);
}
