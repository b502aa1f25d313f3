/* Whether whole multiples of some strides can add up to a value in a range: the exact question behind
 * "do these two strided views share a byte?". */
#pragma once

#include "fusestep.h"

typedef struct {
    int64_t stride; /* positive */
    int64_t steps;  /* it is taken 0 to `steps` times */
} fs_term;

/* Returns FUSESTEP_OVERLAP if a sum lies in [low, high] and FUSESTEP_OK if none does. The problem is
 * NP-hard, so a contrived one gets FUSESTEP_MAY_OVERLAP. Reorders `terms`, at most 2 * FS_MAX_NDIM. */
fusestep_status fs_reaches(fs_term *terms, int count, int64_t low, int64_t high);
