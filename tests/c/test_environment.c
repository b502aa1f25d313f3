/* How the instruction set and the thread count are chosen. */
#include <sched.h>
#include <stdlib.h>

#include "support/refusal.h"

static fusestep_info good_info(void) {
    fusestep_info info = {.size = sizeof info};
    CHECK_OK(fusestep_get_info(&info, NULL));
    return info;
}

static void check_refused(const char *variable, const char *value, fusestep_status status) {
    describe_case("%s=%s", variable, value);
    setenv(variable, value, true);
    fusestep_info info = {.size = sizeof info};
    fusestep_fault fault = {.size = sizeof fault};
    CHECK_EQUAL(fusestep_get_info(&info, &fault), status);
    CHECK(same_name(fault.field, variable) && info.supported_isas && info.affinity > 0);
    for (call c = 0; c < CALLS; c++)
        CHECK_MISTAKE(full_recipe(c), t->context.num_threads = 0, status, variable, -1);
    unsetenv(variable);
}

TEST(malformed_variables_are_named) {
    const char *const values[] = {"0",   "-2", "two",        "2x",
                                  "2.5", " ",  "4294967298", "99999999999999999999999"};
    for (int i = 0; i < LENGTH_OF(values); i++)
        check_refused("FUSESTEP_NUM_THREADS", values[i], FUSESTEP_BAD_ENVIRONMENT);
    for (int i = 0; i < LENGTH_OF(values); i++)
        check_refused("LOCAL_WORLD_SIZE", values[i], FUSESTEP_BAD_ENVIRONMENT);
    for (int i = 0; i < LENGTH_OF(values); i++)
        check_refused("LOCAL_SIZE", values[i], FUSESTEP_BAD_ENVIRONMENT);
}

TEST(an_unknown_instruction_set_is_refused) {
    check_refused("FUSESTEP_ISA", "mmx", FUSESTEP_BAD_ENVIRONMENT);
}

TEST(an_unsupported_instruction_set_is_refused) {
    setenv("FUSESTEP_ISA", "mmx", true); /* so that no choice is remembered */
    fusestep_info info = {.size = sizeof info};
    fusestep_get_info(&info, NULL);
    int refused = 0;
    for (int32_t isa = FUSESTEP_ISA_SCALAR; fusestep_isa_name(isa); isa++) {
        if (info.supported_isas >> isa & 1) continue;
        check_refused("FUSESTEP_ISA", fusestep_isa_name(isa), FUSESTEP_UNSUPPORTED_ISA);
        CHECK_MISTAKE(full_recipe(ADAMW), t->context.isa = isa, FUSESTEP_UNSUPPORTED_ISA, "isa", -1);
        refused++;
    }
    CHECK_THAT(refused > 0, "no CPU has both AVX2 and NEON");
}

TEST_ON_EACH_ISA(the_variable_picks_the_instruction_set) {
    setenv("FUSESTEP_ISA", fusestep_isa_name(current_isa), true);
    CHECK_EQUAL(good_info().isa, current_isa);
}

TEST(empty_variables_leave_the_defaults) {
    setenv("FUSESTEP_ISA", "", true);
    setenv("FUSESTEP_NUM_THREADS", "", true);
    setenv("LOCAL_WORLD_SIZE", "", true);
    fusestep_info info = good_info();
    CHECK_EQUAL(info.supported_isas >> info.isa, 1);
    CHECK_EQUAL(info.num_threads, info.quota && info.quota < info.affinity ? info.quota : info.affinity);
}

TEST(a_setting_beats_the_variable_which_beats_the_ranks) {
    setenv("LOCAL_WORLD_SIZE", "1000", true);
    CHECK(good_info().num_threads == 1 && good_info().local_ranks == 1000);
    setenv("FUSESTEP_NUM_THREADS", "7", true);
    CHECK_OK(fusestep_set_num_threads(5));
    CHECK_EQUAL(fusestep_set_num_threads(-1), FUSESTEP_BAD_VALUE);
    CHECK_EQUAL(fusestep_set_num_threads(good_info().max_threads + 1), FUSESTEP_BAD_VALUE);
    CHECK_EQUAL(good_info().num_threads, 5);
    CHECK_OK(fusestep_set_num_threads(0));
    CHECK_EQUAL(good_info().num_threads, 7);
}

TEST(deepspeed_s_count_of_ranks_is_used_unless_torchrun_gives_one) {
    setenv("LOCAL_SIZE", "1000", true);
    CHECK(good_info().num_threads == 1 && good_info().local_ranks == 1000);
    setenv("LOCAL_WORLD_SIZE", "3", true);
    CHECK_EQUAL(good_info().local_ranks, 3);
}

static void pin_to_one_cpu(void) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
    unsetenv("FUSESTEP_NUM_THREADS");
    CHECK(good_info().affinity == 1 && good_info().num_threads == 1);
}

TEST(a_child_process_works_out_its_own_default) {
    setenv("FUSESTEP_NUM_THREADS", "7", true);
    CHECK_EQUAL(good_info().num_threads, 7);
    CHECK(passes_in_child(pin_to_one_cpu));
}
