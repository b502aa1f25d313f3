/* The libFuzzer target: builds a valid call, spoils a few of its fields, works out from the header's rules
 * what should happen, and holds the library to that. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "settings.h"
#include "spoil.h"
#include "trial.h"

enum { MAX_SPOILED = 4, MAX_REQUESTS = 8, MAX_WORKSPACE = 1 << 18 };

static uint32_t supported_isas;

static void exit_unless_all_was_reached(void) {
    const bool reached_all = report_reach();
    if (!reached_all) puts("The run was too short or too narrow: a line above starts with 0.");
    fflush(stdout);
    if (!reached_all) _exit(EXIT_FAILURE);
}

/* No thread of the library's pool ever starts, since a race would make runs differ. The tests cover those. */
static void set_up(void) {
    pthread_attr_t impossible;
    CHECK(pthread_attr_init(&impossible) == 0 &&
          pthread_attr_setstacksize(&impossible, (size_t)1 << 60) == 0);
    CHECK(pthread_setattr_default_np(&impossible) == 0);
    fusestep_info info = {sizeof info};
    CHECK_OK(fusestep_set_num_threads(2));
    CHECK_OK(fusestep_get_info(&info, NULL));
    supported_isas = info.supported_isas;
    if (getenv("FUZZ_REPORT")) atexit(exit_unless_all_was_reached);
}

/* A dirty block of exactly the size that it claims. Returns what the library should say to it. */
static verdict give_workspace(scene *s, input *in, void **block) {
    const fusestep_norm_args *table = &s->args->norm;
    const size_t needed = fusestep_workspace_bytes(table->tensors, table->count, table->stride);
    const verdict column = table_is_readable(s) ? judge_first_column(s) : (verdict){BIT(FUSESTEP_BAD_STRUCT)};
    CHECK_THAT(column.faults ? needed == 0 : needed > 0 || column.doubts, "the workspace needs %zu bytes",
               needed);
    CHECK(needed <= MAX_WORKSPACE);

    const size_t enough = needed ? needed : MAX_WORKSPACE / 16,
                 sizes[] = {enough - 1, enough - 8, enough / 2, 32, 0};
    const size_t bytes = one_in(in, 32) ? PICK(in, sizes) : enough;
    const int offset = one_in(in, 128) ? 1 + below(in, 8) : 0;
    *block = memset(malloc(bytes + offset), below(in, 256), bytes + offset);
    s->context->workspace = one_in(in, 128) ? NULL : (char *)*block + offset;
    s->context->workspace_bytes = bytes;
    const uint32_t small = !s->context->workspace || bytes < enough ? BIT(FUSESTEP_SMALL_WORKSPACE) : 0;
    return (verdict){.faults = small};
}

/* Where a tensor has been moved out of the arena, the call may only check. */
static void expose_tensors(scene *s, const footprint *f) {
    bool all_exist = f->complete;
    for (const piece *p = f->pieces; p < f->pieces + f->count; p++) {
        const bool exists = arena_holds(&s->data, p->bytes);
        if (exists) arena_expose(&s->data, p->bytes);
        all_exist &= exists;
    }
    if (!all_exist) s->context->flags |= FUSESTEP_CHECK_ONLY;
}

static void run_phases(scene *s, input *in, const footprint *f, verdict table, uint32_t threads) {
    progress p = {0};
    for (int i = 0; i < MAX_REQUESTS && (i == 0 || (p.planned && !p.applied) || one_in(in, 4)); i++) {
        if (i > 0 && one_in(in, 16))
            s->args->adamw.known_norm = s->args->adamw.known_norm ? NULL : s->known_norm;
        const request r = choose_request(in, &p);
        const bool plans = !r.by_chunks && r.phases & FUSESTEP_PLAN && r.phases < 2 * FUSESTEP_APPLY;
        if (plans) p = (progress){0};
        verdict v = plans ? table : (verdict){0};
        if (!r.by_chunks && r.phases & FUSESTEP_DECIDE && !table.faults) judge_step_scalars(s, &v);
        judge_request(s, &p, r, &v);
        v.doubts |= threads;
        if (run_trial(s, f, r, v) == FUSESTEP_OK && !(s->context->flags & FUSESTEP_CHECK_ONLY))
            note_success(s, &p, r);
        CHECK_EQUAL(fusestep_chunk_count(s->context), p.planned ? p.chunks : -1);
    }
}

static void run_scene(scene *s, input *in, verdict workspace) {
    static footprint f;
    footprint_clear(&f);
    const request whole = {FUSESTEP_STEP};
    const verdict entry = judge_entry(s, supported_isas);
    if (entry.faults) return (void)run_trial(s, &f, whole, entry);

    verdict table = workspace;
    if (!judge_table(s, &f, &table)) return;
    expose_tensors(s, &f);
    const bool starts_threads = s->large && !s->context->parallel_for && s->context->num_threads != 1;
    const uint32_t threads = starts_threads ? BIT(FUSESTEP_THREADS_FAILED) : 0;
    if (s->call == ADAMW) return run_phases(s, in, &f, table, threads);
    run_trial(s, &f, whole, (verdict){table.faults, table.doubts | threads});
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    static scene s;
    if (!supported_isas) set_up();
    /* What to spoil and which phases to run come first, so that a change of the scene does not shift them. */
    const size_t head = length < 64 ? length / 2 : 32;
    input events = input_of(bytes, head), setup = input_of(bytes + head, length - head);
    setup.hash ^= events.hash;
    if (seldom(&setup, 100)) return try_settings(&events), 0;

    describe_case("the scene");
    build_scene(&s, &setup);
    for (int spoiled = below(&events, 2 * MAX_SPOILED) - 2; spoiled > 0; spoiled -= 2) spoil(&events);
    void *block;
    run_scene(&s, &events, give_workspace(&s, &events, &block));
    free(block);
    return 0;
}
