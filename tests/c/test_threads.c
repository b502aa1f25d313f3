/* The same bits whichever threads do the work, and whatever their floating-point mode. */
#include <pthread.h>

#include "support/table.h"

/* Rounding upward, with subnormals flushed on the way in and out. */
#ifdef __x86_64__
#define HOSTILE_MODE UINT64_C(0xC040) /* this also unmasks every trap */
static uint64_t get_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((uint32_t)mode); }
#else
#define HOSTILE_MODE UINT64_C(0x5400000) /* this also selects the other float16 format */
static uint64_t get_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

static fusestep_status run_in_hostile_mode(table *t) {
    prepared_context(t);
    uint64_t usual = get_mode();
    set_mode(HOSTILE_MODE);
    fusestep_status status = run(t);
    uint64_t after = get_mode();
    set_mode(usual);
    CHECK_EQUAL(after, HOSTILE_MODE);
    return status;
}

TEST_ON_EACH_ISA(the_callers_float_mode_is_ignored_and_restored) {
    FOR_EACH_RECIPE (r) {
        describe_case("%s", recipe_name(r));
        table *actual = TABLE(*r, AWKWARD, 300), *expected = TABLE(*r, AWKWARD, 300);
        CHECK_OK(run_in_hostile_mode(actual));
        CHECK_OK(run(expected));
        check_same(actual, expected);
        actual->tensors[0]->data = NULL;
        CHECK_EQUAL(run_in_hostile_mode(actual), FUSESTEP_BAD_LAYOUT);
        table_free(actual);
        table_free(expected);
    }
}

static table *many_small_rows(recipe r) {
    int64_t lengths[600];
    for (int row = 0; row < LENGTH_OF(lengths); row++) lengths[row] = row * 37 % 5 * 251;
    return table_of(r, ORDINARY, LENGTH_OF(lengths), lengths);
}

static void check_thread_counts(table *(*make)(recipe), call c) {
    table *expected = make(full_recipe(c));
    CHECK_OK(run(expected));
    for (int threads = 2; threads <= 5; threads++) {
        describe_case("%s on %d threads", call_name(c), threads);
        table *actual = make(full_recipe(c));
        actual->context.num_threads = threads;
        CHECK_OK(run_in_hostile_mode(actual));
        check_same(actual, expected);
        table_free(actual);
    }
    table_free(expected);
}

TEST_ON_EACH_ISA(any_thread_count_gives_the_same_bits) {
    for (call c = 0; c < CALLS; c++) {
        check_thread_counts(parallel_table, c);
        check_thread_counts(many_small_rows, c);
    }
}

enum { HOST_THREADS = 3 };

typedef struct {
    int64_t last_task;
    void (*run)(void *work, int64_t task);
    void *work;
} share;

static void *run_share(void *untyped) {
    const share *s = untyped;
    set_mode(HOSTILE_MODE);
    for (int64_t task = s->last_task; task >= 0; task -= HOST_THREADS) {
        s->run(s->work, task);
        CHECK_EQUAL(get_mode(), HOSTILE_MODE);
    }
    return NULL;
}

static void backwards_on_host_threads(void *regions, int64_t tasks, void (*run)(void *work, int64_t task),
                                      void *work) {
    pthread_t threads[HOST_THREADS];
    share shares[HOST_THREADS];
    for (int i = 0; i < HOST_THREADS; i++) {
        shares[i] = (share){tasks - 1 - i, run, work};
        CHECK(pthread_create(&threads[i], NULL, run_share, &shares[i]) == 0);
    }
    for (int i = 0; i < HOST_THREADS; i++) pthread_join(threads[i], NULL);
    ++*(int *)regions;
}

TEST_ON_EACH_ISA(a_host_can_lend_its_threads_for_one_region_a_pass) {
    for (call c = 0; c < CALLS; c++)
        for (int small = 0; small <= 1; small++) {
            table *(*make)(recipe) = small ? many_small_rows : parallel_table;
            table *actual = make(full_recipe(c)), *expected = make(full_recipe(c));
            int regions = 0;
            actual->context.parallel_for = backwards_on_host_threads;
            actual->context.pool = &regions;
            CHECK_OK(run(actual));
            CHECK_OK(run(expected));
            check_same(actual, expected);
            CHECK_EQUAL(regions, couples_elements(&actual->recipe) ? 2 : 1);
            table_free(actual);
            table_free(expected);
        }
}
