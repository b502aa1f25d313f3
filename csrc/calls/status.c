/* The fixed texts, which every library has. */
#include "fusestep.h"

const char *fusestep_version(void) { return FS_VERSION; }

const char *fusestep_status_message(fusestep_status status) {
    switch (status) {
    case FUSESTEP_OK: return "no error";
    case FUSESTEP_BAD_STRUCT: return "a struct is missing, or its size or stride is impossible";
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
    case FUSESTEP_DEVICE_FAILED: return "the device or its driver failed";
    case FUSESTEP_NO_DEVICE: return "there is no CUDA driver or device";
    case FUSESTEP_SMALL_STACK: return "the calling thread has too little stack left";
    }
    return "unknown status";
}
