#include "trial.h"

#include <sanitizer/asan_interface.h>
#include <stdio.h>

/* The statuses after FUSESTEP_BAD_INDEX are the CUDA library's. */
static int64_t statuses[FUSESTEP_BAD_INDEX + 1], writes[CALLS + 1 /* by chunks */];

void note_status(fusestep_status status) {
    CHECK((int)status < LENGTH_OF(statuses));
    statuses[status]++;
}

bool report_reach(void) {
    bool reached_all = true;
    for (int status = 0; status < LENGTH_OF(statuses); status++) {
        printf("%9ld calls returned: %s\n", statuses[status], fusestep_status_message(status));
        reached_all &= statuses[status] > 0;
    }
    for (int c = 0; c < LENGTH_OF(writes); c++) {
        printf("%9ld calls of fusestep_%s wrote\n", writes[c],
               c < CALLS ? signatures[c].name : "adamw_chunks");
        reached_all &= writes[c] > 0;
    }
    return reached_all;
}

static fusestep_status call_library(call c, const void *args, const fusestep_context *context, request r) {
    switch (c) {
    case NORM: return fusestep_norm(args, context);
    case ACCUMULATE: return fusestep_accumulate(args, context);
    case CLIP: return fusestep_clip(args, context);
    case SCALE: return fusestep_scale(args, context);
    case CAST: return fusestep_cast(args, context);
    case GATHER: return fusestep_gather(args, context);
    case SCATTER: return fusestep_scatter(args, context);
    case COALESCE: return fusestep_coalesce(args, context);
    default:
        return r.by_chunks ? fusestep_adamw_chunks(args, r.phases, r.first, r.end, context)
                           : fusestep_adamw(args, r.phases, context);
    }
}

/* A struct that says it is too short may really be. */
static void guard_past_size(const void *start, size_t known_size) {
    const size_t size = start ? *(const uint32_t *)start : known_size, kept = size < 4 ? 4 : size;
    if (kept < known_size) ASAN_POISON_MEMORY_REGION((const char *)start + kept, known_size - kept);
}

#define ALLOW(pointer, count) arena_allow(&s->records, pointer, (size_t)(count) * sizeof *(pointer))
#define ALLOW_PAST_SIZE(pointer)                                                                             \
    arena_allow(&s->records, (const uint32_t *)(pointer) + 1, sizeof *(pointer) - 4)

static void allow_step_records(scene *s, const fusestep_adamw_args *args, uint32_t phases) {
    if (phases & (FUSESTEP_MEASURE | FUSESTEP_COLLECT) || (phases & FUSESTEP_DECIDE && args->terms))
        ALLOW(args->sum_squares, args->count), ALLOW(args->largest, args->count);
    if (!(phases & FUSESTEP_DECIDE)) return;
    ALLOW(args->terms, args->count), ALLOW(args->batches, 1);
    if (args->result) ALLOW_PAST_SIZE(args->result);
    for (int64_t row = 0; row < args->count; row++)
        if (tensor_at(s, GRADS, row))
            arena_allow(&s->records, row_at(s, row)->steps, args->flags & FUSESTEP_FLOAT_STEPS ? 4 : 8);
}

static void allow_records(scene *s, const arguments *args, request r) {
    const int64_t count = args->norm.count;
    if (s->call == NORM)
        ALLOW(args->norm.sum_squares, count), ALLOW(args->norm.largest, count), ALLOW(args->norm.norm, 1);
    if (s->call == CLIP && args->clip.flags != FUSESTEP_CLIP_VALUE) ALLOW(args->clip.norm, 1);
    if (s->call == ADAMW && !r.by_chunks) allow_step_records(s, &args->adamw, r.phases);
    if (s->call == COALESCE) {
        ALLOW(args->coalesce.sum_counts, count);
        for (int64_t row = 0; row < count; row++)
            ALLOW(args->coalesce.sum_indices[row], 3 * tensor_at(s, 0, row)->shape[0]);
    }
    if (s->call == ACCUMULATE) {
        const fusestep_accumulate_args *sum = &args->accumulate;
        ALLOW(sum->sum_squares, count), ALLOW(sum->largest, count), ALLOW(sum->terms, count);
        ALLOW(sum->norm, 1), ALLOW(sum->batches, 1);
    }
}

static void allow_elements(scene *s, const footprint *f, request r) {
    for (const piece *p = f->pieces; p < f->pieces + f->count; p++) {
        const bool left_alone = s->call == ADAMW && (!(r.phases & FUSESTEP_APPLY) ||
                                                     (p->column != CAST_OUT && !tensor_at(s, GRADS, p->row)));
        if (p->written && !left_alone)
            arena_allow(&s->data, (void *)p->bytes.low, p->bytes.high - p->bytes.low);
    }
}

fusestep_status run_trial(scene *s, const footprint *f, request r, verdict expected) {
    const fusestep_context context = *s->context;
    fusestep_fault *fault = context.fault && context.fault->size >= sizeof *fault ? context.fault : NULL;
    if (fault) fault->field = NULL;
    arena_guard(&s->records), arena_guard(&s->data);
    guard_past_size(s->args, signatures[s->call].args_size);
    guard_past_size(s->context, sizeof context), guard_past_size(context.fault, sizeof *fault);
    const fusestep_status status = call_library(s->call, s->args, s->context, r);
    arena_unguard(&s->records), arena_unguard(&s->data);

    note_status(status);
    describe_case("fusestep_%s%s, phases %u: %s, in %s[%ld]", signatures[s->call].name,
                  r.by_chunks ? "_chunks" : "", r.phases, fusestep_status_message(status),
                  fault && fault->field ? fault->field : "", fault ? fault->index : -1);
    CHECK_THAT(BIT(status) & (expected.doubts | (expected.faults ? expected.faults : BIT(FUSESTEP_OK))),
               "the status should be among the bits %#x",
               expected.faults ? expected.faults : BIT(FUSESTEP_OK));
    if (status != FUSESTEP_OK && fault && context.size >= sizeof context) {
        CHECK_THAT(fault->field, "the fault names nothing");
        ALLOW_PAST_SIZE(fault);
    } else if (status == FUSESTEP_OK && !(context.flags & FUSESTEP_CHECK_ONLY)) {
        writes[r.by_chunks ? CALLS : s->call] += arena_changed(s->call == NORM ? &s->records : &s->data);
        allow_records(s, s->args, r);
        allow_elements(s, f, r);
    }
    arena_check_the_rest(&s->records), arena_check_the_rest(&s->data);
    return status;
}
