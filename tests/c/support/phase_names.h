/* Short names for the phases of a step. */
#pragma once

#include "fusestep.h"

enum {
    PLAN = FUSESTEP_PLAN,
    MEASURE = FUSESTEP_MEASURE,
    COLLECT = FUSESTEP_COLLECT,
    DECIDE = FUSESTEP_DECIDE,
    APPLY = FUSESTEP_APPLY
};
