/* Makes one call, and checks its status and what it wrote. */
#pragma once

#include "phases.h"

fusestep_status run_trial(scene *s, const footprint *f, request r, verdict expected);

/* Counts a status, for the report. */
void note_status(fusestep_status status);

/* Prints how often each status came, and each call wrote. False if one that can never did. */
bool report_reach(void);
