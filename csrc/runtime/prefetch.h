/* Finds how far ahead each kind of kernel should prefetch, by timing a few of the chunks that it runs anyway.
 *
 * No constant will do: a Zen 4 is fastest at 256 bytes, where a Zen 5 loses a fifth of its speed against
 * 2,048. The distance changes no result. */
#pragma once

#include "math/kernel.h"

enum {
    FS_USUAL_AHEAD = 1024, /* bytes, until there has been a contest, and in tiles */
    /* A contest recurs, in case the last one met page faults or a busy machine. It takes 3% of the chunks. */
    FS_CHUNKS_PER_CONTEST = 4096,
    FS_CONTEST_CHUNKS = 128
};

typedef struct {
    int64_t ahead;
    int sample; /* the chunk's place in the contest, or -1 if it needs no timing */
} fs_trial;

int64_t fs_best_ahead(fs_kernel_kind kind);

/* Call this for each long, dense chunk. */
fs_trial fs_start_trial(fs_kernel_kind kind);

/* Call this for each trial that is a sample. `cost` is its time for each element, in any unit. */
void fs_end_trial(fs_kernel_kind kind, fs_trial trial, float cost);
