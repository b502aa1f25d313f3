/* A small test runner. Each test has a process of its own, so that it starts with no pool and no cached
 * settings, and a crash fails that test alone. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "fusestep.h"

#define LENGTH_OF(array) ((int)(sizeof(array) / sizeof *(array)))

void register_test(const char *name, void (*run)(void), bool on_each_isa);

#define DEFINE_TEST(name, on_each_isa)                                                                       \
    static void name(void);                                                                                  \
    __attribute__((constructor)) static void add_##name(void) { register_test(#name, name, on_each_isa); }   \
    static void name(void)

#define TEST(name) DEFINE_TEST(name, false)

/* Runs once for each supported instruction set, with that in `current_isa`. */
#define TEST_ON_EACH_ISA(name) DEFINE_TEST(name, true)
extern int32_t current_isa;

/* Says which case of a loop is running, for the message of a failure. */
__attribute__((format(printf, 1, 2))) void describe_case(const char *format, ...);

__attribute__((format(printf, 3, 4))) _Noreturn void fail(const char *file, int line, const char *format,
                                                          ...);

#define CHECK_THAT(holds, ...) ((holds) ? (void)0 : fail(__FILE__, __LINE__, __VA_ARGS__))
#define CHECK(holds) CHECK_THAT(holds, "%s", #holds)

#define CHECK_EQUAL(actual, expected)                                                                        \
    do {                                                                                                     \
        long long actual_ = (long long)(actual), expected_ = (long long)(expected);                          \
        CHECK_THAT(actual_ == expected_, "%s is %lld, not %lld", #actual, actual_, expected_);               \
    } while (0)

#define CHECK_NEAR(actual, expected, bound)                                                                  \
    do {                                                                                                     \
        double actual_ = (actual), expected_ = (expected), bound_ = (bound);                                 \
        CHECK_THAT(actual_ - expected_ <= bound_ && expected_ - actual_ <= bound_,                           \
                   "%s is %.17g, not %.17g within %g", #actual, actual_, expected_, bound_);                 \
    } while (0)

#define CHECK_OK(call) CHECK_EQUAL(call, FUSESTEP_OK)

/* Runs `body` in a forked child, and returns whether it passed. */
bool passes_in_child(void (*body)(void));

/* Zeroed, and never NULL. */
void *allocate(size_t count, size_t size);
