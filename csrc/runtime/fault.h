/* How a refusal is noted, and travels up to the caller. */
#pragma once

#include "fusestep.h"

#define FS_TRY(call)                                                                                         \
    do {                                                                                                     \
        fusestep_status status_ = (call);                                                                    \
        if (status_ != FUSESTEP_OK) return status_;                                                          \
    } while (0)

/* Field by field, as CUDA's C++ includes this too. */
static inline fusestep_status fs_report(fusestep_fault *fault, fusestep_status status, const char *field,
                                        int64_t index) {
    if (!fault) return status;
    fault->dtypes = 0;
    fault->field = field;
    fault->index = index;
    fault->other_field = NULL;
    fault->other_index = -1;
    return status;
}
