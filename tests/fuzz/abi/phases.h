/* The order in which fusestep.h lets the phases of a step run. */
#pragma once

#include "rules.h"

/* One call: fusestep_adamw, or fusestep_adamw_chunks on [first, end). */
typedef struct {
    uint32_t phases;
    bool by_chunks;
    int64_t first, end;
} request;

enum { MAX_CHUNKS = 32 };

/* What has run on a workspace. All zero is nothing. */
typedef struct {
    bool planned, measured, collected, decided, applied;
    int64_t chunks;
    uint64_t measured_chunks, applied_chunks; /* a bit for each */
} progress;

/* Mostly one that may come next. */
request choose_request(input *in, const progress *p);

/* A request that plans needs a `p` of all zero. */
void judge_request(const scene *s, const progress *p, request r, verdict *v);

void note_success(const scene *s, progress *p, request r);
