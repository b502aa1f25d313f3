/* Checks of a call that must fail. */
#pragma once

#include <string.h>

#include "table.h"

static inline bool same_name(const char *a, const char *b) { return a && b ? strcmp(a, b) == 0 : a == b; }

/* `call` must return `status`, name the place in the table's fault and write nothing. */
#define CHECK_REFUSED(t, call, status, expected_field, expected_index)                                       \
    do {                                                                                                     \
        uint64_t before_ = table_hash(t);                                                                    \
        (t)->fault = (fusestep_fault){.size = sizeof(fusestep_fault)};                                       \
        CHECK_EQUAL(call, status);                                                                           \
        CHECK_THAT(same_name((t)->fault.field, expected_field), "the fault names %s, not %s",                \
                   (t)->fault.field ? (t)->fault.field : "nothing", expected_field);                         \
        CHECK_EQUAL((t)->fault.index, expected_index);                                                       \
        CHECK_THAT(table_hash(t) == before_, "a refused call wrote something");                              \
    } while (0)

/* Spoils a small valid table `t` with the statement `mistake`, then expects a refusal. */
#define CHECK_MISTAKE(r, mistake, status, field, index)                                                      \
    do {                                                                                                     \
        table *t = TABLE(r, ORDINARY, 40, 40, 40);                                                           \
        prepared_context(t);                                                                                 \
        mistake;                                                                                             \
        CHECK_REFUSED(t, run(t), status, field, index);                                                      \
        table_free(t);                                                                                       \
    } while (0)
