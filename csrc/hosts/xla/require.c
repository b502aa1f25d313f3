/* The CPU's handler that raises an error if a condition fails. kernels/xla/assertions.py is the other side.
 */
#include <stdio.h>

#include "hosts/xla/call.h"

static void *data_of(const void *buffer) { return ((const XLA_FFI_Buffer *)buffer)->data; }

/* The operands are the condition and the float32 that it is about. The result is an int32 zero. */
FUSESTEP_API XLA_FFI_Error *fusestep_xla_require(XLA_FFI_CallFrame *frame) {
    if (fs_xla_answers_query(frame)) return NULL;
    const XLA_FFI_ByteSpan *rule = fs_xla_find(frame, "rule", XLA_FFI_AttrType_STRING);
    if (!rule || frame->args.size != 2 || frame->rets.size != 1)
        return fs_xla_message(frame->api, "fusestep: a check is malformed");
    *(int32_t *)data_of(frame->rets.rets[0]) = 0;
    if (*(const bool *)data_of(frame->args.args[0])) return NULL;
    char message[512];
    snprintf(message, sizeof message, "fusestep: %.*s, but is %g", (int)rule->len, rule->ptr,
             (double)*(const float *)data_of(frame->args.args[1]));
    return fs_xla_message(frame->api, message);
}
