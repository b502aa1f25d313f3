/* Lets XLA's CPU runtime call the CUDA handlers: it supplies what only a GPU's runtime has, over the
 * emulator. */
#include <stdlib.h>
#include <string.h>

#include "emulator/controls.h"
#include "hosts/xla/call.h"

#define STREAM ((void *)0x51)

static XLA_FFI_Error *get_stream(XLA_FFI_Stream_Get_Args *args) {
    emulator_place_stream(STREAM, 1, false);
    args->stream = STREAM;
    return NULL;
}

static XLA_FFI_Error *get_ordinal(XLA_FFI_DeviceOrdinal_Get_Args *args) {
    args->device_ordinal = 1;
    return NULL;
}

static XLA_FFI_Error *allocate(XLA_FFI_DeviceMemory_Allocate_Args *args) {
    args->data = memset(malloc(args->size), 0xFF, args->size);
    return NULL;
}

/* In the stream's order, as XLA reuses memory. Work on any other stream is never run. */
static XLA_FFI_Error *release(XLA_FFI_DeviceMemory_Free_Args *args) {
    emulator_wait(STREAM);
    free(args->data);
    return NULL;
}

static XLA_FFI_Error *as_on_a_gpu(XLA_FFI_Handler *handler, XLA_FFI_CallFrame *frame) {
    const XLA_FFI_Api *cpu = frame->api;
    XLA_FFI_Api gpu = *cpu;
    gpu.XLA_FFI_Stream_Get = get_stream;
    gpu.XLA_FFI_DeviceOrdinal_Get = get_ordinal;
    gpu.XLA_FFI_DeviceMemory_Allocate = allocate;
    gpu.XLA_FFI_DeviceMemory_Free = release;
    frame->api = &gpu;
    XLA_FFI_Error *error = handler(frame);
    frame->api = cpu;
    return error;
}

#define WRAP(kernel)                                                                                         \
    XLA_FFI_Handler fusestep_xla_##kernel;                                                                   \
    XLA_FFI_Error *emulated_##kernel(XLA_FFI_CallFrame *frame) {                                             \
        return as_on_a_gpu(fusestep_xla_##kernel, frame);                                                    \
    }
WRAP(update)
WRAP(norm)
WRAP(accumulate)
