#include "settings.h"

#include <stdlib.h>
#include <string.h>

#include "trial.h"

static void try_names(input *in) {
    const int number = (int8_t)below(in, 256);
    const bool is_status = number >= FUSESTEP_OK && number <= FUSESTEP_SMALL_STACK;
    CHECK((strcmp(fusestep_status_message(number), "unknown status") != 0) == is_status);
    CHECK(!fusestep_isa_name(number) == (number < FUSESTEP_ISA_SCALAR || number > FUSESTEP_ISA_NEON));
    CHECK(*fusestep_version());
}

static void try_null_pointers(void) {
    const fusestep_context context = {sizeof context}, too_short = {4};
    CHECK_EQUAL(fusestep_adamw(NULL, FUSESTEP_STEP, &context), FUSESTEP_BAD_STRUCT);
    CHECK_EQUAL(fusestep_norm(&(fusestep_norm_args){sizeof(fusestep_norm_args)}, NULL), FUSESTEP_BAD_STRUCT);
    CHECK_EQUAL(fusestep_get_info(NULL, NULL), FUSESTEP_BAD_STRUCT);
    CHECK(fusestep_chunk_count(NULL) == -1 && fusestep_chunk_count(&too_short) == -1);
}

/* Sets the variable, and returns the count in it: 0 for none, and -1 if it is malformed. */
static int set_variable(input *in, const char *name) {
    static const struct {
        const char *text;
        int count;
    } values[] = {{"", 0},      {"1", 1},    {"3", 3},           {"1024", 1024},
                  {"1025", -1}, {"0", -1},   {"-1", -1},         {"2x", -1},
                  {"two", -1},  {"1.5", -1}, {"4294967297", -1}, {"99999999999999999999", -1}};
    const int choice = below(in, LENGTH_OF(values));
    setenv(name, values[choice].text, true);
    return values[choice].count;
}

static void try_thread_counts(input *in) {
    static const int32_t counts[] = {0, 0, 0, 1, 1024, 1025, -1, INT32_MIN};
    const int wanted = set_variable(in, "FUSESTEP_NUM_THREADS"), ranks = set_variable(in, "LOCAL_WORLD_SIZE");
    const int32_t count = PICK(in, counts), chosen = count >= 0 && count <= 1024 ? count : 0;
    CHECK_OK(fusestep_set_num_threads(0));
    CHECK_EQUAL(fusestep_set_num_threads(count), count == chosen ? FUSESTEP_OK : FUSESTEP_BAD_VALUE);

    fusestep_info info = {sizeof info - one_in(in, 8)};
    fusestep_fault fault = {sizeof fault - one_in(in, 8)};
    const bool malformed = !chosen && (wanted < 0 || (!wanted && ranks < 0));
    const fusestep_status status = fusestep_get_info(&info, &fault);
    note_status(status);
    CHECK_EQUAL(status, info.size < sizeof info || fault.size < sizeof fault ? FUSESTEP_BAD_STRUCT
                        : malformed                                          ? FUSESTEP_BAD_ENVIRONMENT
                                                                             : FUSESTEP_OK);
    if (status == FUSESTEP_OK && (chosen || wanted)) CHECK_EQUAL(info.num_threads, chosen ? chosen : wanted);
    unsetenv("FUSESTEP_NUM_THREADS"), unsetenv("LOCAL_WORLD_SIZE");
    CHECK_OK(fusestep_set_num_threads(2));
}

void try_settings(input *in) {
    describe_case("the settings");
    try_names(in);
    try_null_pointers();
    try_thread_counts(in);
}
