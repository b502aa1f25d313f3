#include "phases.h"

#include "support/phase_names.h"

#define IN_ORDER(holds) require(v, holds, FUSESTEP_BAD_PHASE)

request choose_request(input *in, const progress *p) {
    static const uint32_t at_first[] = {FUSESTEP_STEP, FUSESTEP_STEP, PLAN, PLAN | MEASURE,
                                        PLAN | MEASURE | DECIDE};
    static const uint32_t after_a_plan[] = {MEASURE | DECIDE | APPLY, MEASURE,       COLLECT, DECIDE,
                                            COLLECT | DECIDE,         DECIDE | APPLY};
    request r = {.by_chunks = one_in(in, p->planned ? 2 : 32)};
    if (one_in(in, 8))
        r.phases = one_in(in, 8) ? BIT(below(in, 32)) : (uint32_t)below(in, 32);
    else if (p->decided || r.by_chunks)
        r.phases = p->decided ? APPLY : MEASURE;
    else
        r.phases = p->planned ? PICK(in, after_a_plan) : PICK(in, at_first);
    if (r.by_chunks) {
        const int64_t firsts[] = {0, 0, 0, 1, 1, 2, p->chunks, -1, INT64_MIN, INT64_MAX};
        const int64_t ends[] = {p->chunks, p->chunks, p->chunks, 1, 1, 2, 0, p->chunks + 1, -1, INT64_MAX};
        r.first = PICK(in, firsts);
        r.end = PICK(in, ends);
    }
    return r;
}

static bool needs_measures(const scene *s) {
    const uint32_t needing = FUSESTEP_CLIP_TENSOR_NORM | FUSESTEP_CLIP_GLOBAL_NORM | FUSESTEP_SKIP_NONFINITE;
    return s->args->adamw.flags & needing && !s->args->adamw.known_norm;
}

static uint64_t chunks_in(int64_t first, int64_t end) {
    return (UINT64_C(1) << end) - (UINT64_C(1) << first);
}

static void judge_chunks(const progress *p, request r, verdict *v) {
    IN_ORDER(p->planned && !p->applied && r.phases == (p->decided ? APPLY : MEASURE));
    const bool in_range = r.first >= 0 && r.first <= r.end && r.end <= p->chunks;
    require(v, in_range, FUSESTEP_BAD_VALUE);
    if (in_range && r.phases == APPLY) IN_ORDER(!(p->applied_chunks & chunks_in(r.first, r.end)));
}

void judge_request(const scene *s, const progress *p, request r, verdict *v) {
    if (r.by_chunks) return judge_chunks(p, r, v);
    require(v, r.phases < 2 * APPLY, FUSESTEP_UNKNOWN_FIELD);
    IN_ORDER(r.phases && (p->planned || r.phases & PLAN) && !p->applied);
    IN_ORDER(!p->decided || r.phases == APPLY);
    if (r.phases & APPLY) IN_ORDER((p->decided || r.phases & DECIDE) && !p->applied_chunks);
    if (p->measured || r.phases & MEASURE) return;

    /* Nothing has been measured in one go. */
    if (r.phases & PLAN) IN_ORDER(!(r.phases & COLLECT));
    if (!needs_measures(s)) return;
    if (r.phases & COLLECT) {
        IN_ORDER(p->measured_chunks == chunks_in(0, p->chunks));
    } else if (!p->collected) {
        IN_ORDER(!p->measured_chunks);
        IN_ORDER(!(r.phases & DECIDE) || s->args->adamw.sum_squares);
    }
}

void note_success(const scene *s, progress *p, request r) {
    if (r.by_chunks) {
        if (r.phases == APPLY) p->applied_chunks |= chunks_in(r.first, r.end);
        if (r.phases == MEASURE && needs_measures(s)) p->measured_chunks |= chunks_in(r.first, r.end);
        return;
    }
    if (r.phases & PLAN) {
        *p = (progress){.planned = true, .chunks = fusestep_chunk_count(s->context)};
        CHECK(p->chunks >= 0 && p->chunks <= MAX_CHUNKS);
    }
    p->measured |= r.phases & MEASURE && needs_measures(s);
    p->collected |= r.phases & COLLECT && needs_measures(s);
    p->decided |= (r.phases & DECIDE) != 0;
    p->applied |= (r.phases & APPLY) != 0;
}
