/* Queues a call on XLA's stream, with scratch memory from XLA's allocator. Nothing here waits for the device.
 */
#include "fusestep_cuda.h"
#include "hosts/xla/call.h"

enum { WORKSPACE_ALIGNMENT = 16 };

XLA_FFI_Error *fs_xla_launch(fs_xla_call *call, fs_xla_kernel *kernel) {
    if (call->pointers[FS_XLA_SETTINGS])
        return fs_xla_error(call, fs_xla_refuse(call, FUSESTEP_BAD_VALUE, "settings on the device"));
    const XLA_FFI_Api *api = call->frame->api;
    XLA_FFI_ExecutionContext *ctx = call->frame->ctx;
    XLA_FFI_Stream_Get_Args stream = {.struct_size = XLA_FFI_Stream_Get_Args_STRUCT_SIZE, .ctx = ctx};
    XLA_FFI_DeviceOrdinal_Get_Args ordinal = {.struct_size = XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE,
                                              .ctx = ctx};
    XLA_FFI_DeviceMemory_Allocate_Args scratch = {
        .struct_size = XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE,
        .ctx = ctx,
        .size = fusestep_device_workspace_bytes(*call->table, call->count, sizeof *call->table),
        .alignment = WORKSPACE_ALIGNMENT};
    XLA_FFI_Error *error = api->XLA_FFI_Stream_Get(&stream);
    if (!error) error = api->XLA_FFI_DeviceOrdinal_Get(&ordinal);
    if (!error) error = api->XLA_FFI_DeviceMemory_Allocate(&scratch);
    if (error) return error;

    const fusestep_device device = {.size = sizeof device,
                                    .ordinal = ordinal.device_ordinal,
                                    .stream = stream.stream,
                                    .workspace = scratch.data,
                                    .workspace_bytes = scratch.size,
                                    .flags = FUSESTEP_ANY_RATE};
    call->context.device = &device;
    fusestep_status status = kernel(call);
    /* XLA hands memory out again in the stream's order, so it may go back while the work is still queued. */
    error = api->XLA_FFI_DeviceMemory_Free(&(XLA_FFI_DeviceMemory_Free_Args){
        XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE, NULL, ctx, scratch.size, scratch.data});
    if (status == FUSESTEP_OK) return error;
    fs_xla_failed(api, error);
    return fs_xla_error(call, status);
}
