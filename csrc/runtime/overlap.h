/* Finds outputs that share memory. Exact, so interleaved views of one buffer pass.
 * Both return FUSESTEP_OK, FUSESTEP_OVERLAP or FUSESTEP_MAY_OVERLAP. */
#pragma once

#include "runtime/job.h"

fusestep_status fs_overlaps_itself(const fusestep_tensor *tensor);

/* Uses up `extents`, and room for as many again behind them. The first culprit is an output. */
fusestep_status fs_find_overlap(fs_extent *extents, int64_t count, fs_extent culprits[2]);
