/* The library's own threads. */
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "support/refusal.h"

enum { THREADS = 4 };

static table *step_on(int threads) {
    table *t = parallel_table(adamw_recipe(F32, F32, 0, FUSESTEP_CLIP_GLOBAL_NORM, 0));
    t->context.num_threads = threads;
    return t;
}

static void check_steps(int threads, int steps) {
    table *actual = step_on(threads), *expected = step_on(1);
    for (int step = 0; step < steps; step++) CHECK_OK(run(actual));
    for (int step = 0; step < steps; step++) CHECK_OK(run(expected));
    check_same_and_free(actual, expected);
}

static void *step_repeatedly(void *threads) {
    check_steps(*(int *)threads, 10);
    return NULL;
}

TEST(callers_may_share_the_pool) {
    int wanted[] = {2, 3, 4, 4};
    pthread_t callers[LENGTH_OF(wanted)];
    for (int i = 0; i < LENGTH_OF(wanted); i++)
        CHECK(pthread_create(&callers[i], NULL, step_repeatedly, &wanted[i]) == 0);
    for (int i = 0; i < LENGTH_OF(wanted); i++) pthread_join(callers[i], NULL);
}

typedef struct {
    int count, asleep;
    long switches;
} census;

static census count_threads(const char *name) {
    census c = {0};
    glob_t statuses;
    CHECK(glob("/proc/self/task/*/status", 0, NULL, &statuses) == 0);
    for (size_t i = 0; i < statuses.gl_pathc; i++) {
        FILE *file = fopen(statuses.gl_pathv[i], "r");
        char line[256], key[64], value[64];
        while (file && fgets(line, sizeof line, file)) {
            long switches;
            if (sscanf(line, "%63s %63s", key, value) != 2) continue;
            if (same_name(key, "Name:") && name && !same_name(value, name)) break;
            c.count += same_name(key, "Name:");
            c.asleep += same_name(key, "State:") && same_name(value, "S");
            if (strstr(key, "ctxt_switches") && sscanf(value, "%ld", &switches) == 1) c.switches += switches;
        }
        if (file) fclose(file);
    }
    globfree(&statuses);
    return c;
}

/* Waits until the workers sleep and two looks in a row find that none has run in between. */
static census settled_workers(int expected) {
    census before = {0};
    for (int look = 0; look < 3000; look++) {
        census now = count_threads("fusestep");
        CHECK(now.count <= expected);
        if (now.asleep == expected && before.asleep == expected && now.switches == before.switches)
            return now;
        before = now;
        usleep(20000);
    }
    fail(__FILE__, __LINE__, "%d of %d workers are asleep, and %d were expected", before.asleep, before.count,
         expected);
}

static void run_tiny_work(void) {
    for (call c = 0; c < CALLS; c++) {
        table *t = TABLE(full_recipe(c), ORDINARY, 1000, 1000, 1000, 1000);
        t->context.num_threads = THREADS;
        CHECK_OK(run(t));
        table_free(t);
    }
}

static void serially(void *pool, int64_t tasks, void (*run)(void *work, int64_t task), void *work) {
    (void)pool;
    for (int64_t task = 0; task < tasks; task++) run(work, task);
}

TEST(no_thread_starts_for_tiny_work_or_when_the_host_lends_its_own) {
    int before = count_threads(NULL).count;
    run_tiny_work();
    table *t = step_on(THREADS);
    t->context.parallel_for = serially;
    CHECK_OK(run(t));
    CHECK_EQUAL(count_threads(NULL).count, before);
    table_free(t);
}

TEST(idle_workers_sleep_and_tiny_work_does_not_wake_them) {
    check_steps(THREADS, 2);
    long switches = settled_workers(THREADS - 1).switches;
    run_tiny_work();
    CHECK_EQUAL(settled_workers(THREADS - 1).switches, switches);
    check_steps(THREADS, 1);
    CHECK(settled_workers(THREADS - 1).switches > switches);
}

TEST(the_process_setting_sizes_the_pool) {
    CHECK_OK(fusestep_set_num_threads(3));
    check_steps(0, 1);
    CHECK_EQUAL(settled_workers(2).count, 2);
}

static void step_with_workers_of_its_own(void) {
    check_steps(THREADS, 2);
    settled_workers(THREADS - 1);
}

/* Leaves before the leak check, which would look for the parent's threads. */
static void step_as_a_child(void) {
    step_with_workers_of_its_own();
    _exit(0);
}

TEST(parent_and_child_both_step_after_a_fork) {
    step_with_workers_of_its_own();
    CHECK(passes_in_child(step_as_a_child));
    step_with_workers_of_its_own();
}

static atomic_int steps_taken;
static atomic_bool forks_are_over;

static void *step_until_the_forks_are_over(void *t) {
    for (; !forks_are_over; steps_taken++) CHECK_OK(run(t));
    return NULL;
}

TEST(a_child_can_step_after_a_fork_in_mid_step) {
    step_with_workers_of_its_own(); /* a thread that is still starting may hold a lock of ASan's */
    table *t = step_on(THREADS);
    pthread_t caller;
    CHECK(pthread_create(&caller, NULL, step_until_the_forks_are_over, t) == 0);
    while (steps_taken == 0) sched_yield();
    for (int child = 0; child < 5; child++) CHECK(passes_in_child(step_as_a_child));
    forks_are_over = true;
    pthread_join(caller, NULL);
    table_free(t);
}

TEST(a_thread_that_cannot_start_fails_the_call_and_not_the_next) {
    pthread_attr_t usual, impossible;
    CHECK(pthread_getattr_default_np(&usual) == 0 && pthread_attr_init(&impossible) == 0);
    CHECK(pthread_attr_setstacksize(&impossible, (size_t)1 << 60) == 0);
    CHECK(pthread_setattr_default_np(&impossible) == 0);
    for (call c = 0; c < CALLS; c++) {
        table *t = parallel_table(full_recipe(c));
        t->context.num_threads = THREADS;
        CHECK_REFUSED(t, run(t), FUSESTEP_THREADS_FAILED, "num_threads", -1);
        table_free(t);
    }
    CHECK(pthread_setattr_default_np(&usual) == 0);
    check_steps(THREADS, 1);
}

TEST(workers_get_enough_stack_whatever_the_default) {
    pthread_attr_t small;
    CHECK(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN) == 0);
    CHECK(pthread_setattr_default_np(&small) == 0);
    check_steps(THREADS, 10);
}
