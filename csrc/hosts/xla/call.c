#include "hosts/xla/call.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const void *fs_xla_find(const XLA_FFI_CallFrame *frame, const char *name, XLA_FFI_AttrType type) {
    const XLA_FFI_Attrs *attrs = &frame->attrs;
    for (int64_t i = 0; i < attrs->size; i++) {
        const XLA_FFI_ByteSpan *key = attrs->names[i];
        if (key->len != strlen(name) || memcmp(key->ptr, name, key->len) != 0) continue;
        return attrs->types[i] == type ? attrs->attrs[i] : NULL;
    }
    return NULL;
}

const XLA_FFI_Array *fs_xla_attribute(const fs_xla_call *call, const char *name, XLA_FFI_DataType dtype) {
    const XLA_FFI_Array *array = fs_xla_find(call->frame, name, XLA_FFI_AttrType_ARRAY);
    return array && array->dtype == dtype ? array : NULL;
}

XLA_FFI_Error *fs_xla_message(const XLA_FFI_Api *api, const char *message) {
    return api->XLA_FFI_Error_Create(&(XLA_FFI_Error_Create_Args){
        XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, message, XLA_FFI_Error_Code_INVALID_ARGUMENT});
}

fusestep_status fs_xla_refuse(fs_xla_call *call, fusestep_status status, const char *field) {
    call->fault.field = field;
    return status;
}

XLA_FFI_Error *fs_xla_error(const fs_xla_call *call, fusestep_status status) {
    if (status == FUSESTEP_OK) return NULL;
    const fusestep_fault *fault = &call->fault;
    char index[32] = "", message[512];
    if (fault->index >= 0) snprintf(index, sizeof index, "[%" PRId64 "]", fault->index);
    snprintf(message, sizeof message, "fusestep: %s%s%s%s: %s", fault->field ? fault->field : "call", index,
             fault->other_field ? ", " : "", fault->other_field ? fault->other_field : "",
             fusestep_status_message(status));
    return fs_xla_message(call->frame->api, message);
}

bool fs_xla_failed(const XLA_FFI_Api *api, XLA_FFI_Error *error) {
    if (!error) return false;
    api->XLA_FFI_Error_Destroy(
        &(XLA_FFI_Error_Destroy_Args){XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, NULL, error});
    return true;
}

static const XLA_FFI_Buffer *buffer_at(const XLA_FFI_CallFrame *frame, int64_t number) {
    if (number < 0 || number >= frame->args.size + frame->rets.size) return NULL;
    return number < frame->args.size ? frame->args.args[number] : frame->rets.rets[number - frame->args.size];
}

static int32_t dtype_of(const XLA_FFI_Buffer *buffer) {
    switch (buffer->dtype) {
    case XLA_FFI_DataType_F32: return FUSESTEP_FLOAT32;
    case XLA_FFI_DataType_F64: return FUSESTEP_FLOAT64;
    case XLA_FFI_DataType_F16: return FUSESTEP_FLOAT16;
    case XLA_FFI_DataType_BF16: return FUSESTEP_BFLOAT16;
    case XLA_FFI_DataType_S16: return FUSESTEP_INT16;
    case XLA_FFI_DataType_S8: return FUSESTEP_INT8;
    case XLA_FFI_DataType_U8: return FUSESTEP_UINT8;
    default: return -1; /* which the ABI refuses */
    }
}

static fusestep_tensor describe(const XLA_FFI_Buffer *buffer) {
    if (!buffer) return (fusestep_tensor){0};
    return (fusestep_tensor){.size = sizeof(fusestep_tensor),
                             .dtype = dtype_of(buffer),
                             .data = buffer->data,
                             .shape = buffer->dims,
                             .ndim = (int32_t)buffer->rank};
}

/* Fills in `call`. The caller frees the table and the workspace, even after a failure. */
static fusestep_status read_frame(fs_xla_call *call) {
    const XLA_FFI_Array *table = fs_xla_attribute(call, "table", XLA_FFI_DataType_S64),
                        *pointers = fs_xla_attribute(call, "pointers", XLA_FFI_DataType_S64);
    if (!table || !table->size || table->size % FS_XLA_COLUMNS || !pointers ||
        pointers->size != FS_XLA_POINTERS)
        return fs_xla_refuse(call, FUSESTEP_BAD_STRUCT, "attributes");
    for (int i = 0; i < FS_XLA_POINTERS; i++) {
        const XLA_FFI_Buffer *buffer = buffer_at(call->frame, ((const int64_t *)pointers->data)[i]);
        call->pointers[i] = buffer ? buffer->data : NULL;
    }

    call->count = (int64_t)(table->size / FS_XLA_COLUMNS);
    call->table = calloc((size_t)call->count, sizeof *call->table);
    if (!call->table) return fs_xla_refuse(call, FUSESTEP_SMALL_WORKSPACE, "malloc");
    const int64_t (*numbers)[FS_XLA_COLUMNS] = table->data;
    for (int64_t row = 0; row < call->count; row++)
        for (int column = 0; column < FS_XLA_COLUMNS; column++)
            call->table[row][column] = describe(buffer_at(call->frame, numbers[row][column]));

    /* Should this allocation fail, the ABI finds no workspace and says so. */
    call->context.workspace_bytes = fusestep_workspace_bytes(*call->table, call->count, sizeof *call->table);
    call->context.workspace = malloc(call->context.workspace_bytes);
    return FUSESTEP_OK;
}

bool fs_xla_answers_query(const XLA_FFI_CallFrame *frame) {
    if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) return false;
    XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
    metadata->api_version =
        (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return true;
}

XLA_FFI_Error *fs_xla_handle(XLA_FFI_CallFrame *frame, fs_xla_kernel *kernel) {
    if (fs_xla_answers_query(frame)) return NULL;
    fs_xla_call call = {.frame = frame,
                        .context = {.size = sizeof call.context, .fault = &call.fault},
                        .fault = {.size = sizeof call.fault, .index = -1}};
    XLA_FFI_Error *error = fs_xla_error(&call, read_frame(&call));
    if (!error) error = fs_xla_launch(&call, kernel);
    free(call.context.workspace);
    free(call.table);
    return error;
}
