/* Usage: tests [WORD | -WORD]...
 * Runs the tests whose names hold any WORD (all, if none is given), less those that hold a -WORD. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "harness.h"

typedef struct {
    const char *name;
    void (*run)(void);
    bool on_each_isa;
} test;

static test tests[256];
static int test_count, passed, failed, skipped;
static uint32_t *supported_isas;

void register_test(const char *name, void (*run)(void), bool on_each_isa) {
    CHECK(test_count < LENGTH_OF(tests));
    tests[test_count++] = (test){name, run, on_each_isa};
}

static void ask_for_isas(void) {
    fusestep_info info = {.size = sizeof info};
    CHECK_OK(fusestep_get_info(&info, NULL));
    *supported_isas = info.supported_isas;
}

/* Asks in a child, because the library would remember the environment for every later test. */
static void find_isas(void) {
    supported_isas = mmap(NULL, sizeof(uint32_t), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(supported_isas != MAP_FAILED && passes_in_child(ask_for_isas));
    CHECK(*supported_isas & 1u << FUSESTEP_ISA_SCALAR);
}

static void run_on(const test *t, int32_t isa) {
    current_isa = isa;
    bool passes = passes_in_child(t->run);
    printf("%-4s %s%s%s\n", passes ? "ok" : "FAIL", t->name, isa ? " on " : "",
           isa ? fusestep_isa_name(isa) : "");
    passed += passes;
    failed += !passes;
}

static bool names(const char *word, const test *t) { return strstr(t->name, word + (*word == '-')); }

static void consider(const test *t, char **words) {
    bool has_choice = false, chosen = false, excluded = false;
    for (char **word = words; *word; word++) {
        has_choice |= **word != '-';
        *(**word == '-' ? &excluded : &chosen) |= names(*word, t);
    }
    if (has_choice && !chosen) return;
    if (excluded) {
        printf("skip %s\n", t->name);
        skipped++;
    } else if (t->on_each_isa) {
        for (int32_t isa = 0; isa < 32; isa++)
            if (*supported_isas >> isa & 1) run_on(t, isa);
    } else {
        run_on(t, FUSESTEP_ISA_DEFAULT);
    }
}

int main(int argc, char **argv) {
    for (int word = 1; word < argc; word++) {
        bool known = false;
        for (int i = 0; i < test_count; i++) known |= names(argv[word], &tests[i]);
        CHECK_THAT(known, "no test is named like %s", argv[word]);
    }
    unsetenv("FUSESTEP_ISA");
    unsetenv("FUSESTEP_NUM_THREADS");
    unsetenv("LOCAL_WORLD_SIZE");
    unsetenv("LOCAL_SIZE");
    find_isas();
    for (int i = 0; i < test_count; i++) consider(&tests[i], argv + 1);
    printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
    return failed > 0 || passed == 0;
}
