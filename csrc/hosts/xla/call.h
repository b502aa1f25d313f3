/* One custom call from XLA, seen as a table of the C ABI. kernels/xla/native/custom_calls.py is the other
 * side.
 *
 * Buffers are numbered through the operands and then the results, and -1 is none. Two attributes name them:
 * "table" has a row of FS_XLA_COLUMNS for each leaf, and "pointers" has one entry for each FS_XLA_POINTERS.
 */
#pragma once

#include <stdbool.h>
#include <xla/ffi/api/c_api.h>

#include "fusestep.h"

/* The first is the table's first column: parameters, sums, or the tensors of a norm. */
enum {
    FS_XLA_FIRST,
    FS_XLA_GRAD,
    FS_XLA_M,
    FS_XLA_V,
    FS_XLA_V_MAX,
    FS_XLA_MASTER,
    FS_XLA_M_SCALES,
    FS_XLA_V_SCALES,
    FS_XLA_V_MAX_SCALES,
    FS_XLA_COLUMNS
};

enum {
    FS_XLA_MEASURES,   /* float64: every row's sum of squares, then every row's largest magnitude */
    FS_XLA_MULTIPLIER, /* float64 */
    FS_XLA_COUNTS,     /* int64: the one step count, or each sum's terms */
    FS_XLA_RATES,      /* float64, for each group */
    FS_XLA_SETTINGS,   /* float64, on the host: stands in for the attribute of that name */
    FS_XLA_SKIP,       /* int32 */
    FS_XLA_RESULT,     /* a fusestep_result */
    FS_XLA_POINTERS
};

typedef struct {
    XLA_FFI_CallFrame *frame;
    int64_t count;
    fusestep_tensor (*table)[FS_XLA_COLUMNS];
    void *pointers[FS_XLA_POINTERS];
    fusestep_context context;
    fusestep_fault fault;
} fs_xla_call;

/* A kernel calls the ABI once, with call->context. */
typedef fusestep_status fs_xla_kernel(fs_xla_call *call);

/* All of a handler but its kernel. */
XLA_FFI_Error *fs_xla_handle(XLA_FFI_CallFrame *frame, fs_xla_kernel *kernel);

/* XLA asks a handler for its version when it is registered. Answers, and returns whether that was the call.
 */
bool fs_xla_answers_query(const XLA_FFI_CallFrame *frame);

/* The attribute of this name and type, or NULL. */
const void *fs_xla_find(const XLA_FFI_CallFrame *frame, const char *name, XLA_FFI_AttrType type);

/* The array attribute of this name and type, or NULL. */
const XLA_FFI_Array *fs_xla_attribute(const fs_xla_call *call, const char *name, XLA_FFI_DataType dtype);

/* Returns the status, with `field` as the fault. */
fusestep_status fs_xla_refuse(fs_xla_call *call, fusestep_status status, const char *field);

/* An error for a handler to return, which JAX raises. */
XLA_FFI_Error *fs_xla_message(const XLA_FFI_Api *api, const char *message);

/* The error that names the call's fault, or NULL for FUSESTEP_OK. */
XLA_FFI_Error *fs_xla_error(const fs_xla_call *call, fusestep_status status);

/* Whether there was an error, which is then released. */
bool fs_xla_failed(const XLA_FFI_Api *api, XLA_FFI_Error *error);

/* Each platform's part: adds its threads or its stream to call->context, and runs the kernel. */
XLA_FFI_Error *fs_xla_launch(fs_xla_call *call, fs_xla_kernel *kernel);
