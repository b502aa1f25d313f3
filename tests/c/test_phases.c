/* A step taken in phases, or by ranges of chunks, is the same step. */
#include <math.h>
#include <pthread.h>

#include "support/phase_names.h"
#include "support/refusal.h"

static table *small_step(void) { return TABLE(full_recipe(ADAMW), ORDINARY, 40, 0, 70); }

static fusestep_status run_chunks(table *t, uint32_t phase, int64_t first, int64_t end) {
    return fusestep_adamw_chunks(&t->args.adamw, phase, first, end, prepared_context(t));
}

static void check_against_one_call(table *actual, table *expected) {
    CHECK_OK(run(expected));
    check_same_and_free(actual, expected);
}

TEST_ON_EACH_ISA(phases_may_be_split_among_calls_in_any_way) {
    const uint32_t order[] = {PLAN, MEASURE, DECIDE, APPLY};
    FOR_EACH_RECIPE (r)
        for (unsigned ends_call = 8; r->call == ADAMW && ends_call < 16; ends_call++) {
            table *t = TABLE(*r, ORDINARY, 40, 0, 70);
            for (uint32_t i = 0, phases = 0; i < 4; i++) {
                phases |= order[i];
                if (!(ends_call >> i & 1)) continue;
                CHECK_OK(run_phases(t, phases));
                phases = 0;
            }
            check_against_one_call(t, TABLE(*r, ORDINARY, 40, 0, 70));
        }
}

TEST(each_phase_writes_only_its_own_outputs) {
    table *t = small_step(), *untouched = small_step();
    CHECK_OK(run_phases(t, PLAN | MEASURE));
    check_same(t, untouched);
    CHECK_OK(run_phases(t, DECIDE));
    for (int64_t row = 0; row < t->count; row++) check_same_row(t, untouched, row);
    CHECK(t->steps[0] == 1 && t->result.steps == 1);
    table_free(t);
    table_free(untouched);
}

typedef struct {
    table *table;
    uint32_t phase;
    int64_t first, end;
} range;

static void *run_range(void *work) {
    const range *r = work;
    CHECK_OK(run_chunks(r->table, r->phase, r->first, r->end));
    return NULL;
}

/* The last chunks first, and all ranges at once. */
static void run_in_ranges(table *t, uint32_t phase) {
    const int64_t chunks = fusestep_chunk_count(&t->context);
    CHECK(chunks > 4);
    range ranges[] = {{t, phase, 3, chunks}, {t, phase, 2, 3}, {t, phase, 2, 2}, {t, phase, 0, 2}};
    pthread_t threads[LENGTH_OF(ranges)];
    for (int i = 0; i < LENGTH_OF(ranges); i++)
        CHECK(pthread_create(&threads[i], NULL, run_range, &ranges[i]) == 0);
    for (int i = 0; i < LENGTH_OF(ranges); i++) pthread_join(threads[i], NULL);
}

TEST_ON_EACH_ISA(ranges_of_chunks_may_run_at_once_on_host_threads) {
    table *t = parallel_table(full_recipe(ADAMW));
    CHECK_OK(run_phases(t, PLAN));
    run_in_ranges(t, MEASURE);
    CHECK_OK(run_phases(t, COLLECT | DECIDE));
    run_in_ranges(t, APPLY);
    check_against_one_call(t, parallel_table(full_recipe(ADAMW)));
}

static table *measured_for_the_host(void) {
    table *t = small_step();
    t->args.adamw.sum_squares = t->sum_squares;
    t->args.adamw.largest = t->largest;
    CHECK_OK(run_phases(t, PLAN | MEASURE));
    return t;
}

TEST(decide_reads_the_sums_as_the_host_left_them) {
    table *t = measured_for_the_host(), *told = small_step();
    t->sum_squares[0] += 1000;
    const double norm = sqrt(t->sum_squares[0] + t->sum_squares[1] + t->sum_squares[2]);
    CHECK_OK(run_phases(t, DECIDE | APPLY));
    for (int64_t row = 0; row < t->count; row++) t->sum_squares[row] = t->largest[row] = 0;
    told->args.adamw.known_norm = &norm;
    check_against_one_call(t, told);
}

TEST(the_host_can_still_force_a_skip_after_measuring) {
    const int32_t skip = 1;
    const double infinity = INFINITY;
    for (int way = 0; way < 4; way++) {
        table *t = measured_for_the_host();
        if (way == 0) t->args.adamw.skip = &skip;
        if (way == 1) t->args.adamw.known_norm = &infinity;
        if (way == 2) t->sum_squares[2] = NAN;
        if (way == 3) t->largest[2] = INFINITY;
        CHECK_OK(run_phases(t, DECIDE | APPLY));
        CHECK(t->result.skipped && t->steps[0] == 0);
        table_free(t);
    }
}

TEST(phases_out_of_order_are_refused) {
    const struct {
        uint32_t done, refused;
    } cases[] = {{0, PLAN | APPLY},
                 {0, PLAN | DECIDE},
                 {0, PLAN | COLLECT},
                 {PLAN, 0},
                 {PLAN, DECIDE},
                 {PLAN, MEASURE | APPLY},
                 {PLAN | MEASURE, APPLY},
                 {PLAN | MEASURE | DECIDE, DECIDE},
                 {PLAN | MEASURE | DECIDE, MEASURE},
                 {PLAN | MEASURE | DECIDE, DECIDE | APPLY},
                 {FUSESTEP_STEP, APPLY},
                 {FUSESTEP_STEP, MEASURE}};
    for (int i = 0; i < LENGTH_OF(cases); i++) {
        describe_case("%u after %u", cases[i].refused, cases[i].done);
        table *t = small_step();
        if (cases[i].done) CHECK_OK(run_phases(t, cases[i].done));
        CHECK_REFUSED(t, run_phases(t, cases[i].refused), FUSESTEP_BAD_PHASE, "phases", -1);
        table_free(t);
    }
}

