/* What the library says about itself. */
#include "runtime/dispatch.h"
#include "runtime/thread_count.h"
#include "runtime/validate.h"

const char *fusestep_version(void) { return FS_VERSION; }

fusestep_status fusestep_get_info(fusestep_info *info, fusestep_fault *fault) {
    if (fault && fault->size < sizeof *fault) return FUSESTEP_BAD_STRUCT;
    if (!info || info->size < sizeof *info) return fs_report(fault, FUSESTEP_BAD_STRUCT, "info", -1);
    info->supported_isas = fs_supported_isas();
    fusestep_status threads_status = fs_describe_threads(info, fault);
    FS_TRY(fs_default_isa(&info->isa, fault));
    return threads_status;
}

const char *fusestep_status_message(fusestep_status status) {
    switch (status) {
    case FUSESTEP_OK: return "no error";
    case FUSESTEP_BAD_STRUCT: return "a struct is missing, or its size or stride is too small";
    case FUSESTEP_UNKNOWN_FIELD: return "a field or flag of a newer library is set";
    case FUSESTEP_BAD_VALUE: return "a value is out of range, or conflicts with another";
    case FUSESTEP_MISSING_TENSOR: return "a tensor is missing";
    case FUSESTEP_BAD_DTYPE: return "a tensor has the wrong dtype";
    case FUSESTEP_BAD_LAYOUT: return "a tensor has no memory, or an impossible shape or strides";
    case FUSESTEP_SHAPE_MISMATCH: return "the tensors of a row differ in shape";
    case FUSESTEP_READ_ONLY: return "an output is read-only";
    case FUSESTEP_OVERLAP: return "an output shares memory with another tensor or itself";
    case FUSESTEP_MAY_OVERLAP: return "an output's strides are too intricate to rule out shared memory";
    case FUSESTEP_SMALL_WORKSPACE: return "the workspace is too small";
    case FUSESTEP_BAD_PHASE: return "a phase of the step ran out of order";
    case FUSESTEP_UNSUPPORTED_ISA: return "this CPU lacks the instruction set";
    case FUSESTEP_BAD_ENVIRONMENT: return "an environment variable is malformed";
    case FUSESTEP_THREADS_FAILED: return "the system refused to start a thread";
    case FUSESTEP_BAD_INDEX: return "an index is out of range or out of order";
    }
    return "unknown status";
}
