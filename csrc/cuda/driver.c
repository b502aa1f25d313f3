#include "cuda/driver.h"

#include <pthread.h>

#include "runtime/validate.h"

fusestep_status fs_check_cuda(fusestep_fault *fault, const char *call, cudaError_t error) {
    if (error == cudaSuccess) return FUSESTEP_OK;
    bool missing = error == cudaErrorNoDevice || error == cudaErrorInsufficientDriver ||
                   error == cudaErrorStubLibrary || error == cudaErrorInvalidDevice ||
                   error == cudaErrorNoKernelImageForDevice;
    fusestep_status status =
        fs_report(fault, missing ? FUSESTEP_NO_DEVICE : FUSESTEP_DEVICE_FAILED, call, error);
    if (fault) fault->other_field = cudaGetErrorString(error);
    return status;
}

/* The runtime does not show contexts, so these functions come from the driver. They are looked up, not
 * linked, so that the library still loads on a machine with no driver. */
#define DRIVER_FUNCTIONS(X)                                                                                  \
    X(cuCtxGetCurrent) X(cuCtxSetCurrent) X(cuCtxGetDevice) X(cuCtxGetId) X(cuStreamGetCtx)

#define DECLARE(name) __typeof__(name) *name;
static struct {
    DRIVER_FUNCTIONS(DECLARE)
    cudaError_t lookup_error;
} driver;

/* The driver numbers its errors as the runtime does. */
#define DRIVER(fault, function, ...)                                                                         \
    fs_check_cuda(fault, #function, (cudaError_t)driver.function(__VA_ARGS__))

static void look_up(const char *name, void **function) {
#if CUDART_VERSION >= 12050
    cudaError_t error = cudaGetDriverEntryPointByVersion(name, function, 12000, cudaEnableDefault, NULL);
#else
    cudaError_t error = cudaGetDriverEntryPoint(name, function, cudaEnableDefault, NULL);
#endif
    if (!error && !*function) error = cudaErrorInsufficientDriver;
    if (error) driver.lookup_error = error;
}

static void look_up_driver(void) {
#define LOOK_UP(name) look_up(#name, (void **)&driver.name);
    DRIVER_FUNCTIONS(LOOK_UP)
}

static bool is_default_stream(cudaStream_t stream) {
    return !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

/* A default stream belongs to whichever context is current. That is the caller's if it lies on the call's
 * device, and otherwise that device's primary context. */
static fusestep_status switch_context(const fusestep_context *call, CUcontext callers) {
    const fusestep_device *device = call->device;
    const bool has_own_context = !is_default_stream(device->stream);
    CUcontext context = callers;
    CUdevice ordinal = -1;
    if (has_own_context) FS_TRY(DRIVER(call->fault, cuStreamGetCtx, device->stream, &context));
    if (context != callers) FS_TRY(DRIVER(call->fault, cuCtxSetCurrent, context));
    if (context) FS_TRY(DRIVER(call->fault, cuCtxGetDevice, &ordinal));
    if (ordinal == device->ordinal) return FUSESTEP_OK;
    if (has_own_context) return fs_report(call->fault, FUSESTEP_BAD_VALUE, "device.stream", -1);
    return FS_CUDA(call->fault, cudaSetDevice, device->ordinal);
}

fusestep_status fs_enter_stream_context(const fusestep_context *call, fs_context_switch *entered) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, look_up_driver);
    FS_TRY(fs_check_cuda(call->fault, "cudaGetDriverEntryPoint", driver.lookup_error));
    FS_TRY(DRIVER(call->fault, cuCtxGetCurrent, &entered->callers));
    fusestep_status status = switch_context(call, entered->callers);
    if (!status) status = DRIVER(call->fault, cuCtxGetId, NULL, &entered->id);
    if (status) fs_restore_context(entered);
    return status;
}

void fs_restore_context(const fs_context_switch *entered) { driver.cuCtxSetCurrent(entered->callers); }