static void check_has_no_plan(table *t) {
    CHECK_EQUAL(fusestep_chunk_count(prepared_context(t)), -1);
    CHECK_REFUSED(t, run_phases(t, MEASURE | DECIDE | APPLY), FUSESTEP_BAD_PHASE, "workspace", -1);
    CHECK_REFUSED(t, run_chunks(t, MEASURE, 0, 1), FUSESTEP_BAD_PHASE, "workspace", -1);
}

TEST(later_phases_need_a_plan_that_passed) {
    table *t = small_step();
    check_has_no_plan(t);

    CHECK_OK(run_phases(t, PLAN));
    t->groups[0].beta1 = 2;
    CHECK_EQUAL(run_phases(t, PLAN), FUSESTEP_BAD_VALUE);
    check_has_no_plan(t);

    t->groups[0].beta1 = 0.5;
    CHECK_OK(run_phases(t, PLAN));
    fusestep_norm_args another_call = {sizeof another_call, .count = t->count, sizeof(fusestep_tensor),
                                       t->tensors[M]};
    CHECK_OK(fusestep_norm(&another_call, &t->context));
    check_has_no_plan(t);
    table_free(t);
}

TEST(later_phases_refuse_another_table) {
    table *t = small_step();
    CHECK_OK(run_phases(t, PLAN));
    t->args.adamw.count--;
    CHECK_REFUSED(t, run_phases(t, MEASURE), FUSESTEP_BAD_PHASE, "workspace", -1);
    table_free(t);
}

TEST(later_phases_refuse_a_shorter_workspace) {
    table *t = small_step();
    CHECK_OK(run_phases(t, PLAN));
    t->context.workspace_bytes--;
    CHECK_REFUSED(t, run_phases(t, MEASURE), FUSESTEP_SMALL_WORKSPACE, "workspace_bytes", -1);
    table_free(t);
}

TEST(ranges_out_of_order_or_bounds_are_refused) {
    table *t = small_step();
    CHECK_OK(run_phases(t, PLAN));
    const int64_t chunks = fusestep_chunk_count(&t->context);
    CHECK_REFUSED(t, run_chunks(t, APPLY, 0, chunks), FUSESTEP_BAD_PHASE, "phase", -1);
    CHECK_REFUSED(t, run_chunks(t, DECIDE, 0, chunks), FUSESTEP_BAD_PHASE, "phase", -1);
    CHECK_OK(run_phases(t, MEASURE | DECIDE));
    CHECK_REFUSED(t, run_chunks(t, MEASURE, 0, chunks), FUSESTEP_BAD_PHASE, "phase", -1);
    CHECK_REFUSED(t, run_chunks(t, APPLY, -1, chunks), FUSESTEP_BAD_VALUE, "first", -1);
    CHECK_REFUSED(t, run_chunks(t, APPLY, 1, 0), FUSESTEP_BAD_VALUE, "first", -1);
    CHECK_REFUSED(t, run_chunks(t, APPLY, 0, chunks + 1), FUSESTEP_BAD_VALUE, "end", -1);
    CHECK_OK(run_phases(t, APPLY));
    CHECK_REFUSED(t, run_chunks(t, APPLY, 0, chunks), FUSESTEP_BAD_PHASE, "phase", -1);
    check_against_one_call(t, small_step());
}

TEST(a_measure_by_chunks_must_be_complete_and_collected) {
    table *t = small_step();
    t->args.adamw.sum_squares = t->sum_squares;
    t->args.adamw.largest = t->largest;
    CHECK_OK(run_phases(t, PLAN));
    const int64_t chunks = fusestep_chunk_count(&t->context);
    CHECK_REFUSED(t, run_phases(t, COLLECT | DECIDE), FUSESTEP_BAD_PHASE, "phases", -1);
    CHECK_OK(run_chunks(t, MEASURE, 1, chunks));
    CHECK_OK(run_chunks(t, MEASURE, 1, chunks));
    CHECK_REFUSED(t, run_phases(t, COLLECT), FUSESTEP_BAD_PHASE, "phases", -1);
    CHECK_OK(run_chunks(t, MEASURE, 0, 1));
    CHECK_REFUSED(t, run_phases(t, DECIDE), FUSESTEP_BAD_PHASE, "phases", -1);
    CHECK_OK(run_phases(t, COLLECT));
    CHECK_OK(run_phases(t, DECIDE | APPLY));
    for (int64_t row = 0; row < t->count; row++) t->sum_squares[row] = t->largest[row] = 0;
    check_against_one_call(t, small_step());
}

TEST(no_chunk_is_applied_twice) {
    table *t = small_step();
    CHECK_OK(run_phases(t, PLAN | MEASURE | DECIDE));
    const int64_t chunks = fusestep_chunk_count(&t->context);
    CHECK_OK(run_chunks(t, APPLY, 0, 1));
    CHECK_REFUSED(t, run_chunks(t, APPLY, 0, chunks), FUSESTEP_BAD_PHASE, "phase", -1);
    CHECK_REFUSED(t, run_phases(t, APPLY), FUSESTEP_BAD_PHASE, "phases", -1);
    CHECK_OK(run_chunks(t, APPLY, 1, chunks));
    check_against_one_call(t, small_step());
}
